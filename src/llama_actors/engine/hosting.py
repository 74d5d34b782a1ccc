"""What a transport needs from whatever it carries commands to."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from msgspec import Struct

from llama_actors.engine.settings import WeightsSettings


class Host(Protocol):
    def handle(self, command: Any) -> None:
        """Never blocks."""

    def stop(self) -> None:
        """Tell every thread to stop, without waiting."""

    def join(self) -> None:
        """Wait for the threads, then free the weights."""


class HostSpec(Struct, frozen=True):
    """A recipe for a host, which can be sent to another process. Its class must be importable there."""

    commands: ClassVar[Any]
    events: ClassVar[Any]

    weights: WeightsSettings

    def build(self, emit: Callable[[Any], None]) -> Host:
        """`emit` is called from many threads, and never blocks."""
        raise NotImplementedError
