"""A real engine over a backend that computes nothing, at a set pace. Worker processes import this."""

from collections import defaultdict
from collections.abc import Callable

from llama_actors.engine.host import ModelHost
from llama_actors.engine.protocol import Event
from llama_actors.llama.backend import ModelHostSpec
from llama_actors.testing.backend import Faults, ScriptedWeights

REPLY_TOKENS = 500


class PacedSpec(ModelHostSpec, frozen=True):
    steps_per_second: float

    def build(self, emit: Callable[[Event], None]) -> ModelHost:
        replies: dict[int, list[int]] = defaultdict(lambda: [ord("a")] * REPLY_TOKENS)
        return ModelHost(ScriptedWeights(replies, Faults(1 / self.steps_per_second)), self.weights, emit)
