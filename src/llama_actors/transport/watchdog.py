"""Tells a host that hangs from one that is only slow."""

import anyio

from llama_actors.engine.protocol import Ping, Pong
from llama_actors.transport.link import HostLost, Link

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
