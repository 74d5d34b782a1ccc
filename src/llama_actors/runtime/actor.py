"""The model actor. Each incarnation owns one host: weights, contexts and decode threads."""

import dataclasses
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from llama_actors.actors import Child, ChildStatus, Incarnation
from llama_actors.actors.tasks import open_bare_task_group
from llama_actors.chat.prompts import Prompts
from llama_actors.engine.host import ModelHostSpec
from llama_actors.engine.protocol import Closed, Event, Logged, Open, Opened, Ping, Pong, Report
from llama_actors.engine.settings import Limits
from llama_actors.errors import ActorCrashed, ActorStopped, LoadError
from llama_actors.generation.adapters import StrPath
from llama_actors.generation.engines import SHARED
from llama_actors.generation.options import sampling_defaults
from llama_actors.generation.service import Service
from llama_actors.log import Logger
from llama_actors.progress import Progress
from llama_actors.runtime.handle import Model
from llama_actors.runtime.loading import PROGRESS_SECONDS, ModelFiles, find_files
from llama_actors.runtime.options import context_settings, weights_settings
from llama_actors.runtime.status import Vitals, describe
from llama_actors.sessions.registry import Sessions, open_sessions
from llama_actors.transport import connect
from llama_actors.transport.link import HostLost, Link
from llama_actors.transport.watchdog import HANG_SECONDS, Watchdog

log = Logger("llama_actors.model")

MAX_RESTARTS = 5
PERIOD_SECONDS = 60

STAND_INS: WeakValueDictionary[bytes, Callable[[ModelHostSpec, str], Link]] = WeakValueDictionary()
"""By path, the files that have no weights and what to connect to for each. Scripts put themselves here."""


class ModelActor(Child[Model]):
    name = "model"
    _sessions: Sessions
    _tasks: TaskGroup
    _prompts: Prompts

    def __init__(self, source: StrPath, options: Mapping[str, Any]) -> None:
        if "max_restarts" in options or "period" in options:
            self.budget = options.get("max_restarts", MAX_RESTARTS), options.get("period", PERIOD_SECONDS)
        self._source = source
        self._options = options
        self._settings = context_settings(options)
        self._files: ModelFiles | None = None
        self._service: Service | None = None
        self._vitals = Vitals(os.getpid())

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        limit = self._options.get("max_dedicated_sessions", 8)
        async with (
            open_sessions(self._options.get("store"), limit) as self._sessions,
            open_bare_task_group() as self._tasks,
        ):
            yield
            self._tasks.cancel_scope.cancel()

    async def run(self, incarnation: Incarnation) -> None:
        self._vitals.restarts, self._status = incarnation.number, incarnation.status
        self._files = files = self._files or await self._find_files()
        weights = weights_settings(self._options, files.parts)
        spec = ModelHostSpec(replace(weights, restarted=incarnation.number > 0))
        link = STAND_INS.get(files.parts[0], connect)(spec, self._options.get("isolation", "thread"))
        lost = False
        try:
            await self._live(link, files, incarnation)
        except HostLost as loss:
            lost = True
            if self._service is None:
                raise LoadError(f"cannot open {self._source}: {loss}") from None
            raise ActorCrashed(str(loss)) from None
        finally:
            with anyio.CancelScope(shield=True):
                await link.close(kill=lost)

    def describe(self, status: ChildStatus) -> ChildStatus:
        if self._service is None:
            return status
        return dataclasses.replace(
            status, mailbox=self.handle.stats().queued, children=self._sessions.statuses()
        )

    def closed(self, reason: ActorStopped) -> None:
        if service := self._service:
            service.engines.detach(reason)
            service.dispatcher.fail(reason)

    async def _find_files(self) -> ModelFiles:
        files = await find_files(self._source, self._options, self._show)
        template = self._options.get("chat_template", files.metadata.get("tokenizer.chat_template"))
        self._prompts = Prompts(files.tokenizer, template)
        self._tasks.start_soon(self._prompts.warm_up)
        return files

    async def _live(self, link: Link, files: ModelFiles, incarnation: Incarnation) -> None:
        watchdog = Watchdog(link, self._options.get("hang_seconds", HANG_SECONDS))
        service = None
        try:
            async with open_bare_task_group() as group:
                if link.can_be_killed:
                    group.start_soon(watchdog.run)
                limits, early_events = await self._load(link, watchdog)
                service = self._service or self._first_opening(files, limits)
                self._vitals.pid = link.pid
                incarnation.started()
                if not service.engines.stopped:
                    service.engines.attach(link)
                    service.dispatcher.resume()
                events = early_events
                while True:
                    for event in events:
                        self._handle(event, service, watchdog, incarnation)
                    events = await link.receive()
        except Exception as crash:
            if service:
                service.engines.detach()
                incarnation.refund(service.dispatcher.blame(crash, incarnation.number))
            raise
        finally:
            if service:
                service.engines.detach()
                service.dispatcher.recall()

    async def _load(self, link: Link, watchdog: Watchdog) -> tuple[Limits, list[Event]]:
        link.send(Open(SHARED, self._settings))
        early_events: list[Event] = []
        limits = None
        while limits is None:
            with anyio.move_on_after(PROGRESS_SECONDS) as wait:
                events = await link.receive()
            if wait.cancelled_caught:
                link.send(Ping())
                continue
            for event in events:
                match event:
                    case Opened():
                        limits = event.limits
                        self._show(Progress("load", 100, 100))
                    case Closed(error=error):
                        raise LoadError(error)
                    case Pong(loaded_percent=percent):
                        watchdog.hear(event)
                        self._show(Progress("load", 100 if limits else min(percent, 99), 100))
                    case Logged():
                        _log(event)
                    case _:
                        early_events.append(event)
        return limits, early_events

    def _first_opening(self, files: ModelFiles, limits: Limits) -> Service:
        # Requests in flight count on these sizes, so a restart must not choose others.
        self._settings = replace(
            self._settings, context_size=limits.context_size, slots=limits.slots, cache_size=limits.cache_size
        )
        prompts = self._prompts
        service = self._service = Service(
            prompts, sampling_defaults(files.metadata), limits, self._options.get("max_queue"), self._tasks
        )
        self._sessions.serve(service, self._settings)
        self.handle = Model(
            service, self._sessions, describe(files, limits, prompts.source), self._vitals, self._status
        )
        return service

    def _handle(self, event: Event, service: Service, watchdog: Watchdog, incarnation: Incarnation) -> None:
        match event:
            case Report():
                service.dispatcher.receive(event)
            case Pong():
                watchdog.hear(event)
            case Logged():
                _log(event)
            case Opened(engine):
                service.engines.opened(engine)
            case Closed(engine, error) if engine == SHARED:
                raise ActorCrashed(f"the engine failed: {error}")
            case Closed(engine, error):
                had_opened = service.engines.closed(event)
                if error and had_opened:
                    log.warning("dedicated engine crashed", engine=engine, error=error)
                    service.dispatcher.blame(ActorCrashed(error), incarnation.number, engine)
                elif error:
                    service.dispatcher.fail(LoadError(error), engine)
                service.dispatcher.recall(engine)
                service.dispatcher.resume()

    def _show(self, progress: Progress) -> None:
        if self._service is None and (callback := self._options.get("progress")):
            callback(progress)


def _log(line: Logged) -> None:
    getattr(log, line.level)(line.event, **line.fields)
