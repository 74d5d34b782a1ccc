"""What a model's actor and a pool's have in common: replicas, each a supervised host behind a link."""

import os
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Self, TypeVar
from weakref import WeakValueDictionary

import anyio
from msgspec import structs

from llama_actors.actors import Child, ChildStatus, Incarnation, open_supervisor
from llama_actors.actors.child import Handle
from llama_actors.actors.tasks import open_bare_task_group, task_block
from llama_actors.engine.hosting import HostSpec
from llama_actors.engine.protocol import Logged, Ping, Pong
from llama_actors.errors import ActorCrashed, LoadError
from llama_actors.generation.adapters import StrPath
from llama_actors.log import Logger
from llama_actors.progress import Progress
from llama_actors.runtime.loading import PROGRESS_SECONDS, ModelFiles, find_files
from llama_actors.runtime.replicas import Crew
from llama_actors.transport import Isolation, connect
from llama_actors.transport.link import HostLost, Link
from llama_actors.transport.replica import Crash, Replica
from llama_actors.transport.watchdog import HANG_SECONDS, Watchdog

_MAX_RESTARTS = 5
_PERIOD_SECONDS = 60

STAND_INS: WeakValueDictionary[bytes, Callable[[Any, Isolation], Link]] = WeakValueDictionary()
"""By path, the files that have no weights and what to connect to for each. Scripts put themselves here."""

Member = TypeVar("Member", bound=Replica)


class HostedActor(Child[Handle], Generic[Handle, Member]):
    """A lone replica lives in this actor's own runs. Several get a supervisor, and a budget each."""

    log: Logger
    files: ModelFiles

    def __init__(self, source: StrPath, options: Mapping[str, Any], replicas: Sequence[Member]) -> None:
        self.options = options
        self.replicas = replicas
        self._source = source
        self._limits = options.get("max_restarts", _MAX_RESTARTS), options.get("period", _PERIOD_SECONDS)
        if options.keys() & {"max_restarts", "period"}:
            self.budget = self._limits
        self._crew = Crew([partial(self._run_replica, replica) for replica in replicas], self._limits)

    @abstractmethod
    def host_spec(self) -> HostSpec: ...

    @abstractmethod
    def greet(self, replica: Member, link: Link) -> None:
        """A new host is about to load."""

    @abstractmethod
    def receive(self, replica: Member, event: Any, ready: Callable[[], None]) -> None:
        """Call `ready` once the host can take work, and before giving it any. Raising is a crash."""

    @abstractmethod
    def recall(self, replica: Member, crash: Crash | None) -> None:
        """Take back the work of a host that was serving."""

    def build(self) -> Self:
        return self

    @task_block
    async def running_alone(self) -> AsyncIterator[Handle]:
        """Its budget becomes that of a supervisor of its own, so that giving up ends in `TooManyRestarts`."""
        (max_restarts, period), self.budget = self._limits, None
        async with open_supervisor(max_restarts=max_restarts, period=period) as supervisor:
            yield await supervisor.start(self)

    async def find_files(self, *, to_generate: bool) -> None:
        self.files = await find_files(self._source, self.options, self._show, to_generate=to_generate)

    async def run(self, incarnation: Incarnation) -> None:
        self.status = incarnation.status
        await self._crew.run(incarnation)

    def describe(self, status: ChildStatus) -> ChildStatus:
        return replace(status, children=self._crew.statuses())

    @property
    def _has_opened(self) -> bool:
        return self.replicas[0].latest is not None

    async def _run_replica(self, replica: Member, incarnation: Incarnation) -> None:
        replica.runs += 1
        link = self._connect(restarted=replica.latest is not None)
        lost = False
        try:
            await link.open()
            await self._serve(replica, link, incarnation)
        except HostLost as loss:
            lost = True
            if replica.latest is None:
                raise LoadError(f"cannot open {self._source}: {loss}") from None
            raise ActorCrashed(str(loss)) from None
        finally:
            with anyio.CancelScope(shield=True):
                await link.close(kill=lost)

    def _connect(self, *, restarted: bool) -> Link:
        spec, isolation = self.host_spec(), self.options["isolation"]
        spec = structs.replace(spec, weights=structs.replace(spec.weights, restarted=restarted))
        if stand_in := STAND_INS.get(self.files.parts[0]):
            return stand_in(spec, isolation)
        return connect(spec, isolation, self.files.origin)

    async def _serve(self, replica: Member, link: Link, incarnation: Incarnation) -> None:
        def ready() -> None:
            self._show(Progress("load", 100, 100))
            replica.link = replica.latest = link
            incarnation.started()

        watchdog = Watchdog(link, self.options.get("hang_seconds", HANG_SECONDS))
        crash = None
        try:
            async with open_bare_task_group() as group:
                if link.can_be_killed:
                    group.start_soon(watchdog.run)
                group.start_soon(self._follow_first_load, link)
                self.greet(replica, link)
                while True:
                    for event in await link.receive():
                        match event:
                            case Pong(loaded_percent=percent):
                                watchdog.hear(event)
                                self._show(Progress("load", min(percent, 99), 100))
                                self.receive(replica, event, ready)
                            case Logged(level, message, fields):
                                getattr(self.log, level)(message, **fields)
                            case _:
                                self.receive(replica, event, ready)
        except Exception as error:
            crash = Crash(replica, error)
            raise
        finally:
            if replica.link:  # Before the host is buried, which takes time that its work need not wait.
                replica.link = None
                self.recall(replica, crash)
                if crash:
                    incarnation.refund(replica.refunds)
                    replica.refunds = 0

    async def _follow_first_load(self, link: Link) -> None:
        while not self._has_opened:
            link.send(Ping())
            await anyio.sleep(PROGRESS_SECONDS)

    def _show(self, progress: Progress) -> None:
        if not self._has_opened and (callback := self.options.get("progress")):
            callback(progress)


def checked_source(source: object) -> StrPath:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a model's source must be a str or a path, not {type(source).__name__}")
    return source
