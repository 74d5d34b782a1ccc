"""A session: the application's handle, and the actor that lends its transcript to one turn at a time."""

import inspect
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Protocol, Self, Unpack

import anyio
from anyio.lowlevel import checkpoint_if_cancelled
from msgspec import Meta

from llama_actors.actors import Child, ChildStatus, Incarnation
from llama_actors.actors.tasks import Signal
from llama_actors.chat.prompts import PLAIN, Prompt, Shaping
from llama_actors.engine.protocol import SHARED, ContextSettings
from llama_actors.errors import (
    ActorCrashed,
    ActorStopped,
    ContextOverflow,
    SessionConflict,
    StoreError,
    afresh,
)
from llama_actors.generation.answer import Responder, text_of
from llama_actors.generation.options import Options
from llama_actors.generation.request import Reader, Request, Result, Stream, Work
from llama_actors.log import Logger
from llama_actors.messages import Conversation, Message, request_messages
from llama_actors.replies import Reasoning, Reply, Text, Value
from llama_actors.sessions.options import OnCancel, OverflowPolicy, SessionSettings, TurnOptions
from llama_actors.sessions.store import Store
from llama_actors.sessions.transcript import Transcript, Turn, export_json
from llama_actors.sessions.window import Window, chosen_window, trimmed_window
from llama_actors.validation import checked_text, converted

log = Logger("llama_actors.session")

_enclosing_turns: ContextVar[tuple[Request, ...]] = ContextVar("llama_actors.turns", default=())
"""The turns whose tools or overflow policies the running code is part of."""


class Registry(Protocol):
    """What a session needs of the model's sessions as a whole."""

    responder: Responder
    store: Store

    async def create(self, name: str, transcript: Transcript, settings: SessionSettings) -> "Session": ...

    async def delete(self, name: str, identifier: str | None = None) -> bool: ...

    async def forget(self, identifier: str, keep: list[int], engine: int) -> None: ...

    def remove(self, actor: "SessionActor") -> None: ...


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
        registry = self._actor.registry
        if not await registry.delete(self.name, self._actor.transcript.id) and await registry.store.has(
            self.name
        ):
            raise ActorStopped(f"this session was deleted, and {self.name!r} is now the name of another")

    def __repr__(self) -> str:
        return f"<Session {self.name!r}>"

    def _new_turn(self, message: Conversation, given: Mapping[str, Any]) -> NewTurn:
        if not (messages := request_messages(message)):
            raise ValueError("a turn needs at least one message")
        settings, options = self._actor.settings, dict(given)
        on_cancel = converted("on_cancel", options.pop("on_cancel", None) or settings.on_cancel, OnCancel)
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
        registry: Registry,
        settings: SessionSettings,
        dedicated: ContextSettings | None,
        first_load: Callable[[], Awaitable[Transcript]],
    ) -> None:
        self.name = name
        self.handle = Session(self)
        self.registry = registry
        self.settings = settings
        self.is_open = self.has_lived = self.is_gone = False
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
        responder, windows = self.registry.responder, list[Window]()

        async def make_prompt(added: list[Message], shaping: Shaping) -> Prompt:
            windows[:] = [await self._window(request, turn, added, shaping)]
            return windows[0].prompt

        with self._place_in_line(request):
            with request.cancellable():
                await self._wait_until_first(request)
                self._shaping = turn.options.shaping
                await responder.answer(
                    request, turn.options, make_prompt, engine=self._engine, session=self.transcript.id
                )
            reply = request.reply()
            if request.cancelled and not (
                turn.keeps_cancelled and (reply := _as_far_as_read(request)).messages
            ):
                return reply

            [window] = windows
            reply = replace(reply, trimmed_messages=window.trimmed_messages)
            if window.first_turn > self.transcript.window[0]:
                log.info(
                    "history trimmed", session=self.transcript.id, trimmed_messages=window.trimmed_messages
                )
            try:
                await self.revise(
                    add=[(*turn.messages, *deepcopy(reply.messages))],
                    window=(window.first_turn, responder.prompts.context_size),
                )
            except StoreError as error:
                error.reply = reply
                raise
            return reply

    async def _window(
        self, request: Request, turn: NewTurn, added: list[Message], shaping: Shaping
    ) -> Window:
        """Choose how much of the history goes into a round's prompt."""

        async def consult(
            policy: OverflowPolicy, messages: list[Message], error: ContextOverflow
        ) -> Conversation:
            with request.out_of_queue():
                chosen = policy(messages, error)
                return await chosen if inspect.isawaitable(chosen) else chosen

        prompts, new = self.registry.responder.prompts, turn.shown + added
        render, size = partial(prompts.chat, shaping=shaping), prompts.context_size
        match self.settings.on_overflow:
            case "trim":
                return await trimmed_window(render, self.transcript, new, size, turn.options.max_tokens)
            case "raise":
                return Window(await render(self.transcript.messages() + new))
            case policy:
                return await chosen_window(
                    render, self.transcript.messages() + new, size, partial(consult, policy)
                )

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
        """The caches may keep only what a prompt of the remaining history would begin with."""
        keep = []
        if identifier == self.transcript.id:
            with suppress(ValueError, ContextOverflow):  # A template may refuse half a chat.
                messages = self.transcript.messages(first_turn)
                keep = (await self.registry.responder.prompts.chat(messages, self._shaping)).tokens
        await self.registry.forget(identifier, keep, self._engine)

    async def close(self, *, erase: bool) -> bool:
        """Return whether anything was erased, once the name is free."""

        erased = False

        async def stop() -> None:
            nonlocal erased
            if erase:
                erased = await self.registry.store.delete(self.name, self.transcript.id) is not None
                await self.registry.forget(self.transcript.id, [], self._engine)
            self.is_open = self._is_serving = False
            self.changed.notify()

        with suppress(ActorStopped):  # It was closed already.
            await self.in_order(stop)
        while not (self.is_open or self.is_gone):
            await self.changed.wait()
        return erased

    # The line.

    async def in_order(self, work: Callable[[], Awaitable[Result]]) -> Result:
        """Do something other than a turn. A cancel withdraws it, but only until it has begun."""

        async def wait_and_work(request: Request) -> Result | None:
            with self._place_in_line(request):
                with request.cancellable():
                    await self._wait_until_first(request)
                return None if request.cancelled else await work()

        await checkpoint_if_cancelled()
        result: Result = await self._join_line(wait_and_work).result()
        return result

    def _join_line(self, work: Work[Any], reader: Reader | None = None) -> Request:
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
        request = Request(self.registry.responder.requests, work, reader)
        self._line[request] = None
        return request

    @contextmanager
    def _place_in_line(self, request: Request) -> Iterator[None]:
        _enclosing_turns.set((*_enclosing_turns.get(), request))
        try:
            yield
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
        self._load = lambda: load_or_create(
            self.registry.store, self.name, Transcript(self.transcript.system)
        )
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


async def load_or_create(store: Store, name: str, seed: Transcript) -> Transcript:
    # Another process may create the session between the two calls, or delete it.
    while not (transcript := await store.load(name) or await store.create(name, seed)):
        pass
    return transcript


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
