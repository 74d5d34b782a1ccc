"""A model. Messages are read on the caller's thread, since a database cursor may be what yields them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

import llama_actors
from llama_actors.actors import ChildStatus
from llama_actors.blocking.lifetime import Lifetime
from llama_actors.blocking.session import Session, off_the_loop
from llama_actors.blocking.stream import Stream
from llama_actors.generation.options import RequestOptions
from llama_actors.messages import Conversation, as_messages
from llama_actors.model.model import ModelInfo, Stats
from llama_actors.model.options import ModelOptions
from llama_actors.replies import Reply, Value
from llama_actors.sessions.options import SessionOptions
from llama_actors.validation import StrPath


class Model(Lifetime[llama_actors.Model]):
    """`llama_actors.Model`, blocking. Any number of threads may use it, and their requests batch."""

    @property
    def info(self) -> ModelInfo:
        return self._handle.info

    def generate(
        self, prompt: Conversation, *, type: type[Value] | None = None, **options: Unpack[RequestOptions]
    ) -> Reply[Value]:
        """Answer one user message, or a list of messages, through the model's chat template."""
        return self._loop.wait(partial(self._handle.generate, as_messages(prompt), type=type, **options))

    def stream(self, prompt: Conversation, *, type: Any = None, **options: Unpack[RequestOptions]) -> Stream:
        """`generate`, as events."""
        return Stream(
            self._loop.call(partial(self._handle.stream, as_messages(prompt), type=type, **options)), self
        )

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        type: type[Value] | None = None,
        **options: Unpack[RequestOptions],
    ) -> Reply[Value]:
        """Continue plain text, or token ids exactly as they are given. No template is applied."""
        return self._loop.wait(partial(self._handle.complete, prompt, type=type, **options))

    def stream_complete(
        self, prompt: str | Sequence[int], *, type: Any = None, **options: Unpack[RequestOptions]
    ) -> Stream:
        """`complete`, as events."""
        return Stream(
            self._loop.call(partial(self._handle.stream_complete, prompt, type=type, **options)), self
        )

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """No start token is added. Only with `special` does text such as `<|im_end|>` become that token."""
        return self._loop.wait(partial(self._handle.tokenize, text, special=special))

    def detokenize(self, tokens: Sequence[int], *, special: bool = True) -> str:
        """Without `special`, control tokens are left out."""
        return self._loop.wait(partial(self._handle.detokenize, tokens, special=special))

    def session(self, name: str, **options: Unpack[SessionOptions]) -> Session:
        """Open the conversation of this name, or resume it. The same name gives the same session."""
        return Session(self._loop.wait(partial(self._handle.session, name, **off_the_loop(options))), self)

    def has_session(self, name: str) -> bool:
        """Whether `session(name)` would resume one, and not make one."""
        return self._loop.wait(partial(self._handle.has_session, name))

    def list_sessions(self) -> list[str]:
        """The names of all sessions, open or not, oldest first."""
        return self._loop.wait(self._handle.list_sessions)

    def delete_session(self, name: str) -> bool:
        """Erase a session, after any turns already sent to it. Return whether there was one."""
        return self._loop.wait(partial(self._handle.delete_session, name))

    def import_session(self, exported: str | bytes, *, name: str | None = None) -> Session:
        """Make a new session from the JSON of `Session.export`, under its own name or another."""
        return Session(self._loop.wait(partial(self._handle.import_session, exported, name=name)), self)

    def stats(self) -> Stats:
        return self._loop.call(self._handle.stats)

    def tree(self) -> ChildStatus:
        """A snapshot of the model's actor and of its open sessions."""
        return self._loop.call(self._handle.tree)

    def __repr__(self) -> str:
        return f"<blocking Model {self.info.name!r}>"


def open_model(source: StrPath, **options: Unpack[ModelOptions]) -> Model:
    """Load a model. Use it in a `with` block, or call its `close`, or leave that to the program's exit."""
    return Model(llama_actors.open_model(source, **options))
