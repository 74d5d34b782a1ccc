"""A named conversation."""

import inspect
from functools import partial
from typing import Any, Unpack

import anyio

import llama_actors
from llama_actors.blocking.lifetime import Lifetime
from llama_actors.blocking.stream import Stream
from llama_actors.errors import ContextOverflow
from llama_actors.messages import Conversation, Message, as_messages
from llama_actors.replies import Reply, Value
from llama_actors.sessions.options import OverflowPolicy, SessionOptions, TurnOptions


class Session:
    """`llama_actors.Session`, blocking. Turns from several threads are taken one at a time."""

    def __init__(self, session: llama_actors.Session, model: Lifetime[Any]) -> None:
        self._session = session
        self._model = model
        self._loop = model._loop

    @property
    def name(self) -> str:
        return self._session.name

    @property
    def history(self) -> list[Message]:
        """A copy of the system prompt, if there is one, and of every finished turn."""
        return self._loop.call(lambda: self._session.history)

    def send(
        self, message: Conversation, *, type: type[Value] | None = None, **options: Unpack[TurnOptions]
    ) -> Reply[Value]:
        """Take a turn. It is in the store before this returns."""
        return self._loop.wait(partial(self._session.send, as_messages(message), type=type, **options))

    def stream(self, message: Conversation, *, type: Any = None, **options: Unpack[TurnOptions]) -> Stream:
        """`send`, as events. The turn is in the store before `Done` is delivered."""
        return Stream(
            self._loop.call(partial(self._session.stream, as_messages(message), type=type, **options)),
            self._model,
        )

    def rewind(self, turns: int = 1) -> None:
        """Erase the latest turns."""
        self._loop.wait(partial(self._session.rewind, turns))

    def fork(self, name: str) -> "Session":
        """Open a new session with this one's history and options. Unless dedicated, it reuses its cache."""
        return Session(self._loop.wait(partial(self._session.fork, name)), self._model)

    def export(self) -> str:
        """The history as JSON, for `Model.import_session`."""
        return self._loop.call(self._session.export)

    def close(self) -> None:
        """Stop the actor, after any turns already sent. The transcript stays, to be resumed by name."""
        self._loop.wait(self._session.close)

    def delete(self) -> None:
        """Close the session, and erase its transcript and cached state."""
        self._loop.wait(self._session.delete)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Session) and other._session is self._session

    def __hash__(self) -> int:
        return hash(self._session)

    def __repr__(self) -> str:
        return f"<blocking Session {self.name!r}>"


def off_the_loop(given: SessionOptions) -> SessionOptions:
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
