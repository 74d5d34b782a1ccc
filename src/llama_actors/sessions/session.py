"""What an application holds of a session, and the registry that opens, finds and deletes them by name."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Annotated, Any, Unpack
from weakref import WeakValueDictionary

from msgspec import Meta, structs

from llama_actors.actors.tasks import in_thread
from llama_actors.chat.tools import AnyTool
from llama_actors.engine.protocol import ContextSettings
from llama_actors.errors import ActorStopped, Overloaded
from llama_actors.generation.request import Stream
from llama_actors.images import Images
from llama_actors.llama.weights import pin_files
from llama_actors.messages import Conversation, Message, ToolCall, request_messages
from llama_actors.replies import Reply, Value
from llama_actors.sessions import started
from llama_actors.sessions.actor import Erasure, Home, OpenSession
from llama_actors.sessions.options import SessionSettings, TurnOptions, checked_name, parse_session_options
from llama_actors.sessions.started import Code, Turn
from llama_actors.sessions.store import journals
from llama_actors.sessions.transcript import (
    Change,
    Transcript,
    TurnInfo,
    check_readable,
    checked_turn_id,
    export_json,
    new_turn_id,
)
from llama_actors.sessions.turns import NewTurn, begin_turn, parse_turn
from llama_actors.validation import converted


class Session:
    """A named conversation, from `Model.session`. Whatever is asked of it happens in the order it was asked.

    Each turn and each change works on the latest history in the store. The properties show the session as
    this worker last saw it. Once it is closed or deleted, its turns raise `ActorStopped`.
    """

    __slots__ = ("__weakref__", "_registry", "_session")

    def __init__(self, session: OpenSession, registry: "Sessions") -> None:
        self._session = session
        self._registry = registry

    @property
    def name(self) -> str:
        """The name that it was opened by."""
        return self._session.name

    @property
    def history(self) -> list[Message]:
        """A copy of the system prompt, if there is one, and of every finished turn."""
        return _copies(self._session.transcript.messages())

    @property
    def turns(self) -> list[TurnInfo]:
        """`history` without the system prompt, as turns with their ids and times."""
        turns = self._session.transcript.turns
        return [replace(turn, messages=tuple(_copies(turn.messages))) for turn in turns]

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of what `Model.session` was last given as `metadata`."""
        metadata: dict[str, Any] = json.loads(self._session.transcript.metadata)
        return metadata

    @property
    def pending_calls(self) -> tuple[ToolCall, ...]:
        """The calls that the history ends on, which wait for `resume`."""
        return deepcopy(self._session.transcript.pending_calls)

    async def send(
        self,
        message: Conversation,
        *,
        images: Images | None = None,
        type: type[Value] | None = None,
        **options: Unpack[TurnOptions],
    ) -> Reply[Value]:
        """Take a turn. It is in the store, with its tool rounds, before this returns, or not at all.

        Args:
            message: What the user says, or any messages, such as the results of the last turn's calls.
            images: As for `Model.generate`, and so is `type`. They are stored with the turn.
            **options: Those of `Model.generate`; `context`, which is text for the model to read before the
                message, and is not stored; and `on_cancel="keep"`, to store a cancelled turn as far as read.

        Raises:
            StoreError: The turn was not stored. The reply, as far as it got, is in `error.reply`.
            LlamaError: As for `Model.generate`.

        Example:
            reply = await chat.send("When do you close?", context="The office closes at six.")
        """
        return await self._take(self._new_turn(_some_messages(message, images), {**options, "type": type}))

    def stream(
        self,
        message: Conversation,
        *,
        images: Images | None = None,
        type: Any = None,
        **options: Unpack[TurnOptions],
    ) -> Stream:
        """`send`, as a `Stream` of events. The turn is in the store before `Done` is delivered."""
        turn = self._new_turn(_some_messages(message, images), {**options, "type": type})
        return Stream(partial(begin_turn, self._session, turn), enters_when_accepted=False)

    async def start(
        self,
        message: Conversation,
        *,
        id: str | None = None,
        images: Images | None = None,
        type: type[Value] | None = None,
        **options: Unpack[TurnOptions],
    ) -> Turn[Value]:
        """Begin a turn that outlives its reader and its worker. It is in the store when this returns.

        Args:
            message: As for `send`, and so are `images`, `type` and the options.
            id: Makes the call safe to repeat, on any worker. It then gives the same turn, with the options of
                the first call, and carries it on if its worker has gone.

        Raises:
            ValueError: This id was used for another message, or for a turn that has been erased.
            Overloaded: The queue is at `max_queue`. Nothing was stored.

        Example:
            turn = await chat.start("Refund order 7.", id="request-41", tools=[refund])
            print((await turn.result()).text)
        """
        identifier = new_turn_id() if id is None else checked_turn_id(id)
        return await started.start(
            self._session, identifier, _some_messages(message, images), {**options, "type": type}
        )

    async def turn(
        self, id: str, *, tools: Iterable[AnyTool] | None = None, type: type[Value] | None = None
    ) -> Turn[Value]:
        """Find a turn that any worker started, and carry it on if that worker has gone.

        Args:
            tools: Functions cannot be stored, so a turn that had any is carried on only if they are given.
            type: Likewise. It is also needed for `reply.value`.

        Raises:
            KeyError: The session has no such turn.
        """
        return await started.attach(self._session, checked_turn_id(id), Code.of(tools, type))

    async def unfinished_turns(self) -> list[str]:
        """The ids of started turns that are waiting, running or without a worker, oldest first."""
        self._session.check_usable()
        read = partial(journals.unfinished, session=self._session.transcript.id)
        return await self._session.home.store.database.run(read)

    async def resume(
        self,
        decisions: Mapping[str, bool | str],
        *,
        type: type[Value] | None = None,
        **options: Unpack[TurnOptions],
    ) -> Reply[Value]:
        """Answer `pending_calls`, and let the model go on.

        This is a started turn, so it runs on if the call is cancelled. Repeating it runs no tool again, and
        gives the same reply.

        Args:
            decisions: From each pending call's id to `True` to run it, `False` to decline it, or its result.
            type: As for `send`, and so are the options. `tools` must have the functions that are to run.

        Raises:
            ValueError: The decisions are not for exactly the calls that are pending.

        Example:
            reply = await chat.resume({call.id: True for call in chat.pending_calls}, tools=tools)
        """
        turn: Turn[Value] = await started.resume(self._session, decisions, {**options, "type": type})
        return await turn.result()

    async def regenerate(
        self, *, type: type[Value] | None = None, **options: Unpack[TurnOptions]
    ) -> Reply[Value]:
        """Answer the user's last message again, in place of all that follows it. A failure changes nothing.

        Raises:
            ValueError: The user has said nothing.
        """
        return await self._take(replace(self._new_turn([], {**options, "type": type}), answers_again=True))

    async def edit(
        self,
        message: Conversation,
        *,
        images: Images | None = None,
        type: type[Value] | None = None,
        **options: Unpack[TurnOptions],
    ) -> Reply[Value]:
        """`regenerate`, with this in place of the user's last message and its images."""
        turn = self._new_turn(_some_messages(message, images), {**options, "type": type})
        return await self._take(replace(turn, answers_again=True))

    async def append(self, messages: Conversation) -> None:
        """Add messages to the history as one turn, and generate nothing.

        Raises:
            ValueError: Calls are pending, and this would leave them unanswered for good. Or an image cannot
                be read.
        """
        session, added = self._session, _some_messages(messages)

        async def add() -> None:
            transcript = session.transcript
            roles = [message.role for message in added[: len(transcript.pending_calls)]]
            if set(roles) - {"tool"}:
                raise ValueError("there are pending calls; resume them first, or append their results")
            await check_readable(added)
            turn = TurnInfo(tuple(added))
            await session.revise(Change(transcript.system, len(transcript.turns), [turn], transcript.window))

        await session.in_order(add)

    async def rewind(self, turns: int = 1) -> None:
        """Erase the latest turns, from the store and from the caches.

        Raises:
            ValueError: The session has fewer.
        """
        session, dropped = self._session, converted("turns", turns, Annotated[int, Meta(ge=0)])

        async def drop() -> None:
            if dropped > (count := len(session.transcript.turns)):
                raise ValueError(f"cannot rewind {dropped} turns: session {self.name!r} has {count}")
            await session.revise(Change(session.transcript.system, count - dropped))

        await session.in_order(drop)

    async def fork(self, name: str) -> "Session":
        """Open a new session with this one's history, metadata and options. It reuses any shared cache.

        Raises:
            ValueError: The name is taken.
        """
        session = self._session
        return await session.in_order(
            lambda: self._registry.create(name, session.transcript, session.settings)
        )

    def export(self) -> str:
        """The history as JSON, for `Model.import_session`."""
        return export_json(self.name, self._session.transcript)

    async def close(self) -> None:
        """Stop the actor, after any turns already sent. The transcript stays, to be resumed by name."""
        await self._registry.close(self._session, erase=None)

    async def delete(self, *, keep_cache: bool = False) -> None:
        """Close the session, after any turns already sent, and erase its transcript and cached state.

        Args:
            keep_cache: Leave the cached state to age out, for other requests that begin with this history.

        Raises:
            ActorStopped: It was deleted before, and its name now belongs to another session, which stays.
        """
        erasure: Erasure = "transcript" if converted("keep_cache", keep_cache, bool) else "everything"
        was_deleted = await self._registry.delete(self.name, self._session.transcript.id, erasure)
        if not was_deleted and await self._session.home.store.has(self.name):
            raise ActorStopped(f"this session was deleted, and {self.name!r} is now the name of another")

    def __repr__(self) -> str:
        return f"<Session {self.name!r}>"

    def _new_turn(self, messages: list[Message], given: Mapping[str, Any]) -> NewTurn:
        self._session.home.responder.check_open()
        return parse_turn(self._session, messages, given)

    async def _take(self, turn: NewTurn) -> Reply[Any]:
        reply: Reply[Any] = await begin_turn(self._session, turn).result()
        return reply


def _some_messages(conversation: Conversation, images: Images | None = None) -> list[Message]:
    if not (messages := request_messages(conversation, images)):
        raise ValueError("a turn needs at least one message")
    return messages


def _copies(messages: Iterable[Message]) -> list[Message]:
    return [deepcopy(message) if message.tool_calls else message for message in messages]


_DEFAULTS = SessionSettings()


@dataclass(eq=False)
class Sessions:
    """A model's sessions by name."""

    home: Home
    context: ContextSettings
    max_dedicated: int
    _handles: WeakValueDictionary[OpenSession, Session] = field(default_factory=WeakValueDictionary)
    _settings: dict[str, SessionSettings] = field(default_factory=dict)
    """By session id. They last until it is closed, although all else of a sleeping session may go."""

    async def open(self, name: str, given: Mapping[str, Any]) -> Session:
        """Whatever may refuse comes before whatever changes something."""

        def check_history(transcript: Transcript) -> None:
            held, wanted = (chain(*(turn.messages for turn in each.turns)) for each in (transcript, seed))
            if any(message != next(held, None) for message in wanted):
                raise ValueError(
                    f"session {name!r} exists with another history; leave messages out, or use a new name"
                )

        async def create() -> Transcript | None:
            await check_readable(seed.messages())
            return await store.create(name, seed)

        async def load() -> Transcript:
            # Another process may create the session between the two calls, or delete it.
            while not (transcript := await store.load(name) or await create()):
                pass
            check_history(transcript)
            return transcript

        async def set_system(system: str) -> None:
            await session.revise(Change(system, len(session.transcript.turns)))

        opening, store = parse_session_options(given), self.home.store
        seed, settings = opening.seed, SessionSettings(**opening.changes)
        dedicated = await self._dedicated_context(settings)
        if found := await self._find_latest(name):
            check_history((session := found).transcript)
        else:
            session = await self._start(name, settings, dedicated, load)
            kept = None if dedicated else self._settings.get(session.transcript.id)
            session.settings = kept or settings
        session.settings.updated(name, opening.changes)  # Only to see whether it refuses.
        if opening.system is not None and opening.system != session.transcript.system:
            await session.in_order(partial(set_system, opening.system))
        if opening.metadata and opening.metadata != session.transcript.metadata:
            await store.set_metadata(session.transcript.id, opening.metadata)
            session.transcript.metadata = opening.metadata
        return self._handle(session, session.settings.updated(name, opening.changes))

    async def create(self, name: str, transcript: Transcript, settings: SessionSettings) -> Session:
        async def load() -> Transcript:
            if (created := await self.home.store.create(name, transcript)) is None:
                raise ValueError(taken)
            return created

        taken = f"there is already a session called {name!r}"
        dedicated = await self._dedicated_context(settings)
        if await self._find_latest(name):
            raise ValueError(taken)
        return self._handle(await self._start(name, settings, dedicated, load), settings)

    async def close(self, session: OpenSession, *, erase: Erasure | None) -> bool:
        was_open = session.is_open
        erased = await session.close(erase=erase)
        if was_open:
            self._settings.pop(session.transcript.id, None)
        return erased

    async def delete(self, name: str, identifier: str | None = None, erase: Erasure = "everything") -> bool:
        """With an identifier, a session that has since been made under the same name is left alone."""
        while session := await self._find(name):
            if identifier not in (None, session.transcript.id):
                return False
            if await self.close(session, erase=erase):
                return True
        erased = await self.home.responder.requests.run(
            lambda request: self.home.erase(name, identifier, erase)
        )
        self._settings.pop(erased, None)
        return bool(erased)

    def _handle(self, session: OpenSession, settings: SessionSettings) -> Session:
        session.settings = settings
        if settings == _DEFAULTS or settings.dedicated:
            self._settings.pop(session.transcript.id, None)
        else:
            self._settings[session.transcript.id] = settings
        return self._handles.setdefault(session, Session(session, self))

    async def _find(self, name: str) -> OpenSession | None:
        """Wait until the name is open or free."""
        while (session := self.home.sessions.get(checked_name(name))) and not session.is_open:
            await session.changed.wait()
        self.home.responder.router.check_usable()
        return session

    async def _find_latest(self, name: str) -> OpenSession | None:
        while session := await self._find(name):
            with suppress(ActorStopped):  # It has been deleted, and the name will soon be free.
                await session.refresh()
                if session.is_open:
                    return session
        return None

    async def _start(
        self,
        name: str,
        settings: SessionSettings,
        dedicated: ContextSettings | None,
        load: Callable[[], Awaitable[Transcript]],
    ) -> OpenSession:
        if dedicated and len(self.home.dedicated) >= self.max_dedicated:
            raise Overloaded(
                f"{self.max_dedicated} dedicated sessions are open; close one, "
                "or raise max_dedicated_sessions"
            )
        await (session := OpenSession(name, self.home, settings, dedicated)).start(load)
        return session

    async def _dedicated_context(self, settings: SessionSettings) -> ContextSettings | None:
        if not settings.dedicated:
            return None
        shared = self.context
        context = structs.replace(
            shared,
            slots=1,
            idle_slots=0,
            cache_size=shared.context_size,
            threads=settings.threads or shared.threads,
        )
        if settings.adapters is None:
            return context
        return await in_thread(partial(pin_files, structs.replace(context, adapters=settings.adapters)))
