"""An engine on the test's own thread, with a scripted backend and a clock that only steps move."""

import math
from collections import defaultdict

from llama_actors.engine.cache.prefixes import PrefixCache
from llama_actors.engine.engine import Engine
from llama_actors.engine.protocol import ContextSettings, Limits, Report, Sampling, Submit
from tests.support.scripted import ScriptedBackend


class Bench:
    def __init__(
        self,
        *,
        script=None,
        budget=math.inf,
        adaptive=False,
        folder=None,
        cost=lambda rows, cells: 0.001 * (4 + rows),
        **limits,
    ):
        sizes = {"context_size": 4096, "slots": 2, "cache_size": 8192, "batch_size": 64, "bytes_per_token": 1}
        self.backend = ScriptedBackend(Limits(**sizes | limits), **script or {"choose": lambda *_: 1})
        self.cache = PrefixCache(self.backend, folder, lambda: None, lambda line: None)
        self.reports = []
        self.has_commands = False
        self.step_seconds = []
        self.outputs = defaultdict(list)
        self._cost = cost
        drafts = None if adaptive else self.backend.limits.draft_tokens
        settings = ContextSettings(step_budget_seconds=budget, draft_tokens=drafts)
        self.engine = Engine(
            0,
            self.backend,
            self.cache,
            settings,
            self._receive,
            None,
            None,
            lambda: self.has_commands,
            self._clock,
        )

    def submit(self, request, prompt, max_tokens=4, seed=0, **fields):
        self.engine.handle([Submit(0, request, list(prompt), max_tokens, Sampling(seed=seed), **fields)])

    def step(self, count=1):
        for _ in range(count):
            self.engine.step()

    def finish(self):
        for _ in range(100_000):
            if not self.engine.step():
                return
        raise AssertionError("the engine never went idle")

    def text(self, request):
        return "".join(output.text for output in self.outputs[request])

    @property
    def started(self):
        return [request for report in self.reports for request, _ in report.started]

    @property
    def ended(self):
        return [output.request for report in self.reports for output in report.outputs if output.ending]

    @property
    def batch_rows(self):
        return [sum(len(tokens) for _, tokens, _ in batch) for batch in self.backend.batches]

    def _receive(self, event):
        if isinstance(event, Report):
            self.reports.append(event)
            for output in event.outputs:
                self.outputs[output.request].append(output)

    def _clock(self):
        timed = len(self.step_seconds)
        for batch, cells in zip(self.backend.batches[timed:], self.backend.attended[timed:], strict=True):
            self.step_seconds.append(self._cost(sum(len(tokens) for _, tokens, _ in batch), cells))
        return sum(self.step_seconds)
