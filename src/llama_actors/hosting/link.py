"""A link carries commands and events between the event loop and a host, and a watchdog checks on it.

The link to a host in the application's own process is here too.
"""

import atexit
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import checkpoint

from llama_actors.actors.tasks import Signal, callback_scheduler, in_thread
from llama_actors.engine.protocol import Host, Ping, Pong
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
    """Events on their way from any thread to the event loop. The sending thread never waits for the loop."""

    def __init__(self) -> None:
        self._events: deque[Any] = deque()
        self._call_soon = callback_scheduler()
        self._arrived = Signal()
        self._is_awaited = False

    def put(self, *events: object) -> None:
        self._events.extend(events)
        if self._is_awaited:  # Waking the loop gives up the GIL, which can take 5 ms to get back.
            self._is_awaited = False
            self._call_soon(self._arrived.notify)

    async def take(self) -> list[Any]:
        """Wait for at least one event. Cancelling loses none."""
        while True:
            self._is_awaited = True
            await (checkpoint() if self._events else self._arrived.wait())
            if events := [self._events.popleft() for _ in range(len(self._events))]:
                return events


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

    def __init__(self, build: Callable[[Callable[[Any], None]], Host]) -> None:
        self.pid = os.getpid()
        self._inbox = Inbox()
        self._host = build(self._inbox.put)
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


HANG_SECONDS = 30
TICKS = 10
"""How many times a host is checked within the time that it may be silent."""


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
            self._silent_ticks += 1
            self._stalls = {engine: (pulse, ticks + 1) for engine, (pulse, ticks) in self._stalls.items()}
            if max([self._silent_ticks, *(ticks for _, ticks in self._stalls.values())]) > TICKS:
                raise HostLost(f"worker {self._link.pid} made no progress for {self._hang_seconds:g} s")
            self._link.send(Ping())

    def hear(self, pong: Pong) -> None:
        self._silent_ticks = 0
        self._stalls = {
            engine: known if (known := self._stalls.get(engine)) and known[0] == pulse else (pulse, 0)
            for engine, pulse in pong.pulses.items()
        }
