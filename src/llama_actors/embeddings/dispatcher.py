"""Gives batches to workers and results to calls, and finds the text to blame for a crash."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from anyio.lowlevel import checkpoint

from llama_actors.actors.tasks import ForkGuard, Signal
from llama_actors.embeddings.packing import Packer, Row
from llama_actors.engine.protocol import Ping
from llama_actors.errors import ActorCrashed, ActorStopped, LlamaError, afresh, caused_by
from llama_actors.hosting.replicas import Crash, Replica
from llama_actors.llama.embedder import Embed, Embedded, Shape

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
    suspected_of: Crash | None = None
    """It was running at this crash. So it runs alone on its replica, and another crash is its own."""
    borrowed: Sequence[int] = ()
    """Workers that sit idle while it uses their threads."""


class PoolReplica(Replica):
    def __init__(self) -> None:
        super().__init__()
        self.idle: list[int] = []
        self.running: dict[int, _Batch] = {}
        self.in_doubt = False
        """Another has died since it last spoke. They may have died together, as on one machine."""

    def count_work(self) -> tuple[int, int]:
        return sum(len(batch.rows) for batch in self.running.values()), 0


class Dispatcher:
    """Outlives restarts. A worker has one batch at a time, so the next is chosen as late as it can be."""

    def __init__(self, replicas: Sequence[PoolReplica], shape: Shape, batch_size: int) -> None:
        self.replicas = replicas
        self.width = shape.width
        self.batches = self.texts = self.tokens = 0
        self._packer = Packer[Call](batch_size, shape.max_texts)
        self._calls: set[Call] = set()
        self._retries: deque[_Batch] = deque()
        self._stopped: ActorStopped | None = None
        self._forks = ForkGuard("pool")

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
            self.feed()
        return call

    def end(self, call: Call, error: LlamaError | None = None) -> None:
        """Drop what it still has queued. A batch that is running runs on."""
        if not call.ended:
            self._calls.remove(call)
            self._packer.drop(call)
            call.ended, call.error = True, error
            call.changed.notify()

    def detach(self, replica: PoolReplica, crash: Crash | None) -> None:
        batches, replica.running = list(replica.running.values()), {}
        self._retries.extendleft(self._blame(batches, crash) if crash else batches)
        for other in self.replicas:  # A batch that went from one corpse to the next would look guilty.
            other.in_doubt = other.link is not None
            other.send(Ping())
        self.feed()

    def hear(self, replica: PoolReplica) -> None:
        replica.in_doubt = False
        self.feed()

    def stop(self, reason: ActorStopped) -> None:
        self._stopped = reason
        for call in list(self._calls):
            self.end(call, afresh(reason))

    def receive(self, replica: PoolReplica, event: Embedded) -> None:
        batch = replica.running.pop(event.worker)
        replica.idle += [*batch.borrowed, event.worker]
        size = self.width * _FLOAT_BYTES
        for at, (call, position, tokens) in enumerate(batch.rows):
            call.values[position * size : (position + 1) * size] = event.values[at * size : (at + 1) * size]
            call.missing -= 1
            if not call.missing:
                self.end(call)
            self.tokens += len(tokens)
        self.texts += len(batch.rows)
        self.batches += 1
        self.feed()

    def feed(self) -> None:
        """The least busy replicas come first, since a replica's workers share its memory bus."""
        while able := [replica for replica in self.replicas if self._can_take(replica)]:
            replica = min(able, key=lambda replica: len(replica.running))
            if not (batch := self._next_batch()):
                return
            worker = replica.idle.pop()
            if not (replica.running or self._retries or self._packer):  # It is all the work that there is.
                batch.borrowed, replica.idle = replica.idle, []
            replica.running[worker] = batch
            replica.send(Embed(worker, [row.tokens for row in batch.rows], alone=bool(batch.borrowed)))

    def _blame(self, batches: list[_Batch], crash: Crash) -> list[_Batch]:
        """Return what to run again. The search for a guilty text costs no restarts, since it ends."""
        match batches:
            case [_Batch([(call, position, _)], Crash() as first)]:
                message = f"text {call.first_index + position} crashes the worker, even alone: {crash.error}"
                self.end(call, caused_by(crash.error, ActorCrashed(message)))
                first.refund()
                crash.refund()
                return []
            case [_Batch(rows, Crash() as first)]:
                crash.refund()
                middle = len(rows) // 2
                return [_Batch(rows[middle:], first), _Batch(rows[:middle], first)]
        return [_Batch(batch.rows, crash) for batch in batches]

    def _can_take(self, replica: PoolReplica) -> bool:
        if replica.in_doubt or not (replica.link and replica.idle):
            return False
        running = replica.running.values()
        return not (running and (self._retries or any(batch.suspected_of for batch in running)))

    def _next_batch(self) -> _Batch | None:
        while self._retries:
            batch = self._retries.popleft()
            if rows := self._wanted(batch):
                return _Batch(rows, batch.suspected_of)
        return _Batch(rows) if (rows := self._packer.take()) else None

    def _wanted(self, batch: _Batch) -> list[Row[Call]]:
        return [row for row in batch.rows if not row.call.ended]
