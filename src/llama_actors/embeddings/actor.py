"""The pool's actor. Each of its replicas is one host, whose workers start and restart together."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib import import_module
from types import MappingProxyType
from typing import Any

from llama_actors.actors import ChildStatus
from llama_actors.actors.tasks import in_thread, open_bare_task_group
from llama_actors.embeddings.dispatcher import Dispatcher, PoolReplica
from llama_actors.embeddings.handle import Embedder
from llama_actors.embeddings.inputs import Framer
from llama_actors.embeddings.options import check_dimensions, count_workers, divide_threads, worker_settings
from llama_actors.embeddings.results import EmbedderInfo
from llama_actors.embeddings.service import Service, log
from llama_actors.engine.protocol import Closed, Pong
from llama_actors.errors import ActorStopped, LoadError
from llama_actors.hosting.link import HostLost, Link
from llama_actors.hosting.options import weights_settings
from llama_actors.hosting.replicas import Crash, HostedActor
from llama_actors.llama.embedder import Embedded, Event, PoolHostSpec, Ready, Shape
from llama_actors.validation import StrPath


class PoolActor(HostedActor[Embedder, PoolReplica]):
    name = "embedder"
    log = log

    def __init__(self, source: StrPath, options: Mapping[str, Any]) -> None:
        super().__init__(source, options, [PoolReplica() for _ in range(options["replicas"])])
        self._dispatcher: Dispatcher | None = None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        await self.find_files(to_generate=False)
        self._spec = await in_thread(self._plan)
        async with open_bare_task_group() as self._readers:  # Of streams' sources.
            yield
            self._readers.cancel_scope.cancel()

    def host_spec(self) -> PoolHostSpec:
        return self._spec

    def greet(self, replica: PoolReplica, link: Link) -> None:
        replica.idle.clear()

    def receive(self, replica: PoolReplica, event: Event, ready: Callable[[], None]) -> None:
        match event:
            case Embedded() if self._dispatcher:
                self._dispatcher.receive(replica, event)
            case Pong() if self._dispatcher:
                self._dispatcher.hear(replica)
            case Ready(worker, shape):
                replica.idle.append(worker)
                if len(replica.idle) == len(self._spec.threads):
                    self._dispatcher = self._dispatcher or self._first_opening(shape)
                    ready()
                    self._dispatcher.feed()
            case Closed(worker, error):
                raise HostLost(f"worker {worker} failed: {error}") if replica.link else LoadError(error)

    def recall(self, replica: PoolReplica, crash: Crash | None) -> None:
        assert self._dispatcher
        self._dispatcher.detach(replica, crash)

    def describe(self, status: ChildStatus) -> ChildStatus:
        return replace(super().describe(status), mailbox=self._dispatcher.queued if self._dispatcher else 0)

    def closed(self, reason: ActorStopped) -> None:
        if self._dispatcher:
            self._dispatcher.stop(reason)

    def _plan(self) -> PoolHostSpec:
        import_module("numpy")  # Now, in this thread, or the first call would stall the event loop for it.
        options, files = self.options, self.files
        shares = divide_threads(options["threads"], count_workers(options, files))
        settings = worker_settings(options, files, min(shares))
        return PoolHostSpec(weights_settings(options, files.parts), settings, shares, options["threads"])

    def _first_opening(self, shape: Shape) -> Dispatcher:
        check_dimensions(self.options, shape.width)
        files, spec = self.files, self._spec
        info = EmbedderInfo(
            name=files.name,
            path=files.path,
            architecture=files.architecture,
            pooling=spec.settings.pooling,
            dimensions=self.options.get("dimensions", shape.width),
            context_size=spec.settings.context_size,
            batch_size=spec.settings.batch_size,
            workers=len(spec.threads),
            threads=sum(spec.threads),
            replicas=len(self.replicas),
            metadata=MappingProxyType(files.metadata),
        )
        dispatcher = Dispatcher(self.replicas, shape, info.batch_size)
        self.handle = Embedder(
            Service(info, dispatcher, Framer(files), self.options), self._readers, self.status
        )
        return dispatcher
