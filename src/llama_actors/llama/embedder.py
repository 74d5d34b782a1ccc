"""Commands down to a pool's host and events up from it, the same over every transport.

The host answers each `Embed` with one `Embedded`, unless that worker is `Closed` first.
"""

from collections.abc import Callable
from queue import SimpleQueue
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import asdict

from llama_actors import _native
from llama_actors.engine.protocol import Closed, Frame, HostSpec, Logged, Ping, Pong
from llama_actors.engine.threads import failure_and_traceback, start_thread, wait_for_work
from llama_actors.llama.weights import LazyWeights

Pooling: TypeAlias = Literal["mean", "cls", "last", "rank"]


class WorkerSettings(Struct, frozen=True, kw_only=True):
    pooling: Pooling
    context_size: int
    batch_size: int
    flash_attention: bool | None


class Shape(Struct, frozen=True, kw_only=True):
    """What a worker's context turned out to be."""

    width: int
    max_texts: int


class Embed(Frame, frozen=True):
    worker: int
    texts: list[list[int]]
    alone: bool = False
    """The other workers will stay idle until this is answered, so it may use their threads."""


class Ready(Frame, frozen=True):
    worker: int
    shape: Shape


class Embedded(Frame, frozen=True):
    worker: int
    values: bytes
    """Each text's float32 result, end to end."""


Command: TypeAlias = Embed | Ping
Event: TypeAlias = Ready | Embedded | Closed | Pong | Logged


class PoolHostSpec(HostSpec, frozen=True):
    commands = Command
    events = Event

    settings: WorkerSettings
    threads: tuple[int, ...]
    """For each worker."""
    all_threads: int

    def build(self, emit: Callable[[Event], None]) -> "PoolHost":
        return PoolHost(self, EmbeddingWeights(self.weights), emit)


class EmbeddingWeights(LazyWeights):
    def open_embedder(self, settings: WorkerSettings, threads: int) -> tuple[_native.Embedder, Shape]:
        with self.exclusively() as (model, _):
            embedder = _native.Embedder(model, threads=threads, **asdict(settings))
        return embedder, Shape(width=embedder.width, max_texts=embedder.max_texts)


class PoolHost:
    def __init__(self, spec: PoolHostSpec, weights: EmbeddingWeights, emit: Callable[[Event], None]) -> None:
        self._weights = weights
        self._emit = emit
        self._workers = [Worker(number, spec, weights, emit) for number in range(len(spec.threads))]

    def handle(self, command: Command) -> None:
        if isinstance(command, Ping):
            pulses = {worker.number: pulse for worker in self._workers if (pulse := worker.pulse) is not None}
            self._emit(Pong(self._weights.loaded_percent, pulses))
        else:
            self._workers[command.worker].inbox.put(command)

    def stop(self) -> None:
        self._weights.cancel_load()
        for worker in self._workers:
            worker.stop()

    def join(self) -> None:
        for worker in self._workers:
            worker.thread.join()
        self._weights.unload()


class Worker:
    """The one thread that makes, uses and frees a context."""

    def __init__(
        self, number: int, spec: PoolHostSpec, weights: EmbeddingWeights, emit: Callable[[Event], None]
    ) -> None:
        self.number = number
        self.inbox: SimpleQueue[Embed | None] = SimpleQueue()
        self._spec = spec
        self._weights = weights
        self._emit = emit
        self._embedder: _native.Embedder | None = None
        self._busy = False
        self._batches = 0
        self.thread = start_thread(f"embed-{number}", self._main)

    @property
    def pulse(self) -> int | None:
        """A number that rises while it works, even inside a batch. `None` while it waits."""
        embedder = self._embedder
        return self._batches + embedder.pulse if embedder and self._busy else None

    def stop(self) -> None:
        if embedder := self._embedder:
            embedder.set_interrupted(True)
        self.inbox.put(None)

    def _main(self) -> None:
        failure = failure_and_traceback(self._serve)
        self._embedder = None
        self._report(Closed(self.number, *failure))

    def _serve(self) -> None:
        share = self._spec.threads[self.number]
        embedder, shape = self._weights.open_embedder(self._spec.settings, share)
        self._embedder = embedder
        self._report(Ready(self.number, shape))
        while batch := wait_for_work(self.inbox, self._weights.release_threads):
            self._busy = True
            embedder.set_threads(self._spec.all_threads if batch.alone else share)
            values = embedder.embed(batch.texts)
            self._busy = False
            self._batches += 1
            if values is not None:
                self._report(Embedded(self.number, values))

    def _report(self, event: Event) -> None:
        for line in self._weights.drain_log():
            self._emit(line)
        self._emit(event)
