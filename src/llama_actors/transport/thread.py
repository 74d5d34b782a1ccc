"""A host in the application's own process."""

import atexit
import os
import socket
from collections import deque
from contextlib import suppress
from typing import Any

import anyio

from llama_actors.actors.tasks import in_thread
from llama_actors.engine.hosting import Host, HostSpec

_open_hosts: set[Host] = set()
os.register_at_fork(after_in_child=_open_hosts.clear)  # Their threads stayed behind.


@atexit.register
def _stop_hosts() -> None:
    """No thread may be inside llama.cpp when the interpreter starts to take itself apart."""
    hosts = list(_open_hosts)
    for host in hosts:
        host.stop()
    for host in hosts:
        host.join()


class ThreadLink:
    """Events are queued, then a socket is signalled. The decode thread never waits for the loop."""

    can_be_killed = False

    def __init__(self, spec: HostSpec) -> None:
        self.pid = os.getpid()
        self._events: deque[Any] = deque()
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._signalled = False
        self._host = spec.build(self._emit)
        _open_hosts.add(self._host)

    def send(self, command: object) -> None:
        self._host.handle(command)

    async def receive(self) -> list[Any]:
        while True:
            await anyio.wait_readable(self._reader)
            with suppress(BlockingIOError):
                self._reader.recv(4096)
            self._signalled = False
            if events := [self._events.popleft() for _ in range(len(self._events))]:
                return events

    async def close(self, *, kill: bool) -> None:
        self._host.stop()
        await in_thread(self._join)

    def _join(self) -> None:
        self._host.join()
        _open_hosts.discard(self._host)
        self._reader.close()
        self._writer.close()

    def _emit(self, event: object) -> None:
        self._events.append(event)
        if not self._signalled:  # A send gives up the GIL, which can take 5 ms to get back.
            self._signalled = True
            with suppress(OSError):
                self._writer.send(b"!")
