"""What HTTP costs: `llama-actors serve` against the same model inside the application."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from benchmarks.generation import streams
from benchmarks.harness import Setup, compare
from benchmarks.peers import CONTEXT_SIZE, SLOTS, LlamaServer, Trace, open_ours, user


class Served(LlamaServer):
    def __init__(self, address: str, end_tokens: Iterable[int]) -> None:
        super().__init__(address)
        self.bans = dict.fromkeys(end_tokens, -1000)

    def post(self, path: str, body: Any) -> AsyncIterator[bytes]:
        del body["ignore_eos"]
        return super().post(path, body | {"logit_bias": self.bans})


@asynccontextmanager
async def open_served(setup: Setup, end_tokens: Iterable[int]) -> AsyncIterator[Served]:
    flags = f"--port 0 --quiet --speculation off --slots {SLOTS} --context-size {CONTEXT_SIZE}"
    command = ["-m", "llama_actors.cli", "serve", setup.model, "--threads", str(setup.threads)]
    process = await asyncio.create_subprocess_exec(
        sys.executable, *command, *flags.split(), stderr=asyncio.subprocess.PIPE
    )
    try:
        line = (await process.stderr.readline()).decode()
        if not (address := re.search(r"http://\S+", line)):
            raise RuntimeError(f"the server did not start: {line}")
        yield Served(address[0], end_tokens)
    finally:
        if process.returncode is None:
            process.terminate()
        await process.communicate()


async def overhead(setup: Setup) -> None:
    """Each side has its default isolation: a process for the server, and a thread in the application."""
    async with open_ours(setup) as ours, open_served(setup, ours.options["logit_bias"]) as served:
        peers = {"server": served, "in process": ours}
        for peer in peers.values():
            await peer.chat(user("Hello"), 8, Trace())
        for title, count, tokens in [("One stream", 1, 128), ("Eight streams", 8, 64)]:
            print(f"\n{title}:\n")
            contestants = {name: partial(streams, count, tokens, peer) for name, peer in peers.items()}
            await compare(contestants, setup.rounds)
