"""The requests in flight. Only this ends a request, and it does so by forgetting it, so only once.

It has no task of its own. The model actor feeds it events, and tells it when a replica comes and goes.
"""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial

from llama_actors.engine.protocol import Closed, Output, Report
from llama_actors.errors import (
    ActorCrashed,
    ActorStopped,
    InvalidConstraint,
    InvalidOutput,
    LlamaError,
    LoadError,
    afresh,
    caused_by,
)
from llama_actors.generation.engines import Engines
from llama_actors.generation.placement import Placement, in_order
from llama_actors.generation.request import Request
from llama_actors.generation.routing import ModelReplica
from llama_actors.hosting.replicas import Crash
from llama_actors.log import Logger
from llama_actors.replies import FinishReason

log = Logger("llama_actors.model")

_STRIKES_TO_RUN_ALONE = 2


class Dispatcher:
    """A request is at one replica or at none. It leaves only with its ending, or with the replica's loss.

    So whatever a replica says of a request that it does not hold is stale, and is dropped.
    """

    def __init__(self, engines: Engines) -> None:
        self.engines = engines
        self.requests: dict[int, Request] = {}
        self.cancelling: set[Request] = set()
        self.totals = Counter[str]()
        self._placement = Placement(engines)
        self._abandoned = deque[int]()  # The garbage collector adds to it, on any thread.

    def submit(self, request: Request) -> None:
        self.requests[request.number] = request
        request.call.accept()
        request.call.on_cancel = partial(self.cancel, request)
        request.call.on_abandon = partial(self._abandoned.append, request.number)
        log.info(
            "request started",
            request=request.number,
            session=request.owner,
            prompt_tokens=request.prompt_tokens,
        )
        self._end(request, "cancelled") if request.call.cancelled else self._placement.send(request)

    def cancel(self, request: Request) -> None:
        """Once an engine has the request, only that engine's ending shows that its slot is free."""
        if request in self._placement.unsent:
            self._end(request, "cancelled")
        elif request in self._placement.places:
            self.cancelling.add(request)
            self._placement.withdraw(request)

    def cancel_abandoned(self) -> None:
        """A stream that is dropped without being closed can only leave word."""
        while self._abandoned:
            if request := self.requests.get(self._abandoned.popleft()):
                self.cancel(request)

    def receive(self, replica: ModelReplica, report: Report) -> None:
        def held(number: int) -> Request | None:
            return request if (request := self.requests.get(number)) in replica.requests else None

        replica.gauges.pop(report.engine, None)  # So that the latest comes last.
        replica.gauges[report.engine] = report.gauges
        self.totals["prefilled_tokens"] += report.prefilled_tokens
        for request in filter(None, map(held, report.admitted)):
            replica.running.add(request)
            replica.movable.pop(request, None)
        replica.running.difference_update(map(held, report.paused))
        for number, cached_tokens in report.started:
            if starter := held(number):
                self._placement.router.remember(starter, replica)
                if starter.start(cached_tokens):
                    self.totals.update(prompt_tokens=starter.prompt_tokens, cached_tokens=cached_tokens)
        for output in report.outputs:
            if writer := held(output.request):
                self._take(writer, output)
        self.cancel_abandoned()

    def attach(self, replica: ModelReplica, slots: int) -> None:
        replica.slots = slots
        self.engines.attach(replica)
        self._placement.resume()
        self._placement.use_room()

    def detach(self, replica: ModelReplica, crash: Crash | None) -> None:
        self.engines.detach(replica)
        replica.gauges.clear()
        self._placement.quarantine.lose(replica)
        if crash:
            for request in replica.running:
                request.crashes.append(crash)
            self._placement.quarantine.admit(self._blame(in_order(replica.running), crash.error))
        self._recall(replica.requests)

    def engine_closed(self, replica: ModelReplica, event: Closed) -> None:
        """A dedicated engine. Whatever it was doing, it was doing for its one request."""
        was_open = self.engines.closed(event)
        replica.gauges.pop(event.engine, None)
        own = [request for request in replica.requests if request.engine == event.engine]
        if event.error and was_open:
            log.warning("dedicated engine crashed", engine=event.engine, error=event.error)
            self._blame(own, ActorCrashed(event.error))
        elif event.error:
            self._fail(own, LoadError(event.error))
        self._recall(replica.requests.intersection(own))

    def stop(self, reason: ActorStopped) -> None:
        self.engines.stop(reason)
        self._fail(list(self.requests.values()), reason)

    def _take(self, request: Request, output: Output) -> None:
        if output.ending == "cancelled" and request in self._placement.moving and not request.call.cancelled:
            self._placement.drop(request)  # The text that this ending flushes will be held back again.
            self._placement.send(request)
            self._placement.use_room()
            return
        request.take(output)
        self.totals["completion_tokens"] += len(output.samples)
        self.totals["drafted_tokens"] += output.drafted
        self.totals["accepted_tokens"] += output.accepted
        if output.ending == "failed":
            self._end(request, InvalidOutput(output.error))
        elif output.ending == "refused":
            self._end(request, InvalidConstraint(output.error))
        elif output.ending:
            self._end(request, "cancelled" if request.call.cancelled else output.ending)
        else:
            self._placement.acquit(request)

    def _recall(self, requests: Iterable[Request]) -> None:
        """Take back requests whose engine is gone, and send them wherever they can go on."""
        for request in (recalled := in_order(requests)):
            request.progressed = False
            self._placement.drop(request)
        self._placement.unsent.update(recalled)
        for request in recalled:
            if request.call.cancelled:
                self.cancel(request)
        self._placement.resume()

    def _blame(self, present: list[Request], crash: Exception) -> list[Request]:
        """Give strikes, and fail a request that is proven guilty. Return those that should run alone."""
        for request in present:
            request.strikes += not request.progressed
        match present:
            case [alone] if alone.strikes > _STRIKES_TO_RUN_ALONE:
                for caused in alone.crashes:
                    caused.refund()
                message = f"this request crashes the model, even when it runs alone: {crash}"
                self._end(alone, caused_by(crash, ActorCrashed(message)))
                return []
        return [request for request in present if request.strikes >= _STRIKES_TO_RUN_ALONE]

    def _fail(self, requests: list[Request], error: LlamaError) -> None:
        for request in requests:
            self._end(request, "cancelled" if request.call.cancelled else afresh(error))

    def _end(self, request: Request, ending: FinishReason | LlamaError) -> None:
        del self.requests[request.number]
        self._placement.drop(request)
        self.cancelling.discard(request)
        usage = request.end(ending).usage
        result = type(ending).__name__ if isinstance(ending, LlamaError) else ending
        log.info("request ended", request=request.number, result=result, **asdict(usage))
        self._placement.acquit(request)
        self._placement.use_room()
