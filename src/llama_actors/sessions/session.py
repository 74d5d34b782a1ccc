"""A model's sessions: the application's handle, the actor behind it, and the registry of open names."""

import inspect
import os
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Self, Unpack

import anyio
from anyio.lowlevel import checkpoint_if_cancelled
from msgspec import Meta, structs

from llama_actors.actors import Child, ChildStatus, Incarnation, Supervisor
from llama_actors.actors.tasks import Signal, in_thread
from llama_actors.chat.prompts import PLAIN, Prompt, Shaping
from llama_actors.engine.cache.disk import erase_snapshots
from llama_actors.engine.protocol import SHARED, ContextSettings
from llama_actors.errors import (
    ActorCrashed,
    ActorStopped,
    ContextOverflow,
    Overloaded,
    SessionConflict,
    StoreError,
    afresh,
)
from llama_actors.generation.answer import Responder, text_of
from llama_actors.generation.options import Options
from llama_actors.generation.request import Handler, Reader, Request, Result, Stream
from llama_actors.llama.weights import pin_files
from llama_actors.log import Logger
from llama_actors.messages import Conversation, Message, request_messages
from llama_actors.replies import Reasoning, Reply, Text, Value
from llama_actors.sessions.options import (
    OnCancel,
    SessionSettings,
    TurnOptions,
    checked_name,
    parse_session_options,
)
from llama_actors.sessions.store import Store
from llama_actors.sessions.transcript import (
    Transcript,
    Turn,
    Window,
    chosen_window,
    export_json,
    trimmed_window,
)
from llama_actors.validation import checked_text, converted

log = Logger("llama_actors.session")

_enclosing_turns: ContextVar[tuple[Request, ...]] = ContextVar("llama_actors.turns", default=())
"""The turns whose tools or overflow policies the running code is part of."""


@dataclass(frozen=True, slots=True)
class NewTurn:
    messages: list[Message]
    shown: list[Message]
    """The same, as the model sees them during this turn."""
    options: Options
    keeps_cancelled: bool


class Session:
    """A named conversation, from `Model.session`. Whatever is asked of it happens in the order it was asked.

    Once it is closed or deleted, its turns raise `ActorStopped`.
    """

    __slots__ = ("_actor",)

    def __init__(self, actor: "SessionActor") -> None:
        self._actor = actor

    @property
    def name(self) -> str:
        """The name that it was opened by."""
        return self._actor.name

    @property
    def history(self) -> list[Message]:
        """A copy of the system prompt, if there is one, and of every finished turn."""
        messages = self._actor.transcript.messages()
        return [deepcopy(message) if message.tool_calls else message for message in messages]

    async def send(
        self, message: Conversation, *, type: type[Value] | None = None, **options: Unpack[TurnOptions]
    ) -> Reply[Value]:
        """Take a turn. It is in the store, with its tool rounds, before this returns, or not at all.

        Args:
            message: What the user says, or any messages, such as the results of the last turn's calls.
            type: As for `Model.generate`.
            **options: Those of `Model.generate`; `context`, which is text for the model to read before the
                message, and is not stored; and `on_cancel="keep"`, to store a cancelled turn as far as read.

        Raises:
            StoreError: The turn was not stored. The reply is in `error.reply`.
            LlamaError: As for `Model.generate`.

        Example:
            reply = await chat.send("When do you close?", context="The office closes at six.")
        """
        turn = self._new_turn(message, {**options, "type": type})
        reply: Reply[Value] = await self._actor.start_turn(turn).result()
        return reply

    def stream(self, message: Conversation, *, type: Any = None, **options: Unpack[TurnOptions]) -> Stream:
        """`send`, as a `Stream` of events. The turn is in the store before `Done` is delivered."""
        turn = self._new_turn(message, {**options, "type": type})
        return Stream(partial(self._actor.start_turn, turn), enters_when_accepted=False)

    async def rewind(self, turns: int = 1) -> None:
        """Erase the latest turns, from the store and from the caches.

        Raises:
            ValueError: The session has fewer.
        """
        converted("turns", turns, Annotated[int, Meta(ge=0)])
        await self._actor.in_order(partial(self._actor.revise, drop=turns))

    async def fork(self, name: str) -> "Session":
        """Open a new session with this one's history and options. Unless dedicated, it reuses its cache.

        Raises:
            ValueError: The name is taken.
        """
        actor = self._actor
        return await actor.in_order(lambda: actor.registry.create(name, actor.transcript, actor.settings))

    def export(self) -> str:
        """The history as JSON, for `Model.import_session`."""
        return export_json(self.name, self._actor.transcript)

    async def close(self) -> None:
        """Stop the actor, after any turns already sent. The transcript stays, to be resumed by name."""
        await self._actor.close(erase=False)

    async def delete(self) -> None:
        """Close the session, after any turns already sent, and erase its transcript and cached state.

        Raises:
            ActorStopped: It was deleted before, and its name now belongs to another session, which stays.
        """
        registry, identifier = self._actor.registry, self._actor.transcript.id
        if not await registry.delete(self.name, identifier) and await registry.store.has(self.name):
            raise ActorStopped(f"this session was deleted, and {self.name!r} is now the name of another")

    def __repr__(self) -> str:
        return f"<Session {self.name!r}>"

    def _new_turn(self, message: Conversation, given: Mapping[str, Any]) -> NewTurn:
        if not (messages := request_messages(message)):
            raise ValueError("a turn needs at least one message")
        settings, options = self._actor.settings, dict(given)
        on_cancel = converted("on_cancel", options.pop("on_cancel", None) or settings.on_cancel, OnCancel)
        if options.get("continue_final_message"):
            raise ValueError("a turn cannot continue a message; use model.generate([*chat.history], ...)")
        shown = _with_context(messages, options.pop("context", None))
        if options.get("cache_scope") is None:
            options["cache_scope"] = settings.cache_scope
        return NewTurn(messages, shown, self._actor.registry.responder.parse(options), on_cancel == "keep")


class SessionActor(Child[Session]):
    """Owns a transcript, and any dedicated engine. Requests stand in line, and only the first may use them.

    A failure while the transcript is being changed is this actor's crash, and it restarts from the store.
    """

    budget = (5, 60.0)
    transcript: Transcript

    def __init__(
        self,
        name: str,
        registry: "Sessions",
        settings: SessionSettings,
        dedicated: ContextSettings | None,
        first_load: Callable[[], Awaitable[Transcript]],
    ) -> None:
        self.name = name
        self.handle = Session(self)
        self.registry = registry
        self.settings = settings
        self.has_lived = self.is_gone = False
        self.is_open = False
        """Whether its name leads to it. While it is neither open nor gone, whoever wants the name waits."""
        self.changed = Signal()
        self._dedicated = dedicated
        self._load = first_load
        self._engine = SHARED
        self._line = OrderedDict[Request, None]()
        self._tool_streams: set[Request] = set()
        """Those in the line that cannot finish unless their reader goes on reading."""
        self._shaping = PLAIN
        """The last turn's, which shows how the history was last written as a prompt."""
        self._is_serving = False
        """False between a crash and the restart, and once it closes."""
        self._crash: Exception | None = None
        self._stopped: ActorStopped | None = None

    # A turn.

    def start_turn(self, turn: NewTurn, reader: Reader | None = None) -> Request:
        request = self._join_line(partial(self._take_turn, turn), reader)
        if reader:
            reader.stops_at_cancel = turn.keeps_cancelled
            if (toolbox := turn.options.shaping.toolbox) and toolbox.runs:
                reader.task = anyio.get_current_task().coro
                self._tool_streams.add(request)
        return request

    async def _take_turn(self, turn: NewTurn, request: Request) -> Reply:
        """Wait for the transcript, answer, and commit the whole turn or none of it."""
        responder = self.registry.responder
        window: Window

        async def make_prompt(added: list[Message], shaping: Shaping) -> Prompt:
            nonlocal window
            window = await self._window(request, turn, turn.shown + added, shaping)
            return window.prompt

        with request.cancellable():
            await self._wait_until_first(request)
            self._shaping = turn.options.shaping
            await responder.answer(request, turn.options, make_prompt, self._engine, self.transcript.id)
        if request.cancelled and not turn.keeps_cancelled:
            return request.reply()
        reply = _as_far_as_read(request) if request.cancelled else request.reply()
        if not reply.messages:
            return reply

        reply = replace(reply, trimmed_messages=window.trimmed_messages)
        if window.first_turn > self.transcript.window[0]:
            log.info("history trimmed", session=self.transcript.id, trimmed_messages=window.trimmed_messages)
        try:
            messages = (*turn.messages, *deepcopy(reply.messages))
            await self.revise(add=[messages], window=(window.first_turn, responder.prompts.context_size))
        except StoreError as error:
            error.reply = reply
            raise
        return reply

    async def _window(self, request: Request, turn: NewTurn, new: list[Message], shaping: Shaping) -> Window:
        """Choose how much of the history goes into a round's prompt."""

        async def consult(messages: list[Message], error: ContextOverflow) -> Conversation:
            if not callable(policy):
                raise error
            with request.out_of_queue():
                chosen = policy(messages, error)
                return await chosen if inspect.isawaitable(chosen) else chosen

        prompts, policy = self.registry.responder.prompts, self.settings.on_overflow
        render, size = partial(prompts.chat, shaping=shaping), prompts.context_size
        if policy == "trim":
            return await trimmed_window(render, self.transcript, new, size, turn.options.max_tokens)
        return await chosen_window(render, self.transcript.messages() + new, size, consult)

    # Changing the transcript. Only the first in line may.

    async def revise(
        self,
        *,
        system: str | None = None,
        drop: int = 0,
        add: Sequence[Turn] = (),
        window: tuple[int, int] = (0, 0),
    ) -> None:
        transcript, (first_turn, _) = self.transcript, self.transcript.window
        if drop > (count := len(transcript.turns)):
            raise ValueError(f"cannot rewind {drop} turns: session {self.name!r} has {count}")
        erases = drop > 0 or system is not None
        system = transcript.system if system is None else system
        try:
            await self.registry.store.revise(
                transcript, system=system, keep=count - drop, add=add, window=window
            )
        except SessionConflict:
            self.transcript = await self._load()
            await self._forget_erased(transcript.id, first_turn)  # The other writer may have erased some.
            raise
        except StoreError:
            raise
        except Exception as error:
            self._crash, self._is_serving = error, False
            self.changed.notify()
            raise ActorCrashed(f"session {self.name!r} crashed: {error!r}") from error
        if erases:
            await self._forget_erased(transcript.id, first_turn)

    async def _forget_erased(self, identifier: str, first_turn: int) -> None:
        """The caches may keep only what the next prompt would begin with, whatever the user says."""
        keep = []
        if identifier == self.transcript.id:
            with suppress(ValueError, ContextOverflow):
                messages = [*self.transcript.messages(first_turn), Message("user")]
                keep = (await self.registry.responder.prompts.chat(messages, self._shaping)).tokens
        await self.registry.forget(identifier, keep, self._engine)

    async def close(self, *, erase: bool) -> bool:
        """Return whether anything was erased, once the name is free."""

        async def stop() -> bool:
            self.is_open = False
            try:
                erased = erase and await self.registry.erase(self.name, self.transcript.id, self._engine)
                self._is_serving = False
            except Exception:
                self.is_open = True
                raise
            finally:
                self.changed.notify()
            return erased

        erased = False
        with suppress(ActorStopped):  # It was closed already.
            erased = await self.in_order(stop)
        while not (self.is_open or self.is_gone):
            await self.changed.wait()
        return erased

    # The line.

    async def in_order(self, work: Callable[[], Awaitable[Result]]) -> Result:
        """Do something other than a turn. A cancel withdraws it, but only until it has begun."""

        async def wait_and_work(request: Request) -> Result | None:
            with request.cancellable():
                await self._wait_until_first(request)
            return None if request.cancelled else await work()

        await checkpoint_if_cancelled()
        result: Result = await self._join_line(wait_and_work).result()
        return result

    def _join_line(self, handler: Handler[Any], reader: Reader | None = None) -> Request:
        """The place is taken here, in the caller's task, because new tasks may start in any order."""
        self.registry.responder.router.check_usable()
        if self._stopped:
            raise afresh(self._stopped)
        # Opening a second stream waits for nothing, so the first one's reader is free to do that.
        readers = (
            stream.reader.task for stream in self._tool_streams if stream.reader and not stream.cancelled
        )
        is_reader = not reader and self._tool_streams and anyio.get_current_task().coro in readers
        if is_reader or any(turn in self._line for turn in _enclosing_turns.get()):
            raise RuntimeError(
                f"session {self.name!r} was used from inside its own turn, which would wait for ever"
            )
        request = Request(self.registry.responder.requests, partial(self._hold_place, handler), reader)
        self._line[request] = None
        return request

    async def _hold_place(self, handler: Handler[Result], request: Request) -> Result:
        _enclosing_turns.set((*_enclosing_turns.get(), request))
        try:
            return await handler(request)
        finally:
            del self._line[request]
            self._tool_streams.discard(request)
            self._wake_first()

    async def _wait_until_first(self, request: Request) -> None:
        while not (self._is_serving and next(iter(self._line)) is request):
            await request.changed.wait()

    def _wake_first(self) -> None:
        if self._line:
            next(iter(self._line)).changed.notify()

    # What its supervisor calls.

    def build(self) -> Self:
        return self

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self.has_lived, router = True, self.registry.responder.router
        if self._dedicated:
            self._engine = router.add_engine(self._dedicated)
        try:
            yield
        finally:
            if self._dedicated:
                with anyio.CancelScope(shield=True):
                    await router.remove_engine(self._engine)
            self.registry.remove(self)

    async def run(self, incarnation: Incarnation) -> None:
        if self._dedicated:
            await self.registry.responder.router.open_engine(self._engine)
        self.transcript = await self._load()
        self._load = lambda: self.registry.load_or_create(self.name, Transcript(self.transcript.system))
        incarnation.started()
        self._is_serving, self._crash = True, None
        self._wake_first()
        while self._is_serving:
            await self.changed.wait()
        if self._crash:
            raise self._crash

    def describe(self, status: ChildStatus) -> ChildStatus:
        """The supervisor is not told the name, because it would log it."""
        return replace(status, name=self.name, mailbox=max(len(self._line) - self._is_serving, 0))

    def closed(self, reason: ActorStopped) -> None:
        self.is_open, self._stopped = False, reason
        for request in self._line:
            request.interrupt(reason)


def _with_context(messages: list[Message], context: object) -> list[Message]:
    if context is None or not checked_text("context", context):
        return messages
    *earlier, question = messages
    if question.role != "user":
        raise ValueError(f"context goes before a user's message, and this turn's last is {question.role!r}")
    return [*earlier, replace(question, content=f"{context}\n\n{question.content}")]


def _as_far_as_read(request: Request) -> Reply:
    """A cancelled turn's reply. A call with no result is left out, since a history must not end on one."""
    read = reader.events[: reader.position] if (reader := request.reader) else []
    answered = [reply for reply in request.rounds if reply.messages[-1].role == "tool"]
    text, reasoning = text_of(Text, read), text_of(Reasoning, read)
    last = Message(
        "assistant",
        text[sum(len(reply.text) for reply in answered) :],
        reasoning=reasoning[sum(len(reply.reasoning) for reply in answered) :],
    )
    messages = [message for reply in answered for message in reply.messages]
    return replace(
        request.reply(),
        text=text,
        reasoning=reasoning,
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
        messages=(*messages, *([last] if last.content or last.reasoning else [])),
    )


@dataclass(eq=False)
class Sessions:
    """One actor for each open name, under a supervisor that outlives the engines."""

    responder: Responder
    store: Store
    supervisor: Supervisor
    context: ContextSettings
    cache_dir: bytes | None
    max_dedicated: int
    _dedicated: int = 0
    _actors: dict[str, SessionActor] = field(default_factory=dict)

    async def open(self, name: str, given: Mapping[str, Any]) -> Session:
        """Whatever may refuse comes before whatever changes something."""

        def check_history(transcript: Transcript) -> None:
            held = chain.from_iterable(transcript.turns)
            if any(message != next(held, None) for message in chain.from_iterable(seed.turns)):
                raise ValueError(
                    f"session {name!r} exists with another history; leave messages out, or use a new name"
                )

        async def load() -> Transcript:
            check_history(transcript := await self.load_or_create(name, seed))
            return transcript

        seed, system, changes = parse_session_options(given)
        settings = SessionSettings(**changes)
        dedicated = await self._dedicated_context(settings)
        actor = await self._find(name) or await self._start(name, settings, dedicated, load)
        check_history(actor.transcript)
        actor.settings.updated(name, changes)  # Only to see whether it refuses.
        if system not in (None, actor.transcript.system):
            await actor.in_order(partial(actor.revise, system=system))
        actor.settings = actor.settings.updated(name, changes)
        return actor.handle

    async def create(self, name: str, transcript: Transcript, settings: SessionSettings) -> Session:
        async def load() -> Transcript:
            if (created := await self.store.create(name, transcript)) is None:
                raise ValueError(taken)
            return created

        taken = f"there is already a session called {name!r}"
        dedicated = await self._dedicated_context(settings)
        if await self._find(name):
            raise ValueError(taken)
        return (await self._start(name, settings, dedicated, load)).handle

    async def delete(self, name: str, identifier: str | None = None) -> bool:
        """With an identifier, a session that has since been made under the same name is left alone."""
        while actor := await self._find(name):
            if identifier not in (None, actor.transcript.id):
                return False
            if await actor.close(erase=True):
                return True
        return await self.responder.requests.run(lambda request: self.erase(name, identifier, SHARED))

    async def load_or_create(self, name: str, seed: Transcript) -> Transcript:
        # Another process may create the session between the two calls, or delete it.
        while not (transcript := await self.store.load(name) or await self.store.create(name, seed)):
            pass
        return transcript

    async def erase(self, name: str, identifier: str | None, engine: int) -> bool:
        erased = await self.store.delete(name, identifier)
        if identifier := erased or identifier:  # Another process may have deleted it, and left our caches.
            await self.forget(identifier, [], engine)
        return erased is not None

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

    def remove(self, actor: SessionActor) -> None:
        if self._actors.get(actor.name) is actor:
            del self._actors[actor.name]
            self._dedicated -= actor.settings.dedicated
        actor.is_gone = True
        actor.changed.notify()

    async def _find(self, name: str) -> SessionActor | None:
        """Wait until the name is open or free."""
        while (actor := self._actors.get(checked_name(name))) and not actor.is_open:
            await actor.changed.wait()
        self.responder.router.check_usable()
        return actor

    async def _start(
        self,
        name: str,
        settings: SessionSettings,
        dedicated: ContextSettings | None,
        load: Callable[[], Awaitable[Transcript]],
    ) -> SessionActor:
        if dedicated and self._dedicated >= self.max_dedicated:
            raise Overloaded(
                f"{self.max_dedicated} dedicated sessions are open; close one, "
                "or raise max_dedicated_sessions"
            )
        actor = self._actors[name] = SessionActor(name, self, settings, dedicated, load)
        self._dedicated += settings.dedicated
        try:
            await self.supervisor.start(actor, restart="transient", name="session")
        except BaseException:
            if not actor.has_lived:
                self.remove(actor)
            raise
        actor.is_open = True
        actor.changed.notify()
        return actor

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
