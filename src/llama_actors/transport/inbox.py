"""Events on their way from any thread to an event loop."""

import socket
from collections import deque
from contextlib import suppress
from typing import Any

import anyio


class Inbox:
    """Events are queued, then a socket is signalled. The sending thread never waits for the loop."""

    def __init__(self) -> None:
        self._events: deque[Any] = deque()
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._signalled = False

    def put(self, *events: object) -> None:
        self._events.extend(events)
        if not self._signalled:  # A send gives up the GIL, which can take 5 ms to get back.
            self._signalled = True
            with suppress(OSError):
                self._writer.send(b"!")

    async def take(self) -> list[Any]:
        """Wait for at least one event. Cancelling loses none."""
        while True:
            await anyio.wait_readable(self._reader)
            with suppress(BlockingIOError):
                self._reader.recv(4096)
            self._signalled = False
            if events := [self._events.popleft() for _ in range(len(self._events))]:
                return events

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
