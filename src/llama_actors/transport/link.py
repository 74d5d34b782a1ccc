"""The event loop's end of a transport."""

from typing import Any, Protocol


class HostLost(Exception):
    """The host died or hung. The message holds its last words."""


class Link(Protocol):
    """Carries the commands and events that its host's spec names."""

    pid: int
    """Of the process that decodes."""
    can_be_killed: bool

    def send(self, command: object) -> None:
        """Never blocks, and never fails: the loss of a host shows in `receive`."""

    async def receive(self) -> list[Any]:
        """Wait for at least one event. Cancelling loses none."""

    async def close(self, *, kill: bool) -> None:
        """Return once the host is gone and its memory is free. Call it shielded."""
