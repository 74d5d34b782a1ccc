"""One of a response's choices."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from llama_actors import Logprob, Reply, Stream
from llama_actors.server.fields import Json

_UNLIKELIEST = -9999.0
"""OpenAI's stand-in for the logarithm of zero, which JSON cannot hold."""


class Choice(ABC):
    """Puts one stream's events into the shapes of an endpoint."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    reply: Reply

    def __init__(self, make_stream: Callable[[], Stream]) -> None:
        self.make_stream = make_stream

    def opening(self) -> Json | None:
        return None

    @abstractmethod
    def chunk(self, event: object, stream: Stream) -> Json | None:
        """Note an event other than `Done`, and return what a streaming client is to get of it."""

    @abstractmethod
    def closing(self) -> Json: ...

    @abstractmethod
    def whole(self) -> Json:
        """What a client that does not stream gets at the end."""


def token_text(entry: Logprob) -> str:
    return entry.piece.decode(errors="backslashreplace")


def finite(entry: Logprob) -> float:
    return max(entry.logprob, _UNLIKELIEST)
