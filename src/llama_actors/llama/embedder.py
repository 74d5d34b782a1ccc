"""The host of an embedder's workers, with its commands and events.

The host answers each `Embed` with one `Embedded`, unless that worker is `Closed` first.
"""

from collections.abc import Callable
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import asdict

from llama_actors import _native
from llama_actors.engine.host import ContextThread, ThreadedHost
from llama_actors.engine.protocol import Closed, Frame, HostSpec, Logged, Ping, Pong
from llama_actors.llama.backend import LlamaWeights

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
        return PoolHost(self, LlamaWeights(self.weights), emit)

    def open(self, weights: LlamaWeights, threads: int) -> _native.Embedder:
        with weights.exclusively() as loaded:
            has_cpu_layers = loaded.placement.gpu_layers <= loaded.model.layers
            own_kernels = has_cpu_layers and weights.kernel_set() is not None
            return _native.Embedder(
                loaded.model, threads=threads, own_kernels=own_kernels, **asdict(self.settings)
            )


class PoolHost(ThreadedHost):
    def __init__(self, spec: PoolHostSpec, weights: LlamaWeights, emit: Callable[[Event], None]) -> None:
        super().__init__(weights, emit)
        self._threads = {number: Worker(number, spec, weights, emit) for number in range(len(spec.threads))}

    def handle(self, command: Command) -> None:
        if isinstance(command, Ping):
            self._pong()
        else:
            self._threads[command.worker].send(command)


class Worker(ContextThread[_native.Embedder, Embed]):
    _weights: LlamaWeights

    def __init__(
        self, number: int, spec: PoolHostSpec, weights: LlamaWeights, emit: Callable[[Event], None]
    ) -> None:
        self._spec = spec
        super().__init__("embed", number, weights, emit)

    def _serve(self) -> None:
        share = self._spec.threads[self._number]
        embedder = self._context = self._spec.open(self._weights, share)
        self._pass_on_log()
        self._emit(Ready(self._number, Shape(width=embedder.width, max_texts=embedder.max_texts)))
        while batch := self._wait_for_work():
            self._busy = True
            embedder.set_threads(self._spec.all_threads if batch.alone else share)
            values = embedder.embed(batch.texts)
            self._busy = False
            self._steps += 1
            self._pass_on_log()
            if values is not None:
                self._emit(Embedded(self._number, values))
