"""The session actor. It owns one transcript, and does one errand at a time."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

import anyio

from llama_actors.actors import Child, ChildStatus, Incarnation, Mailbox
from llama_actors.engine.protocol import SHARED, ContextSettings
from llama_actors.errors import ActorCrashed, ActorStopped, SessionConflict, StoreError, afresh, caused_by
from llama_actors.generation.call import Call
from llama_actors.generation.service import Service
from llama_actors.replies import Reply
from llama_actors.sessions.errands import Edit, TurnErrand
from llama_actors.sessions.store import Store
from llama_actors.sessions.transcript import Transcript, Turn
from llama_actors.sessions.turn import take_turn

_MAILBOX_SIZE = 1024


class SessionActor(Child[Any]):
    budget = (5, 60.0)
    transcript: Transcript

    def __init__(
        self,
        name: str,
        seed: Transcript,
        options: dict[str, Any],
        dedicated: ContextSettings | None,
        service: Service,
        store: Store,
        on_gone: Callable[["SessionActor"], None],
    ) -> None:
        self.name = name
        self.options = options
        self.service = service
        self.engine = SHARED
        self.has_lived = self.closing = False
        self._dedicated = dedicated
        self._seed = seed
        self._store = store
        self._on_gone = on_gone
        self._mailbox = Mailbox[TurnErrand | Edit](_MAILBOX_SIZE)
        self._turns: set[Call] = set()  # The one under way, and those that will need their reader.
        self._stopped: ActorStopped | None = None

    def build(self) -> "SessionActor":
        return self

    async def post(self, errand: TurnErrand | Edit) -> None:
        self.service.check_usable()
        # Opening a second stream waits for nothing, so its reader is free to do that.
        opens_stream = isinstance(errand, TurnErrand) and errand.call.unread is not None
        if any(call.waits_for_this_task(to_read=not opens_stream) for call in self._turns):
            raise RuntimeError(
                f"session {self.name!r} was used from inside its own turn, which would wait for ever"
            )
        await self._mailbox.put(errand)
        if isinstance(errand, TurnErrand) and errand.call.reader is not None:
            self._turns.add(errand.call)

    async def post_turn(self, errand: TurnErrand) -> None:
        def withdraw() -> None:
            self._mailbox.discard(errand)
            self._turns.discard(errand.call)
            errand.call.end(Reply(finish_reason="cancelled"))

        await self.post(errand)
        errand.call.on_cancel = withdraw
        if errand.call.cancelled:
            withdraw()

    async def edit(self, edit: Edit) -> None:
        await self.post(edit)
        try:
            await edit.wait()
        finally:
            self._mailbox.discard(edit)

    async def revise(
        self,
        *,
        system: str | None = None,
        drop: int = 0,
        add: Sequence[Turn] = (),
        window: tuple[int, int] = (0, 0),
    ) -> None:
        transcript = self.transcript
        system = transcript.system if system is None else system
        with anyio.CancelScope(shield=True):
            try:
                await self._store.revise(
                    transcript, system=system, keep=len(transcript.turns) - drop, add=add, window=window
                )
            except SessionConflict:
                await self._load(Transcript(transcript.system))
                raise

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self.has_lived = True
        if self._dedicated:
            self.engine = self.service.engines.add(self._dedicated)
        try:
            yield
        finally:
            if self.engine != SHARED:
                with anyio.CancelScope(shield=True):
                    await self.service.engines.remove(self.engine)
            self._on_gone(self)

    async def run(self, incarnation: Incarnation) -> None:
        if self.engine != SHARED:
            await self.service.engines.wait_until_open(self.engine)
        await self._load(self._seed)
        self._seed = Transcript(self.transcript.system)
        incarnation.started()
        with suppress(ActorStopped):  # The mailbox closes just before the supervisor cancels this task.
            while await self._do(await self._mailbox.get()):
                pass

    def describe(self, status: ChildStatus) -> ChildStatus:
        """The supervisor is not told the name, because it would log it."""
        return replace(status, name=self.name, mailbox=len(self._mailbox))

    def closed(self, reason: ActorStopped) -> None:
        self.closing, self._stopped = True, reason
        for errand in self._mailbox.close(reason):
            errand.fail(afresh(reason))

    async def _load(self, seed: Transcript) -> None:
        # Another process may create the session between the two calls, or delete it.
        while not (
            transcript := await self._store.load(self.name) or await self._store.create(self.name, seed)
        ):
            pass
        self.transcript = transcript

    async def _do(self, errand: TurnErrand | Edit) -> bool:
        """Return whether to go on."""
        try:
            if isinstance(errand, TurnErrand):
                self._turns.add(errand.call)
                errand.call.end(await take_turn(self, errand))
                self._turns.discard(errand.call)
                return True
            try:
                await errand.work() if errand.work else None
            except (ValueError, StoreError) as error:
                errand.fail(error)
            self.closing = self.closing or errand.work is None
            errand.finish()
            return errand.work is not None
        except BaseException as error:
            crashed = caused_by(error, ActorCrashed(f"session {self.name!r} crashed: {error!r}"))
            errand.fail(afresh(self._stopped) if self._stopped else crashed)
            raise
