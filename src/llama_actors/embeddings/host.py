"""The side of a pool that computes: one set of weights, and a thread and context for each worker."""

from collections.abc import Callable
from queue import SimpleQueue

from msgspec.structs import asdict

from llama_actors import _native
from llama_actors.embeddings.protocol import Command, Embed, Embedded, Event, Ready, Shape, WorkerSettings
from llama_actors.engine.hosting import HostSpec
from llama_actors.engine.llama_loading import LazyWeights
from llama_actors.engine.protocol import Closed, Ping, Pong
from llama_actors.engine.threads import failure_of, start_thread, wait_for_work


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
        error = failure_of(self._serve)
        self._embedder = None
        self._report(Closed(self.number, error))

    def _serve(self) -> None:
        share = self._spec.threads[self.number]
        embedder, shape = self._weights.open_embedder(self._spec.settings, share)
        self._embedder = embedder
        self._report(Ready(self.number, shape))
        while batch := wait_for_work(self.inbox):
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
