"""The life of a replica, for models and pools alike: connect, load, serve, and report its loss."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Literal, Self, TypeAlias
from weakref import WeakValueDictionary

import anyio
from msgspec import structs

from llama_actors.actors import Child, ChildStatus, Incarnation, Supervisor, open_supervisor
from llama_actors.actors.child import Handle
from llama_actors.actors.tasks import Signal, open_bare_task_group, run_together, task_block
from llama_actors.engine.protocol import HostSpec, Logged, Ping, Pong
from llama_actors.errors import ActorCrashed, ActorStopped, LoadError, caused_by
from llama_actors.hosting.files import PROGRESS_SECONDS, ModelFiles, Origin
from llama_actors.hosting.link import HostLost, Link, ThreadLink, Watchdog, with_traceback
from llama_actors.hosting.options import Hosting, Isolation, Ray
from llama_actors.hosting.process import ProcessLink
from llama_actors.hosting.replicas import AnyReplica, Crash, Dispatcher
from llama_actors.log import Logger
from llama_actors.progress import Progress

Kind: TypeAlias = Literal["generation", "embedding", "reranking"]

SCRIPTS: WeakValueDictionary[bytes, Callable[[Any, Isolation], Link]] = WeakValueDictionary()
"""What to connect to for each file that has no weights. A script can be opened by its path alone."""


class HostingActor(Child[Handle], Generic[Handle, AnyReplica]):
    """A lone replica lives in this actor's own runs.

    Several get a supervisor and a restart budget each, and only the loss of the last is this actor's crash.
    """

    log: Logger
    files: ModelFiles

    def __init__(self, hosting: Hosting, dispatcher: Dispatcher[AnyReplica, Any]) -> None:
        self.hosting = hosting
        self.allocated_kv_bytes = 0
        """What its KV caches take from the start. On Linux, one on the CPU grows as it is used."""
        self.budget = (hosting.max_restarts, hosting.period) if hosting.has_own_budget else None
        self._dispatcher = dispatcher
        self._supervisor: Supervisor | None = None

    @abstractmethod
    def kind(self, files: ModelFiles) -> Kind:
        """What it would be for, with these files."""

    @property
    @abstractmethod
    def is_busy(self) -> bool:
        """Once it has opened: whether closing it would fail any work."""

    @property
    def is_draining(self) -> bool:
        return False

    @abstractmethod
    def host_spec(self) -> HostSpec: ...

    @abstractmethod
    def greet(self, replica: AnyReplica, link: Link) -> None:
        """A new host is about to load."""

    @abstractmethod
    def receive(self, replica: AnyReplica, event: Any, ready: Callable[[], None]) -> None:
        """Call `ready` once the host can take work, and before giving it any. Raising is a crash."""

    def build(self) -> Self:
        return self

    @property
    def is_stopped(self) -> bool:
        return self._dispatcher.stopped is not None

    @task_block
    async def running_alone(self) -> AsyncIterator[Handle]:
        """Its budget becomes that of a supervisor of its own, so that giving up ends in `TooManyRestarts`."""
        self.budget = None
        async with open_supervisor(max_restarts=self.hosting.max_restarts, period=self.hosting.period) as own:
            yield await own.start(self)

    async def run(self, incarnation: Incarnation) -> None:
        self.status = incarnation.status
        replicas, given_up = self._dispatcher.replicas, Signal()
        if len(replicas) == 1:
            return await self._run_replica(replicas[0], incarnation)
        children = [
            _ReplicaChild(number, partial(self._run_replica, replica), self.hosting, given_up)
            for number, replica in enumerate(replicas)
        ]
        async with open_supervisor() as self._supervisor:
            await self._supervisor.start(children[0])  # It settles the sizes that the others must have.
            await run_together(partial(self._supervisor.start, child) for child in children[1:])
            incarnation.started()
            while not all(child.reason for child in children):
                await given_up.wait()
        raise caused_by(children[0].reason, ActorCrashed("every replica has been given up"))

    def describe(self, status: ChildStatus) -> ChildStatus:
        return replace(status, children=self._supervisor.children if self._supervisor else ())

    def closed(self, reason: ActorStopped) -> None:
        self._dispatcher.stop(reason)

    @property
    def has_opened(self) -> bool:
        return self._dispatcher.replicas[0].latest_link is not None

    def show(self, progress: Progress) -> None:
        if self.hosting.progress and not self.has_opened:
            self.hosting.progress(progress)

    async def _run_replica(self, replica: AnyReplica, incarnation: Incarnation) -> None:
        replica.runs += 1
        replica.incarnation = incarnation
        link = self._connect(restarted=replica.latest_link is not None)
        lost = False
        try:
            await link.open()
            await self._serve(replica, link, incarnation)
        except HostLost as loss:
            lost = True
            error = (
                ActorCrashed(str(loss))
                if replica.latest_link
                else LoadError(f"cannot open {self.hosting.source}: {loss}")
            )
            raise with_traceback(error, loss.traceback or await link.stacks()) from None
        finally:
            with anyio.CancelScope(shield=True):
                await link.close(kill=lost)

    def _connect(self, *, restarted: bool) -> Link:
        spec = self.host_spec()
        spec = structs.replace(spec, weights=structs.replace(spec.weights, restarted=restarted))
        if script := SCRIPTS.get(spec.weights.parts[0]):
            return script(spec, self.hosting.isolation)
        return connect(spec, self.hosting.isolation, self.files.origin)

    async def _serve(self, replica: AnyReplica, link: Link, incarnation: Incarnation) -> None:
        def ready() -> None:
            self.show(Progress("load", 100, 100))
            replica.link = replica.latest_link = link
            incarnation.started()

        watchdog = Watchdog(link, self.hosting.hang_seconds)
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
                            case Logged(level, message, fields):
                                getattr(self.log, level)(message, **fields)
                                continue
                            case Pong(loaded_percent=percent):
                                watchdog.hear(event)
                                self.show(Progress("load", min(percent, 99), 100))
                        self.receive(replica, event, ready)
        except Exception as error:
            crash = Crash(error, replica)
            raise
        finally:
            if replica.link:  # Its work need not wait for the link to close, which takes time.
                replica.link = None
                self._dispatcher.detach(replica, crash)
                if crash:
                    incarnation.refund(replica.refunds)
                    replica.refunds = 0

    async def _follow_first_load(self, link: Link) -> None:
        while not self.has_opened:
            link.send(Ping())
            await anyio.sleep(PROGRESS_SECONDS)


def connect(spec: HostSpec, isolation: Isolation, origin: Origin) -> Link:
    if isinstance(isolation, Ray):
        from llama_actors.hosting.ray import RayLink

        return RayLink(spec, isolation, origin)
    return ProcessLink(spec) if isolation == "process" else ThreadLink(spec.build)


class _ReplicaChild(Child[None]):
    handle = None

    def __init__(
        self, number: int, run: Callable[[Incarnation], Awaitable[None]], hosting: Hosting, given_up: Signal
    ) -> None:
        self.name = f"replica-{number}"
        self.budget = hosting.max_restarts, hosting.period
        self.reason: ActorStopped | None = None
        self._run = run
        self._given_up = given_up

    def build(self) -> Self:
        return self

    async def run(self, incarnation: Incarnation) -> None:
        await self._run(incarnation)

    def closed(self, reason: ActorStopped) -> None:
        self.reason = reason
        self._given_up.notify()
