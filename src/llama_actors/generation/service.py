"""The way in for a request, whether it comes from a model's handle or from a session."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from anyio.abc import TaskGroup

from llama_actors.actors.tasks import ForkGuard
from llama_actors.chat.prompts import Prompt, Prompts
from llama_actors.chat.shaping import Expectation
from llama_actors.engine.protocol import SHARED, Limits, Sampling
from llama_actors.errors import ContextOverflow, LlamaError, Overloaded, afresh
from llama_actors.generation.call import Call
from llama_actors.generation.dispatcher import Dispatcher
from llama_actors.generation.options import Options, parse_options
from llama_actors.generation.request import Request
from llama_actors.replies import Reply


class Service:
    """It is made when the model first opens, and lasts through every restart."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        prompts: Prompts,
        defaults: Sampling,
        limits: Limits,
        max_queue: int | None,
        tasks: TaskGroup,
    ) -> None:
        self.tasks = tasks
        """For requests that take several rounds. It lasts as long as the model."""
        self.prompts = prompts
        self.limits = limits
        prompts.context_size = limits.context_size
        self.engines = dispatcher.engines
        self.dispatcher = dispatcher
        self._slots = limits.slots * len(self.engines.replicas)
        self._defaults = defaults
        self._max_queue = max_queue
        self._preparing = 0
        self._forks = ForkGuard("model")

    def check_usable(self) -> None:
        self._forks.check()
        if self.engines.stopped:
            raise afresh(self.engines.stopped)

    def parse(self, options: Mapping[str, Any]) -> Options:
        self.check_usable()
        return parse_options(options, self._defaults, self.prompts.tokenizer.size)

    @contextmanager
    def place_in_queue(self, *, first: bool) -> Iterator[None]:
        """Hold a place while the prompt is made, so that a flood is refused before it costs anything.

        Only a call's first round can be refused: by the second, its tools have run.
        """
        self.check_usable()
        if first and self._is_full():
            raise Overloaded(
                f"all {self._slots} slots are taken and the queue is full (max_queue={self._max_queue})"
            )
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def _is_full(self) -> bool:
        if self._max_queue is None:
            return False
        dispatcher, places = self.dispatcher, self._slots + self._max_queue - self._preparing
        dispatcher.cancel_abandoned()
        return len(dispatcher.requests) - len(dispatcher.cancelling) >= places

    def submit(
        self,
        call: Call,
        prompt: Prompt,
        expectation: Expectation,
        options: Options,
        on_end: Callable[[Reply | LlamaError], None],
        *,
        engine: int = SHARED,
        owner: str | None = None,
    ) -> None:
        """Once this returns, `on_end` will be called exactly once."""
        self.check_usable()
        room = self.limits.context_size - len(prompt.tokens)
        if room < 1:
            raise ContextOverflow(len(prompt.tokens), self.limits.context_size)
        max_tokens = min(options.max_tokens or room, room)
        self.dispatcher.submit(
            Request(
                call, prompt, expectation, options, max_tokens, self.prompts.tokenizer, on_end, engine, owner
            )
        )
