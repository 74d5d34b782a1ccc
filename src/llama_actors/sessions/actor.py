"""A session as this worker has it open: its transcript, the line of requests for it, and its lease."""

import math
import os
import secrets
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias
from weakref import WeakValueDictionary

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from llama_actors.actors import Child, ChildStatus, Incarnation, Supervisor
from llama_actors.actors.tasks import Signal, in_thread
from llama_actors.chat.prompts import PLAIN
from llama_actors.engine.cache.disk import erase_snapshots
from llama_actors.engine.protocol import SHARED, ContextSettings
from llama_actors.errors import (
    ActorCrashed,
    ActorStopped,
    LlamaError,
    SessionConflict,
    StoreError,
    afresh,
)
from llama_actors.generation.answer import Responder
from llama_actors.generation.request import Handler, Reader, Request, Result, enclosing_requests
from llama_actors.log import Logger
from llama_actors.messages import Message
from llama_actors.sessions.journal import POLL_SECONDS, RENEWALS_IN_A_LEASE, Journals
from llama_actors.sessions.options import SessionSettings
from llama_actors.sessions.store import Store, leases
from llama_actors.sessions.store.database import Transaction
from llama_actors.sessions.store.leases import Lease
from llama_actors.sessions.transcript import Change, Transcript, Update

log = Logger("llama_actors.session")

MOST_IDLE = 1000
Erasure: TypeAlias = Literal["transcript", "everything"]


@dataclass(eq=False)
class Home:
    """What all the sessions of a model share."""

    responder: Responder
    store: Store
    journals: Journals
    supervisor: Supervisor
    cache_dir: bytes | None
    model_key: str
    """It is the same for models that can carry on each other's replies."""
    lease_seconds: float
    idle_seconds: float
    sessions: WeakValueDictionary[str, "OpenSession"] = field(default_factory=WeakValueDictionary)
    """By name. One that sleeps is here only for as long as the application has its handle."""
    dedicated: set["OpenSession"] = field(default_factory=set)
    leaseholders: dict[Request, Lease] = field(default_factory=dict)
    idle: OrderedDict["OpenSession", float] = field(default_factory=OrderedDict)
    """With the time at which each is to sleep."""

    async def erase(self, name: str, identifier: str | None, what: Erasure, engine: int = SHARED) -> str:
        """Return the id of what was erased, if anything was."""
        erased = await self.store.delete(name, identifier)
        # Another process may have deleted it, and left our caches.
        if what == "everything" and (identifier := erased or identifier):
            await self.forget(identifier, [], engine)
        return erased or ""

    async def forget(self, identifier: str, keep: list[int], engine: int) -> None:
        """Engines drop a session's state between steps. The files go now, even if no engine is running."""
        self.responder.router.forget(identifier, keep, engine)
        await self.erase_snapshots(identifier)

    async def erase_snapshots(self, identifier: str) -> None:
        if self.cache_dir:
            try:
                await in_thread(partial(erase_snapshots, Path(os.fsdecode(self.cache_dir)), identifier))
            except OSError as error:  # The store has changed by now, so it is too late to refuse.
                log.warning("snapshots not erased", session=identifier, reason=str(error))

    def note_idle(self, session: "OpenSession") -> None:
        if self.idle_seconds < math.inf:
            self.idle[session] = anyio.current_time() + self.idle_seconds
            if len(self.idle) > MOST_IDLE:
                self.idle.popitem(last=False)[0].fall_asleep()

    # Each of these is a task that lasts as long as the model.

    async def keep_putting_to_sleep(self) -> None:
        while True:
            await anyio.sleep_until(next(iter(self.idle.values()), anyio.current_time() + self.idle_seconds))
            while next(iter(self.idle.values()), math.inf) <= anyio.current_time():
                self.idle.popitem(last=False)[0].fall_asleep()

    async def keep_renewing(self) -> None:
        while True:
            await anyio.sleep(self.lease_seconds / RENEWALS_IN_A_LEASE)
            await self._renew()

    async def _renew(self) -> None:
        holders = self.leaseholders.copy()
        try:
            held = await self.store.renew(list(holders.values())) if holders else set()
        except StoreError as error:
            log.warning("leases not renewed", reason=str(error))
            return
        for request, lease in holders.items():
            if lease.token not in held:
                request.interrupt(leases.lost())  # Too late, and so harmless, if its commit released it.


class OpenSession:
    """Requests stand in line. Only the first may take the lease, and only with that change the transcript.

    It has an actor while it is awake. A failure while the transcript is being changed is that actor's crash,
    and the transcript is then read from the store again.
    """

    transcript: Transcript
    lease: Lease

    def __init__(
        self, name: str, home: Home, settings: SessionSettings, dedicated: ContextSettings | None
    ) -> None:
        self.name = name
        self.home = home
        self.settings = settings
        self.dedicated = dedicated
        self.engine = SHARED
        self.shaping = PLAIN
        """The last turn's, which shows how the history was last written as a prompt."""
        self.is_open = self.is_gone = False
        """While it is neither, whoever wants its name waits."""
        self.changed = Signal()
        self.actor: _Actor | None = None
        self._line = OrderedDict[Request, None]()
        self._tool_streams: set[Request] = set()
        """Those in the line that cannot finish unless their reader goes on reading."""
        self._has_lease_row = False
        """Whether the first in line holds the lease or waits for it, so that there is a row to release."""
        self._stopped: ActorStopped | None = None

    async def start(self, load: Callable[[], Awaitable[Transcript]]) -> None:
        self.home.sessions[self.name] = self
        if self.dedicated:
            self.home.dedicated.add(self)
        actor = self.actor = _Actor(self, load)
        try:
            await self.home.supervisor.start(actor, restart="transient", name="session")
        except BaseException:
            if not actor.has_lived:
                self.free_name()
            raise
        self.is_open = not self._stopped
        self.changed.notify()
        self.serve_first()

    def fall_asleep(self) -> None:
        if (actor := self.actor) and actor.is_serving and not self._line:
            self.actor = None
            actor.stop()

    async def close(self, *, erase: Erasure | None) -> bool:
        """Return whether anything was erased, once the name is free. It waits for no other worker."""

        async def stop() -> bool:
            self.is_open = False
            try:
                erased = bool(
                    erase and await self.home.erase(self.name, self.transcript.id, erase, self.engine)
                )
            except Exception:
                self.is_open = not self._stopped
                self.changed.notify()
                raise
            self._end_actor()
            return erased

        erased = False
        with suppress(ActorStopped):  # It was closed already.
            erased = await self.in_order(stop, leased=False)
        while not (self.is_open or self.is_gone):
            await self.changed.wait()
        return erased

    def stopped(self, reason: ActorStopped) -> None:
        self.is_open, self._stopped = False, self._stopped or reason
        for request in self._line:
            request.interrupt(self._stopped)

    def free_name(self) -> None:
        if self.home.sessions.get(self.name) is self:
            del self.home.sessions[self.name]
        self.home.dedicated.discard(self)
        self.home.idle.pop(self, None)
        self.is_gone = True
        self.changed.notify()

    def _end_actor(self) -> None:
        if self.actor:
            self.actor.stop()
        else:
            self.free_name()

    # The line.

    @property
    def line_length(self) -> int:
        return len(self._line)

    def check_usable(self) -> None:
        self.home.responder.router.check_usable()
        if self._stopped:
            raise afresh(self._stopped)

    async def in_order(self, work: Callable[[], Awaitable[Result]], *, leased: bool = True) -> Result:
        """Do something other than a turn. A cancel withdraws it, but only until it has begun."""

        async def wait_and_work(request: Request) -> Result | None:
            with request.cancellable():
                await (self.acquire(request) if leased else self._wait_until_first(request))
            return None if request.cancelled else await work()

        await checkpoint_if_cancelled()
        result: Result = await self.join_line(wait_and_work).result()
        return result

    def join_line(self, handler: Handler[Any], reader: Reader | None = None) -> Request:
        """The place is taken here, in the caller's task, because new tasks may start in any order."""
        self.check_usable()
        # Opening a second stream waits for nothing, so the first one's reader is free to do that.
        readers = (
            stream.reader.task for stream in self._tool_streams if stream.reader and not stream.cancelled
        )
        is_reader = not reader and self._tool_streams and anyio.get_current_task().coro in readers
        if is_reader or any(turn in self._line for turn in enclosing_requests.get()):
            raise RuntimeError(
                f"session {self.name!r} was used from inside its own turn, which would wait for ever"
            )
        request = Request(self.home.responder.requests, partial(self._hold_place, handler), reader)
        self._line[request] = None
        self.home.idle.pop(self, None)
        if reader and reader.task:
            self._tool_streams.add(request)
        return request

    def serve_first(self) -> None:
        if self._line:
            next(iter(self._line)).changed.notify()
        elif self.is_open and self.actor and not self.dedicated:
            self.home.note_idle(self)

    async def _hold_place(self, handler: Handler[Result], request: Request) -> Result:
        try:
            return await handler(request)
        finally:
            self.home.leaseholders.pop(request, None)
            if self._has_lease_row and next(iter(self._line)) is request:
                self._has_lease_row = False
                with anyio.CancelScope(shield=True), suppress(StoreError):  # It will expire.
                    await self.home.store.release(self.lease)
            del self._line[request]
            self._tool_streams.discard(request)
            self.serve_first()

    async def _wait_until_first(self, request: Request) -> None:
        while next(iter(self._line)) is not request or (self.actor and not self.actor.is_serving):
            await request.changed.wait()
        if not self.actor:
            await checkpoint_if_cancelled()
            self.actor = _Actor(self)
            with anyio.CancelScope(shield=True):  # Cancelling its start would close the session.
                await self.home.supervisor.start(self.actor, restart="transient", name="session")

    # The transcript.

    async def acquire(self, request: Request) -> None:
        """Wait for this worker's line and then for the store's, and read the latest history."""
        await self._wait_until_first(request)
        pause = POLL_SECONDS / 16
        while True:
            await checkpoint_if_cancelled()
            known = self.transcript.revision
            update, is_held = await self.home.store.acquire(self.name, self.transcript, self.lease)
            self._has_lease_row = update is not None
            await self._apply(update, known)
            if is_held:
                self.home.leaseholders[request] = self.lease
                return await checkpoint_if_cancelled()
            await anyio.sleep(pause := min(2 * pause, POLL_SECONDS))

    async def refresh(self) -> None:
        self.check_usable()
        known = self.transcript.revision
        await self._apply(await self.home.store.refresh(self.name, self.transcript), known)

    async def revise(self, change: Change, also: Callable[[Transaction], None] | None = None) -> None:
        """Store a change and give up the lease."""
        known = self.transcript.revision
        try:
            update = await self.home.store.revise(self.transcript, self.lease, change, also)
        except SessionConflict:
            with suppress(ActorStopped, StoreError):
                await self.refresh()
            raise
        except StoreError:
            self._has_lease_row = False  # Releasing would only fail as well. The lease will expire.
            raise
        except Exception as error:
            assert self.actor
            self.transcript.revision = -1
            self.actor.stop(error)
            raise ActorCrashed(f"session {self.name!r} crashed: {error!r}") from error
        self._has_lease_row = False
        await self._apply(update, known)

    async def _apply(self, update: Update | None, known_revision: int) -> None:
        """A refresh needs no lease, so the transcript may have moved on while the store was being asked."""
        transcript, (first_turn, _) = self.transcript, self.transcript.window
        with anyio.CancelScope(shield=True):
            if update is None:
                self.stopped(deleted := ActorStopped(f"session {self.name!r} has been deleted"))
                self._end_actor()
                await self.home.forget(transcript.id, [], self.engine)
                raise afresh(deleted)
            if transcript.revision == known_revision or transcript.revision < update.revision:
                transcript.apply(update)
                if update.erases:
                    await self._forget_erased(first_turn)

    async def _forget_erased(self, first_turn: int) -> None:
        """The caches may keep only what the next prompt would begin with, whatever the user says."""
        keep = []
        with suppress(ValueError, LlamaError):  # It may be too long, or its images may have no projector.
            messages = [*self.transcript.messages(first_turn), Message("user")]
            keep = (await self.home.responder.prompts.chat(messages, self.shaping)).tokens
        await self.home.forget(self.transcript.id, keep, self.engine)


class _Actor(Child[OpenSession]):
    """What the supervisor runs for a session that is awake. It owns any dedicated engine."""

    budget = (5, 60.0)

    def __init__(self, session: OpenSession, load: Callable[[], Awaitable[Transcript]] | None = None) -> None:
        self.handle = session
        self.has_lived = False
        self.is_serving = False
        """False between a crash and the restart, and once it stops."""
        self._load = load
        self._is_stopping = False
        self._crash: Exception | None = None

    def build(self) -> Self:
        return self

    def stop(self, crash: Exception | None = None) -> None:
        self.is_serving, self._crash = False, crash
        self._is_stopping |= not crash
        self.handle.changed.notify()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        session, router = self.handle, self.handle.home.responder.router
        self.has_lived = True
        if session.dedicated:
            session.engine = router.add_engine(session.dedicated)
        try:
            yield
        finally:
            if session.dedicated:
                with anyio.CancelScope(shield=True):
                    await router.remove_engine(session.engine)
            if session.actor is self:
                session.free_name()

    async def run(self, incarnation: Incarnation) -> None:
        session = self.handle
        if session.dedicated:
            await session.home.responder.router.open_engine(session.engine)
        if self._load:
            session.transcript, self._load = await self._load(), None
            session.lease = Lease(session.transcript.id, secrets.token_hex(16), session.home.lease_seconds)
        incarnation.started()
        self.is_serving, self._crash = not self._is_stopping, None
        session.serve_first()
        while self.is_serving:
            await session.changed.wait()
        if self._crash:
            raise self._crash

    def describe(self, status: ChildStatus) -> ChildStatus:
        """The supervisor is not told the name, because it would log it."""
        session = self.handle
        return replace(status, name=session.name, mailbox=max(session.line_length - self.is_serving, 0))

    def closed(self, reason: ActorStopped) -> None:
        if self.handle.actor is self:
            self.handle.stopped(reason)
