"""The requests in flight. Only this ends a request, and it does so by forgetting it, so only once.

It has no task of its own. The model actor feeds it events, and tells it when a link comes and goes.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from itertools import count

from llama_actors.actors.failures import afresh, caused_by
from llama_actors.engine.protocol import Cancel, Gauges, Output, Report
from llama_actors.errors import ActorCrashed, InvalidConstraint, InvalidOutput, LlamaError
from llama_actors.generation.engines import Engines
from llama_actors.generation.request import Request
from llama_actors.log import Logger
from llama_actors.replies import FinishReason

log = Logger("llama_actors.model")

_STRIKES_TO_RUN_ALONE = 2
_numbers = count()  # Shared by all models, so that a log needs no more to tell requests apart.


class Dispatcher:
    def __init__(self, engines: Engines) -> None:
        self.requests: dict[int, Request] = {}
        self.running: set[int] = set()
        self.cancelling: set[int] = set()
        self.totals = Counter[str]()
        self.gauges: dict[int, Gauges] = {}
        self._engines = engines
        self._suspects: list[int] = []  # The first runs alone, and everyone else waits.

    def submit(self, request: Request) -> None:
        number = next(_numbers)
        self.requests[number] = request
        request.call.on_cancel = partial(self.cancel, number)
        log.info(
            "request started", request=number, session=request.owner, prompt_tokens=request.prompt_tokens
        )
        if request.call.cancelled:
            self.cancel(number)
        elif not self._suspects:
            self._send(number)

    def cancel(self, number: int) -> None:
        """Once an engine has the request, only that engine's ending shows that its slot is free."""
        request = self.requests.get(number)
        if request and not request.sent:
            self._end(number, "cancelled")
        elif request and number not in self.cancelling:
            self.cancelling.add(number)
            self._engines.send(Cancel(request.engine, number))

    def receive(self, report: Report) -> None:
        self.gauges.pop(report.engine, None)  # So that the latest comes last.
        self.gauges[report.engine] = report.gauges
        self.totals["prefilled_tokens"] += report.prefilled_tokens
        self.running.update(number for number in report.admitted if number in self.requests)
        self.running.difference_update(report.paused)
        for number, cached_tokens in report.started:
            if (request := self.requests.get(number)) and request.start(cached_tokens):
                self.totals.update(prompt_tokens=request.prompt_tokens, cached_tokens=cached_tokens)
        for output in report.outputs:
            if output.request in self.requests:
                self._take(output)
        self.cancel_abandoned(self.running)

    def cancel_abandoned(self, numbers: Iterable[int]) -> None:
        """A stream that is dropped without being closed only raises its flag."""
        for number in [number for number in numbers if self.requests[number].call.cancelled]:
            self.cancel(number)

    def resume(self) -> None:
        for number in self._suspects[:1] or list(self.requests):
            self._send(number)

    def recall(self, engine: int | None = None) -> None:
        """Take back the requests of an engine that is gone, or of all of them."""
        self.gauges = {
            number: gauges for number, gauges in self.gauges.items() if engine not in (None, number)
        }
        for number, request in self._on(engine):
            request.sent = request.progressed = False
            self.running.discard(number)
        for number, request in self._on(engine):
            if request.call.cancelled or number in self.cancelling:
                self._end(number, "cancelled")

    def blame(self, crash: Exception, incarnation: int, engine: int | None = None) -> int:
        """Give strikes for a crash. Return how many restarts were due to a request that now fails."""
        refunded: set[int] = set()
        # Whatever a dedicated engine was doing, it was doing for its one request.
        present = [
            (number, request) for number, request in self._on(engine) if engine or number in self.running
        ]
        for number, request in present:
            request.crashes.add(incarnation)
            request.strikes += not request.progressed
            if request.strikes > _STRIKES_TO_RUN_ALONE and len(present) == 1:
                refunded |= request.crashes
                message = f"this request crashes the model, even when it runs alone: {crash}"
                self._end(number, caused_by(crash, ActorCrashed(message)))
            elif request.strikes >= _STRIKES_TO_RUN_ALONE and not engine and number not in self._suspects:
                self._suspects.append(number)
        for request in self.requests.values():
            request.crashes -= refunded
        return len(refunded)

    def fail(self, error: LlamaError, engine: int | None = None) -> None:
        for number, request in self._on(engine):
            self._end(number, "cancelled" if request.call.cancelled else afresh(error))

    def _take(self, output: Output) -> None:
        number = output.request
        request = self.requests[number]
        request.take(output)
        self.totals["completion_tokens"] += len(output.samples)
        self.totals["drafted_tokens"] += output.drafted
        self.totals["accepted_tokens"] += output.accepted
        if output.ending == "failed":
            self._end(number, InvalidOutput(output.error))
        elif output.ending == "refused":
            self._end(number, InvalidConstraint(output.error))
        elif output.ending:
            self._end(number, "cancelled" if request.call.cancelled else output.ending)
        else:
            self._acquit(number)

    def _send(self, number: int) -> None:
        request = self.requests[number]
        request.sent = request.sent or self._engines.submit(request.command(number))

    def _end(self, number: int, ending: FinishReason | LlamaError) -> None:
        request = self.requests.pop(number)
        self.running.discard(number)
        self.cancelling.discard(number)
        usage = request.end(ending).usage
        result = type(ending).__name__ if isinstance(ending, LlamaError) else ending
        log.info("request ended", request=number, result=result, **asdict(usage))
        self._acquit(number)

    def _acquit(self, number: int) -> None:
        if number in self._suspects:
            self._suspects.remove(number)
            self.resume()

    def _on(self, engine: int | None) -> list[tuple[int, Request]]:
        return [
            (number, request) for number, request in self.requests.items() if engine in (None, request.engine)
        ]
