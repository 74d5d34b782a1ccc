"""The pool's actor, and the two ways to start it. The workers of one replica start and restart together."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib import import_module
from types import MappingProxyType
from typing import Unpack

from llama_actors.actors import Child, ChildStatus
from llama_actors.actors.tasks import in_thread, open_bare_task_group, task_block
from llama_actors.embeddings.dispatcher import PoolDispatcher, PoolReplica
from llama_actors.embeddings.embedder import Embedder, EmbedderInfo
from llama_actors.embeddings.inputs import Framer
from llama_actors.embeddings.options import (
    EmbedderOptions,
    PoolSettings,
    is_reranker,
    parse_embedder_options,
    plan_workers,
)
from llama_actors.engine.protocol import Closed, Pong
from llama_actors.errors import LoadError
from llama_actors.hosting.actor import HostingActor, Kind
from llama_actors.hosting.files import ModelFiles, find_files
from llama_actors.hosting.link import HostLost, Link, with_traceback
from llama_actors.llama.embedder import Embedded, Event, PoolHostSpec, Ready, Shape
from llama_actors.log import Logger
from llama_actors.validation import StrPath


@task_block
async def open_embedder(source: StrPath, **options: Unpack[EmbedderOptions]) -> AsyncIterator[Embedder]:
    """Run an embedding model or a cross-encoder, under a supervisor of its own, until the block ends.

    The source and the errors are as for `open_model`. For the options, see `EmbedderOptions`.

    Example:
        async with open_embedder("sentence-transformers/all-MiniLM-L6-v2") as pool:
            vectors = await pool.embed(["a cat", "a dog"])
    """
    async with PoolActor(parse_embedder_options(source, options)).running_alone() as embedder:
        yield embedder


class EmbedderSpec:
    """A pool for `Supervisor.start`, which returns its `Embedder`. It takes what `open_embedder` takes.

    It spends its supervisor's restart budget, unless `max_restarts` or `period` gives it its own.
    """

    def __init__(self, source: StrPath, **options: Unpack[EmbedderOptions]) -> None:
        self._settings = parse_embedder_options(source, options)

    def build(self) -> Child[Embedder]:
        """Make a new actor. A supervisor calls this."""
        return PoolActor(self._settings)


class PoolActor(HostingActor[Embedder, PoolReplica]):
    name = "embedder"
    log = Logger("llama_actors.embedder")

    def __init__(self, settings: PoolSettings) -> None:
        self._settings = settings
        self._pool = PoolDispatcher(settings.hosting.replicas)
        super().__init__(settings.hosting, self._pool)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self.files = await find_files(self.hosting, self.show)
        self._spec = await in_thread(self._plan)
        async with open_bare_task_group() as self._readers:  # Of streams' sources.
            yield
            self._readers.cancel_scope.cancel()

    def kind(self, files: ModelFiles) -> Kind:
        pooling = self._settings.pooling
        return "reranking" if (pooling == "rank" if pooling else is_reranker(files)) else "embedding"

    @property
    def is_busy(self) -> bool:
        return bool((stats := self.handle.stats()).active or stats.queued)

    def host_spec(self) -> PoolHostSpec:
        return self._spec

    def greet(self, replica: PoolReplica, link: Link) -> None:
        replica.idle.clear()

    def receive(self, replica: PoolReplica, event: Event, ready: Callable[[], None]) -> None:
        match event:
            case Embedded():
                self._pool.receive(replica, event)
            case Pong():
                self._pool.hear(replica)
            case Ready(worker, shape):
                replica.idle.append(worker)
                if len(replica.idle) == len(self._spec.threads):
                    if not self.has_opened:
                        self._make_handle(shape)
                    ready()
                    self._pool.feed()
            case Closed(worker, error, traceback) if replica.link:
                raise HostLost(f"worker {worker} failed: {error}", traceback)
            case Closed(_, error, traceback):
                raise with_traceback(LoadError(error), traceback)

    def describe(self, status: ChildStatus) -> ChildStatus:
        return replace(super().describe(status), mailbox=self._pool.queued if self.has_opened else 0)

    def _plan(self) -> PoolHostSpec:
        import_module("numpy")  # Now, in this thread, or the first call would stall the event loop for it.
        return PoolHostSpec(
            self.files.weights, *plan_workers(self._settings, self.files), self.hosting.threads
        )

    def _make_handle(self, shape: Shape) -> None:
        files, spec, defaults = self.files, self._spec, self._settings.defaults
        defaults.check_dimensions(shape.width)
        info = EmbedderInfo(
            name=files.name,
            path=files.path,
            architecture=files.architecture,
            pooling=spec.settings.pooling,
            dimensions=defaults.dimensions or shape.width,
            context_size=spec.settings.context_size,
            batch_size=spec.settings.batch_size,
            workers=len(spec.threads),
            threads=sum(spec.threads),
            replicas=self.hosting.replicas,
            metadata=MappingProxyType(files.metadata),
        )
        self._pool.set_shape(shape, info.batch_size)
        self.handle = Embedder(
            info, self._pool, Framer(files, info.context_size), defaults, self._readers, self.status
        )
