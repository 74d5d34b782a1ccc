"""A link carries commands and events between the event loop and a host, and a watchdog checks on it.

The link to a host in the application's own process is here too.
"""

import atexit
import os
import socket
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from llama_actors.actors.tasks import in_thread
from llama_actors.engine.protocol import Host, HostSpec, Ping, Pong
from llama_actors.engine.threads import start_thread

EXIT_SECONDS = 30
"""How long a host that can be killed may take to save its snapshots and leave."""
EXIT_SILENCE_SECONDS = 3
"""How long it may go meanwhile without a sign of life."""

Error = TypeVar("Error", bound=Exception)


class HostLost(Exception):
    """The host died or hung. The message holds the end of its output."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


def with_traceback(error: Error, text: str) -> Error:
    """A host's traceback arrives as text. As a note, it is shown wherever the error's own is."""
    if text:
        error.add_note(f"In the host:\n{text.rstrip()}")
    return error


def stop_host(host: Host, emit: Callable[[Pong], None]) -> None:
    """Stop a host that is in a process of its own, with signs of life for as long as that takes."""
    host.stop()
    stopping = start_thread("stop", host.join)
    while stopping.is_alive():
        emit(Pong(100, {}))
        stopping.join(EXIT_SILENCE_SECONDS / 10)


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

    async def stacks(self) -> str:
        """Where the threads of a host that hangs are, if it can still say."""
        return ""

    @abstractmethod
    async def close(self, *, kill: bool) -> None:
        """Return once the host is gone and its memory is free. Call it shielded."""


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


class ThreadLink(Link):
    can_be_killed = False

    def __init__(self, spec: HostSpec) -> None:
        self.pid = os.getpid()
        self._inbox = Inbox()
        self._host = spec.build(self._inbox.put)
        _open_hosts.add(self._host)

    def send(self, command: object) -> None:
        self._host.handle(command)

    async def receive(self) -> list[Any]:
        return await self._inbox.take()

    async def close(self, *, kill: bool) -> None:
        self._host.stop()
        await in_thread(self._join)

    def _join(self) -> None:
        self._host.join()
        _open_hosts.discard(self._host)
        self._inbox.close()


HANG_SECONDS = 30
TICKS = 10


class Watchdog:
    """A host hangs when it stops answering, or when a busy engine computes not one graph node.

    Patience is counted in ticks, not by the clock, so a blocked event loop or a suspended machine does
    not count against the host.
    """

    def __init__(self, link: Link, hang_seconds: float) -> None:
        self._hang_seconds = hang_seconds
        self._link = link
        # An interpreter takes a while to start on a busy machine, however short hang_seconds is.
        self._silent_ticks = min(TICKS - int(TICKS * HANG_SECONDS / hang_seconds), 0)
        self._stalls: dict[int, tuple[int, int]] = {}  # For each engine: its pulse, and ticks spent at it.

    async def run(self) -> None:
        while True:
            await anyio.sleep(self._hang_seconds / TICKS)
            self.tick()

    def hear(self, pong: Pong) -> None:
        self._silent_ticks = 0
        self._stalls = {
            engine: known if (known := self._stalls.get(engine)) and known[0] == pulse else (pulse, 0)
            for engine, pulse in pong.pulses.items()
        }

    def tick(self) -> None:
        self._silent_ticks += 1
        self._stalls = {engine: (pulse, ticks + 1) for engine, (pulse, ticks) in self._stalls.items()}
        if max([self._silent_ticks, *(ticks for _, ticks in self._stalls.values())]) > TICKS:
            raise HostLost(f"worker {self._link.pid} made no progress for {self._hang_seconds:g} s")
        self._link.send(Ping())
