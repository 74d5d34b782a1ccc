"""The two workers as seen from outside. One lives through the whole run, so that its leaks can add up."""

import json
import math
import random
import signal
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import httpx
from anyio.abc import Process

from tests.support.soak.fleet import worker
from tests.support.soak.fleet.protocols import Json

_HARMLESS = (
    "started turn left unfinished",  # The worker has lost the lease, or another has deleted the session.
    "socket.send() raised exception",  # From asyncio, when a reader has just hung up.
)


@dataclass
class Heard:
    events: list[Json]
    is_whole: bool
    """Otherwise the reader hung up, or the worker was killed."""


class Workers:
    def __init__(self, store: str, folder: Path, client: httpx.AsyncClient, counts: Counter[str]) -> None:
        self.urls: dict[str, str] = {}
        """Of those that are up, by role."""
        self._processes: dict[str, Process] = {}
        self._command = [sys.executable, "-m", worker.__name__, store, str(folder)]
        self._log = folder / "log"
        self._client, self._counts = client, counts

    async def start(self, role: str) -> None:
        with self._log.open("a") as log:
            process = self._processes[role] = await anyio.open_process(self._command, stderr=log)
        self.urls[role] = f"http://127.0.0.1:{int(await process.stdout.receive())}"

    async def kill(self) -> None:
        del self.urls["victim"]
        async with self._processes.pop("victim") as process:
            process.kill()
        assert process.returncode == -signal.SIGKILL, "a worker died by itself"
        self._counts["kills"] += 1

    async def stop(self) -> None:
        for process in self._processes.values():
            await process.stdin.aclose()
            assert await process.wait() == 0, "a worker did not close cleanly"

    async def close(self) -> None:
        for process in self._processes.values():
            with anyio.CancelScope() as scope:
                scope.cancel()  # That makes closing kill it.
                await process.aclose()

    def complaints(self) -> list[str]:
        return [line for line in self._log.read_text().splitlines() if not any(map(line.count, _HARMLESS))]

    async def get(self, role: str, path: str) -> Any:
        return (await self._client.get(self.urls[role] + path)).raise_for_status().json()

    async def post(self, role: str, path: str, body: Json) -> None:
        (await self._client.post(self.urls[role] + path, json=body)).raise_for_status()

    async def ask(
        self, rng: random.Random, method: str, path: str, body: Any = None, patience: float = math.inf
    ) -> Heard:
        """Ask either worker, and hang up after `patience` events. A plain answer is one event."""
        url, events = rng.choice(list(self.urls.values())), []
        try:
            async with self._client.stream(method, url + path, json=body) as response:
                assert response.is_success, f"{method} {path} gave {await response.aread()}"
                if response.headers.get("content-type") == "application/json":
                    return Heard([json.loads(await response.aread())], is_whole=True)
                async for line in response.aiter_lines():
                    if line.startswith("data: {"):
                        events.append(event := json.loads(line.removeprefix("data: ")))
                        assert "error" not in event, f"{method} {path} ended with {event}"
                        if "conflict" in event:
                            self._counts["leases lost by a live worker"] += 1
                            return Heard(events[:-1], is_whole=False)
                        if len(events) >= patience:
                            self._counts["streams dropped by their reader"] += 1
                            return Heard(events, is_whole=False)
        except httpx.TransportError:
            if url in self.urls.values():
                raise
            self._counts["requests cut off by a kill"] += 1
            return Heard(events, is_whole=False)
        return Heard(events, is_whole=True)

    async def insist(self, rng: random.Random, method: str, path: str, body: Any = None) -> list[Json]:
        """For what is safe to repeat."""
        while not (heard := await self.ask(rng, method, path, body)).is_whole:
            pass
        return heard.events
