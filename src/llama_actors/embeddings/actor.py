"""The pool's actor. Each incarnation owns one host, whose workers start and restart together."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib import import_module
from types import MappingProxyType
from typing import Any

import anyio
from msgspec import structs

from llama_actors.actors import Child, ChildStatus, Incarnation
from llama_actors.actors.tasks import in_thread, open_bare_task_group
from llama_actors.embeddings.dispatcher import Dispatcher
from llama_actors.embeddings.handle import Embedder
from llama_actors.embeddings.host import PoolHostSpec
from llama_actors.embeddings.inputs import Framer
from llama_actors.embeddings.options import check_dimensions, divide_threads, worker_settings
from llama_actors.embeddings.protocol import Embedded, Ready, Shape
from llama_actors.embeddings.results import EmbedderInfo
from llama_actors.embeddings.service import Service, log
from llama_actors.engine.protocol import Closed, Logged, Ping, Pong
from llama_actors.errors import ActorCrashed, ActorStopped, LoadError
from llama_actors.generation.adapters import StrPath
from llama_actors.progress import Progress
from llama_actors.runtime.actor import MAX_RESTARTS, PERIOD_SECONDS
from llama_actors.runtime.loading import PROGRESS_SECONDS, ModelFiles, find_files
from llama_actors.runtime.options import weights_settings
from llama_actors.runtime.status import Vitals
from llama_actors.transport import connect
from llama_actors.transport.link import HostLost, Link
from llama_actors.transport.watchdog import HANG_SECONDS, Watchdog


class PoolActor(Child[Embedder]):
    name = "embedder"
    _files: ModelFiles
    _spec: PoolHostSpec

    def __init__(self, source: StrPath, options: Mapping[str, Any]) -> None:
        self._source = source
        self._options = options
        self._dispatcher: Dispatcher | None = None
        self._vitals = Vitals(os.getpid())
        if options.keys() & {"max_restarts", "period"}:
            self.budget = options.get("max_restarts", MAX_RESTARTS), options.get("period", PERIOD_SECONDS)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._files = await find_files(self._source, self._options, self._show, to_generate=False)
        self._spec = await in_thread(self._plan)
        async with open_bare_task_group() as self._readers:  # Of streams' sources.
            yield
            self._readers.cancel_scope.cancel()

    async def run(self, incarnation: Incarnation) -> None:
        self._vitals.restarts = incarnation.number
        weights = structs.replace(self._spec.weights, restarted=incarnation.number > 0)
        link = connect(structs.replace(self._spec, weights=weights), self._options.get("isolation", "thread"))
        watchdog = Watchdog(link, self._options.get("hang_seconds", HANG_SECONDS))
        crashed = False
        try:
            async with open_bare_task_group() as group:
                if link.can_be_killed:
                    group.start_soon(watchdog.run)
                group.start_soon(self._follow_first_load, link)
                await self._serve(link, watchdog, incarnation)
        except HostLost as loss:
            crashed = True
            if self._dispatcher is None:
                raise LoadError(f"cannot open {self._source}: {loss}") from None
            crash = ActorCrashed(str(loss))
            incarnation.refund(self._dispatcher.blame(crash))
            raise crash from None
        finally:
            if self._dispatcher:
                self._dispatcher.detach()
            with anyio.CancelScope(shield=True):
                await link.close(kill=crashed)

    def describe(self, status: ChildStatus) -> ChildStatus:
        return replace(status, mailbox=self._dispatcher.queued) if self._dispatcher else status

    def closed(self, reason: ActorStopped) -> None:
        if self._dispatcher:
            self._dispatcher.stop(reason)

    def _plan(self) -> PoolHostSpec:
        import_module("numpy")  # Now, in this thread, or the first call would stall the event loop for it.
        options, files = self._options, self._files
        return PoolHostSpec(
            weights_settings(options, files.parts), worker_settings(options, files), divide_threads(options)
        )

    async def _follow_first_load(self, link: Link) -> None:
        while self._dispatcher is None:
            link.send(Ping())
            await anyio.sleep(PROGRESS_SECONDS)

    async def _serve(self, link: Link, watchdog: Watchdog, incarnation: Incarnation) -> None:
        workers = len(self._spec.threads)
        starting = set(range(workers))
        while True:
            for event in await link.receive():
                match event:
                    case Embedded() if self._dispatcher:
                        self._dispatcher.receive(event)
                    case Ready(worker, shape):
                        starting.remove(worker)
                        if not starting:
                            self._dispatcher = self._dispatcher or self._first_opening(shape)
                            self._dispatcher.attach(link, workers)
                            self._vitals.pid = link.pid
                            incarnation.started()
                    case Closed(worker, error):
                        raise LoadError(error) if starting else HostLost(f"worker {worker} failed: {error}")
                    case Pong(loaded_percent=percent):
                        watchdog.hear(event)
                        self._show(Progress("load", min(percent, 99), 100))
                    case Logged(level, message, fields):
                        getattr(log, level)(message, **fields)

    def _first_opening(self, shape: Shape) -> Dispatcher:
        check_dimensions(self._options, shape.width)
        self._show(Progress("load", 100, 100))
        files, spec = self._files, self._spec
        info = EmbedderInfo(
            name=files.metadata.get("general.name", files.path.stem),
            path=files.path,
            architecture=files.architecture,
            pooling=spec.settings.pooling,
            dimensions=self._options.get("dimensions", shape.width),
            context_size=spec.settings.context_size,
            batch_size=spec.settings.batch_size,
            workers=len(spec.threads),
            threads=sum(spec.threads),
            metadata=MappingProxyType(files.metadata),
        )
        dispatcher = Dispatcher(shape, info.batch_size)
        service = Service(info, dispatcher, Framer(files), self._options)
        self.handle = Embedder(service, self._readers, self._vitals)
        return dispatcher

    def _show(self, progress: Progress) -> None:
        if self._dispatcher is None and (callback := self._options.get("progress")):
            callback(progress)
