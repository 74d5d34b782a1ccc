"""The event loop's end of a transport."""

from abc import ABC, abstractmethod
from typing import Any

EXIT_SECONDS = 30
"""How long a host that can be killed may take to save its snapshots and leave."""


class HostLost(Exception):
    """The host died or hung. The message holds its last words."""


class Link(ABC):
    """Carries the commands and events that its host's spec names, in order and at most once."""

    pid: int
    """Of the process that decodes."""
    node: str | None = None
    """Ray's id for the machine that it is on."""
    can_be_killed = True

    async def open(self) -> None:  # noqa: B027 (a local host needs no place)
        """Wait until the host has a place to run."""

    @abstractmethod
    def send(self, command: object) -> None:
        """Never blocks, and never fails: the loss of a host shows in `receive`."""

    @abstractmethod
    async def receive(self) -> list[Any]:
        """Wait for at least one event. Cancelling loses none."""

    @abstractmethod
    async def close(self, *, kill: bool) -> None:
        """Return once the host is gone and its memory is free. Call it shielded."""
