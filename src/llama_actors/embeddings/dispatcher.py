"""Gives batches to workers and results to calls, and finds the text to blame for a crash."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from anyio.lowlevel import checkpoint

from llama_actors.actors.failures import afresh, caused_by
from llama_actors.actors.tasks import Signal
from llama_actors.embeddings.packing import Packer, Row
from llama_actors.embeddings.protocol import Embed, Embedded, Shape
from llama_actors.errors import ActorCrashed, ActorStopped, LlamaError
from llama_actors.generation.forks import ForkGuard
from llama_actors.transport.link import Link

_FLOAT_BYTES = 4


class Call:
    """Some texts on their way. It ends once: with every result, with an error, or by being dropped."""

    def __init__(self, count: int, width: int, first_index: int) -> None:
        self.first_index = first_index
        """What its caller calls the first text."""
        self.missing = count
        self.values = bytearray(count * width * _FLOAT_BYTES)
        self.error: LlamaError | None = None
        self.changed = Signal()
        self.ended = not count

    async def wait(self) -> None:
        if self.ended:
            await checkpoint()
        while not self.ended:
            await self.changed.wait()


@dataclass(slots=True)
class _Batch:
    rows: list[Row[Call]]
    suspect: bool = False
    """It was running at a crash. So it runs alone, and another crash is its own."""


class Dispatcher:
    """Outlives restarts. A worker has one batch at a time, so the next is chosen as late as it can be."""

    def __init__(self, shape: Shape, batch_size: int) -> None:
        self.width = shape.width
        self.batches = self.texts = self.tokens = 0
        self._packer = Packer[Call](batch_size, shape.max_texts)
        self._calls: set[Call] = set()
        self._running: dict[int, _Batch] = {}
        self._retries: deque[_Batch] = deque()
        self._link: Link | None = None
        self._idle: list[int] = []
        self._crash_unexplained = False
        self._stopped: ActorStopped | None = None
        self._forks = ForkGuard("pool")

    @property
    def active(self) -> int:
        return sum(len(batch.rows) for batch in self._running.values())

    @property
    def queued(self) -> int:
        return len(self._packer) + sum(len(self._wanted(batch)) for batch in self._retries)

    def check_usable(self) -> None:
        self._forks.check()
        if self._stopped:
            raise afresh(self._stopped)

    def submit(self, texts: Sequence[list[int]], first_index: int, follows: Call | None) -> Call:
        self.check_usable()
        call = Call(len(texts), self.width, first_index)
        if texts:
            self._calls.add(call)
            self._packer.add(call, texts, follows)
            self._feed()
        return call

    def end(self, call: Call, error: LlamaError | None = None) -> None:
        """Drop what it still has queued. A batch that is running runs on."""
        if not call.ended:
            self._calls.remove(call)
            self._packer.drop(call)
            call.ended, call.error = True, error
            call.changed.notify()

    def attach(self, link: Link, workers: int) -> None:
        self._link, self._idle = link, list(range(workers))
        self._feed()

    def detach(self) -> None:
        self._retries.extendleft(self._running.values())
        self._link, self._running = None, {}

    def stop(self, reason: ActorStopped) -> None:
        self._stopped = reason
        for call in list(self._calls):
            self.end(call, afresh(reason))

    def receive(self, event: Embedded) -> None:
        batch = self._running.pop(event.worker)
        self._idle.append(event.worker)
        if batch.suspect and not self._retries:
            self._crash_unexplained = False  # Every suspect is cleared, so that restart stays spent.
        size = self.width * _FLOAT_BYTES
        for at, (call, position, tokens) in enumerate(batch.rows):
            call.values[position * size : (position + 1) * size] = event.values[at * size : (at + 1) * size]
            call.missing -= 1
            if not call.missing:
                self.end(call)
            self.tokens += len(tokens)
        self.texts += len(batch.rows)
        self.batches += 1
        self._feed()

    def blame(self, crash: Exception) -> int:
        """Return how many restarts to refund. The search for a guilty text costs none, since it ends."""
        match list(self._running.values()):
            case [_Batch([(call, position, _)], suspect=True)]:
                self._running = {}
                message = f"text {call.first_index + position} crashes the worker, even alone: {crash}"
                self.end(call, caused_by(crash, ActorCrashed(message)))
                unexplained, self._crash_unexplained = self._crash_unexplained, False
                return 1 + unexplained
            case [_Batch(rows, suspect=True)]:
                self._running = {}
                middle = len(rows) // 2
                self._retries.extendleft(_Batch(half, True) for half in (rows[middle:], rows[:middle]))
                return 1
            case batches:
                for batch in batches:
                    batch.suspect = self._crash_unexplained = True
                return 0

    def _feed(self) -> None:
        while self._link and self._idle and (batch := self._next_batch()):
            worker = self._idle.pop()
            self._running[worker] = batch
            self._link.send(Embed(worker, [row.tokens for row in batch.rows]))

    def _next_batch(self) -> _Batch | None:
        if self._running and (self._retries or any(batch.suspect for batch in self._running.values())):
            return None
        while self._retries:
            batch = self._retries.popleft()
            if rows := self._wanted(batch):
                return _Batch(rows, batch.suspect)
        return _Batch(rows) if (rows := self._packer.take()) else None

    def _wanted(self, batch: _Batch) -> list[Row[Call]]:
        return [row for row in batch.rows if not row.call.ended]
