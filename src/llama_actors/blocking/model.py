"""A model, its sessions and its streams.

Messages are read on the caller's thread, since a database cursor may be what yields them. So are the
files of their images.
"""

import inspect
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, Self, Unpack

import anyio

import llama_actors
from llama_actors.blocking.feeds import Relay
from llama_actors.blocking.loop import Lifetime, awaiting, calling
from llama_actors.chat.tools import AnyTool
from llama_actors.errors import ContextOverflow
from llama_actors.feeds import OnError, check_many
from llama_actors.generation.options import RequestOptions
from llama_actors.images import Images
from llama_actors.messages import Conversation, Message, ToolCall, as_messages, request_messages
from llama_actors.model.map import PROMPTS_AHEAD_PER_SLOT, MapResult
from llama_actors.model.model import ModelInfo
from llama_actors.model.options import ModelOptions
from llama_actors.replies import Event, Reply, Value
from llama_actors.sessions.options import OverflowPolicy, SessionOptions, TurnOptions
from llama_actors.sessions.transcript import TurnInfo
from llama_actors.validation import StrPath


class Stream:
    """Gives events and then `Done`, or raises. Leaving its `with` block cancels it.

    One thread reads it, and any may cancel it. Ctrl-C during a read cancels it too.
    """

    def __init__(self, stream: llama_actors.Stream, model: Lifetime[Any]) -> None:
        self._stream = stream
        self._model = model
        self._read: Future[Event | None] | None = None

    def cancel(self) -> None:
        """See `llama_actors.Stream.cancel`."""
        self._model._loop.soon(self._stream.cancel)

    def accepted(self) -> None:
        """See `llama_actors.Stream.accepted`."""
        self._model._loop.wait(self._stream.accepted)

    def __enter__(self) -> Self:
        self._model._loop.wait(self._stream.__aenter__)
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        # An interrupted read is kept for the next try, since it may already hold an event.
        stream = self._stream
        read = self._read = self._read or self._model._loop.submit(lambda: anext(stream, None))
        try:
            read.exception()
        except BaseException:
            self.cancel()
            raise
        self._read = None
        if (event := read.result()) is None:
            raise StopIteration
        return event


class MapStream(Generic[Value]):
    """Gives a `MapResult` for each prompt, in order. Leaving its `with` block cancels the rest."""

    def __init__(self, results: Generator[MapResult[Value], None, None]) -> None:
        self._results = results

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._results.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> MapResult[Value]:
        return next(self._results)


class Turn(Generic[Value]):
    """`llama_actors.Turn`, blocking. Ctrl-C ends a wait, and not the turn."""

    def __init__(self, turn: llama_actors.Turn[Value], model: Lifetime[Any]) -> None:
        self._handle = turn
        self._model = model
        self._loop = model._loop

    @property
    def id(self) -> str:
        return self._handle.id

    def events(self, after: int = 0) -> Iterator[Event]:
        """See `llama_actors.Turn.events`."""
        events = self._handle.events(after)
        return iter(lambda: self._loop.wait(lambda: anext(events, None)), None)

    def result(self) -> Reply[Value]:
        """See `llama_actors.Turn.result`."""
        return self._loop.wait(self._handle.result)

    cancel = awaiting(llama_actors.Turn.cancel)

    def __repr__(self) -> str:
        return f"<blocking Turn {self.id!r}>"


class Session:
    """`llama_actors.Session`, blocking. Turns from several threads are taken one at a time."""

    def __init__(self, session: llama_actors.Session, model: Lifetime[Any]) -> None:
        self._handle = session
        self._model = model
        self._loop = model._loop

    @property
    def name(self) -> str:
        return self._handle.name

    @property
    def history(self) -> list[Message]:
        """A copy of the system prompt, if there is one, and of every finished turn."""
        return self._loop.call(lambda: self._handle.history)

    @property
    def turns(self) -> list[TurnInfo]:
        """See `llama_actors.Session.turns`."""
        return self._loop.call(lambda: self._handle.turns)

    @property
    def metadata(self) -> dict[str, Any]:
        """See `llama_actors.Session.metadata`."""
        return self._handle.metadata

    @property
    def pending_calls(self) -> tuple[ToolCall, ...]:
        """See `llama_actors.Session.pending_calls`."""
        return self._loop.call(lambda: self._handle.pending_calls)

    def send(
        self,
        message: Conversation,
        *,
        images: Images | None = None,
        type: type[Value] | None = None,
        **options: Unpack[TurnOptions],
    ) -> Reply[Value]:
        """See `llama_actors.Session.send`."""
        return self._loop.wait(
            partial(self._handle.send, request_messages(message, images), type=type, **options)
        )

    def stream(
        self,
        message: Conversation,
        *,
        images: Images | None = None,
        type: Any = None,
        **options: Unpack[TurnOptions],
    ) -> Stream:
        """See `llama_actors.Session.stream`."""
        stream = self._loop.call(self._handle.stream, request_messages(message, images), type=type, **options)
        return Stream(stream, self._model)

    def start(
        self,
        message: Conversation,
        *,
        id: str | None = None,
        images: Images | None = None,
        type: type[Value] | None = None,
        **options: Unpack[TurnOptions],
    ) -> Turn[Value]:
        """See `llama_actors.Session.start`."""
        start = partial(self._handle.start, request_messages(message, images), id=id, type=type, **options)
        return Turn(self._loop.wait(start), self._model)

    def turn(
        self, id: str, *, tools: Iterable[AnyTool] | None = None, type: type[Value] | None = None
    ) -> Turn[Value]:
        """See `llama_actors.Session.turn`."""
        return Turn(self._loop.wait(partial(self._handle.turn, id, tools=tools, type=type)), self._model)

    unfinished_turns = awaiting(llama_actors.Session.unfinished_turns)
    resume = awaiting(llama_actors.Session.resume)
    regenerate = awaiting(llama_actors.Session.regenerate)

    def edit(
        self,
        message: Conversation,
        *,
        images: Images | None = None,
        type: type[Value] | None = None,
        **options: Unpack[TurnOptions],
    ) -> Reply[Value]:
        """See `llama_actors.Session.edit`."""
        return self._loop.wait(
            partial(self._handle.edit, request_messages(message, images), type=type, **options)
        )

    def append(self, messages: Conversation) -> None:
        """See `llama_actors.Session.append`."""
        self._loop.wait(self._handle.append, request_messages(messages))

    rewind = awaiting(llama_actors.Session.rewind)

    def fork(self, name: str) -> "Session":
        """See `llama_actors.Session.fork`."""
        return Session(self._loop.wait(self._handle.fork, name), self._model)

    export = calling(llama_actors.Session.export)
    close = awaiting(llama_actors.Session.close)
    delete = awaiting(llama_actors.Session.delete)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Session) and other._handle is self._handle

    def __hash__(self) -> int:
        return hash(self._handle)

    def __repr__(self) -> str:
        return f"<blocking Session {self.name!r}>"


def _read_here(prompt: Conversation) -> Conversation:
    """A bad prompt is passed on as it is, for the map to refuse in its turn."""
    given = list(prompt) if isinstance(prompt, Iterator) else prompt
    try:
        return request_messages(given)
    except (TypeError, ValueError):
        return given


def _off_the_loop(given: SessionOptions) -> SessionOptions:
    """Keep the caller's own code from running on the loop, where it could not use the model."""
    options = given.copy()
    if (messages := options.get("messages")) is not None:
        options["messages"] = as_messages(messages)
    if callable(policy := options.get("on_overflow")):
        options["on_overflow"] = partial(_in_thread, policy)
    return options


async def _in_thread(policy: OverflowPolicy, messages: list[Message], error: ContextOverflow) -> Conversation:
    chosen = await anyio.to_thread.run_sync(policy, messages, error, abandon_on_cancel=True)
    return await chosen if inspect.isawaitable(chosen) else chosen


class Model(Lifetime[llama_actors.Model]):
    """`llama_actors.Model`, blocking. Any number of threads may use it, and their requests batch."""

    @property
    def info(self) -> ModelInfo:
        return self._handle.info

    def generate(
        self,
        prompt: Conversation,
        *,
        images: Images | None = None,
        type: type[Value] | None = None,
        **options: Unpack[RequestOptions],
    ) -> Reply[Value]:
        """See `llama_actors.Model.generate`."""
        return self._loop.wait(
            partial(self._handle.generate, request_messages(prompt, images), type=type, **options)
        )

    def stream(
        self,
        prompt: Conversation,
        *,
        images: Images | None = None,
        type: Any = None,
        **options: Unpack[RequestOptions],
    ) -> Stream:
        """See `llama_actors.Model.stream`."""
        stream = self._loop.call(self._handle.stream, request_messages(prompt, images), type=type, **options)
        return Stream(stream, self)

    def map(
        self,
        prompts: Iterable[Conversation],
        *,
        type: type[Value] | None = None,
        on_error: OnError | None = "raise",
        **options: Unpack[RequestOptions],
    ) -> MapStream[Value]:
        """See `llama_actors.Model.map`. The prompts are read on the thread that reads the results."""
        check_many("prompts", prompts)
        relay = Relay(map(_read_here, prompts), self)
        start = partial(self._handle.map, relay.source(), type=type, on_error=on_error, **options)
        ahead = PROMPTS_AHEAD_PER_SLOT * self.info.slots * self.info.replicas
        return MapStream(relay.results(self._loop.call(start), items_each=1, ahead=ahead))

    complete = awaiting(llama_actors.Model.complete)

    def stream_complete(
        self,
        prompt: str | Sequence[int],
        *,
        type: Any = None,
        special: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Stream:
        """See `llama_actors.Model.stream_complete`."""
        stream = self._loop.call(self._handle.stream_complete, prompt, type=type, special=special, **options)
        return Stream(stream, self)

    tokenize = awaiting(llama_actors.Model.tokenize)
    detokenize = awaiting(llama_actors.Model.detokenize)
    token_bytes = calling(llama_actors.Model.token_bytes)

    def count_tokens(
        self, prompt: Conversation, *, images: Images | None = None, **options: Unpack[RequestOptions]
    ) -> int:
        """See `llama_actors.Model.count_tokens`."""
        return self._loop.wait(
            partial(self._handle.count_tokens, request_messages(prompt, images), **options)
        )

    def session(self, name: str, **options: Unpack[SessionOptions]) -> Session:
        """See `llama_actors.Model.session`."""
        return Session(self._loop.wait(self._handle.session, name, **_off_the_loop(options)), self)

    has_session = awaiting(llama_actors.Model.has_session)
    list_sessions = awaiting(llama_actors.Model.list_sessions)
    find_sessions = awaiting(llama_actors.Model.find_sessions)
    delete_session = awaiting(llama_actors.Model.delete_session)

    def import_session(self, exported: str | bytes, *, name: str | None = None) -> Session:
        """See `llama_actors.Model.import_session`."""
        return Session(self._loop.wait(self._handle.import_session, exported, name=name), self)

    drain = awaiting(llama_actors.Model.drain)
    stats = calling(llama_actors.Model.stats)
    tree = calling(llama_actors.Model.tree)

    def __repr__(self) -> str:
        return f"<blocking Model {self.info.name!r}>"


def open_model(source: StrPath, **options: Unpack[ModelOptions]) -> Model:
    """Load a model, with the arguments and errors of `llama_actors.open_model`.

    Use it in a `with` block, or call its `close`, or leave that to the program's exit:

        with blocking.open_model("model.gguf") as model:
            print(model.generate("Why is the sky blue?").text)
    """
    return Model(llama_actors.open_model(source, **options))
