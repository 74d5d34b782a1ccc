"""One of the hosts behind a handle, as it stands from one restart to the next."""

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Self, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import anyio
from msgspec import structs

from llama_actors.actors import Child, ChildStatus, Incarnation, Supervisor, open_supervisor
from llama_actors.actors.child import Handle
from llama_actors.actors.tasks import Signal, open_bare_task_group, task_block
from llama_actors.engine.protocol import HostSpec, Logged, Ping, Pong
from llama_actors.errors import ActorCrashed, ActorStopped, LoadError, caused_by
from llama_actors.hosting.files import PROGRESS_SECONDS, ModelFiles, Origin, find_files
from llama_actors.hosting.link import HANG_SECONDS, HostLost, Link, ThreadLink, Watchdog
from llama_actors.hosting.options import Isolation, Ray
from llama_actors.hosting.process import ProcessLink
from llama_actors.log import Logger
from llama_actors.progress import Progress
from llama_actors.validation import StrPath


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaStats:
    """A snapshot of one replica."""

    serving: bool
    """False while it starts or restarts, and once it is given up."""
    active: int
    queued: int
    """Work that waits at this replica."""
    restarts: int
    pid: int
    """Of its latest process, on the machine where that ran."""
    node: str | None
    """Ray's id for that machine."""


class Replica(ABC):
    """A dispatcher subclasses this, to keep account of the work that each replica has."""

    def __init__(self) -> None:
        self.link: Link | None = None
        """Only while it serves."""
        self.latest: Link | None = None
        """The last link that served."""
        self.runs = 0
        self.refunds = 0
        """Restarts that turned out to be a request's fault, and are not yet back in its budget."""

    @abstractmethod
    def count_work(self) -> tuple[int, int]:
        """How much is active, and how much is queued."""

    def send(self, command: object) -> None:
        if self.link:
            self.link.send(command)

    def stats(self) -> ReplicaStats:
        active, queued = self.count_work()
        return ReplicaStats(
            serving=self.link is not None,
            active=active,
            queued=queued,
            restarts=max(self.runs - 1, 0),
            pid=self.latest.pid if self.latest else 0,
            node=self.latest.node if self.latest else None,
        )


class Crash:
    """It costs its replica a restart, which is given back if the fault is traced to a request."""

    def __init__(self, replica: Replica, error: Exception) -> None:
        self.error = error
        self._payer: Replica | None = replica

    def refund(self) -> None:
        """Only the first call counts."""
        if self._payer:
            self._payer.refunds += 1
            self._payer = None


Run: TypeAlias = Callable[[Incarnation], Awaitable[None]]


class Crew:
    """Each replica restarts alone, on a budget of its own. Only the loss of the last is the actor's crash."""

    def __init__(self, runs: Sequence[Run], budget: tuple[int, float]) -> None:
        self._runs = runs
        self._budget = budget
        self._supervisor: Supervisor | None = None

    def statuses(self) -> tuple[ChildStatus, ...]:
        return self._supervisor.children if self._supervisor else ()

    async def run(self, incarnation: Incarnation) -> None:
        if len(self._runs) == 1:
            return await self._runs[0](incarnation)

        changed = Signal()
        members = [_Member(number, run, self._budget, changed) for number, run in enumerate(self._runs)]
        async with open_supervisor() as self._supervisor:
            await self._supervisor.start(members[0])  # It settles the sizes that the others must have.
            await _start_together(self._supervisor, members[1:])
            incarnation.started()
            while not all(member.reason for member in members):
                await changed.wait()
        raise caused_by(members[0].reason, ActorCrashed("every replica has been given up"))


class _Member(Child[None]):
    handle = None

    def __init__(self, number: int, run: Run, budget: tuple[int, float], changed: Signal) -> None:
        self.name = f"replica-{number}"
        self.budget = budget
        self.reason: ActorStopped | None = None
        self._run = run
        self._changed = changed

    def build(self) -> Self:
        return self

    async def run(self, incarnation: Incarnation) -> None:
        await self._run(incarnation)

    def closed(self, reason: ActorStopped) -> None:
        self.reason = reason
        self._changed.notify()


async def _start_together(supervisor: Supervisor, members: Sequence[_Member]) -> None:
    """Raise only the first failure, since replicas tend to fail alike."""
    failures: list[Exception] = []

    async def start(member: _Member) -> None:
        try:
            await supervisor.start(member)
        except Exception as failure:
            failures.append(failure)
            group.cancel_scope.cancel()

    async with open_bare_task_group() as group:
        for member in members:
            group.start_soon(start, member)
    if failures:
        raise failures[0]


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


def connect(spec: HostSpec, isolation: Isolation, origin: Origin) -> Link:
    if isinstance(isolation, Ray):
        from llama_actors.hosting.ray import RayLink

        return RayLink(spec, isolation, origin)
    return ProcessLink(spec) if isolation == "process" else ThreadLink(spec)
