"""What HTTP costs: `llama-actors serve` against the same model inside the application."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.generation import RATE, eight_streams_rate, one_stream_rate
from benchmarks.harness import Contenders, Figures, Setup, workload
from benchmarks.peers import CONTEXT_SIZE, SLOTS, LlamaServer, Peer, contending, open_ours
from benchmarks.peers.ours import end_tokens


@workload("server", seconds=28)
def overhead(setup: Setup) -> Contenders:
    """The server

    `llama-actors serve`, with its client on the same cores, against the same model inside the application.
    Each has its default isolation: a process for the server, and a thread in the application.
    """

    async def measure(peer: Peer, number: int) -> Figures:
        return {
            f"one stream, {RATE}": (await one_stream_rate(peer, number))[RATE],
            f"eight streams, {RATE}": (await eight_streams_rate(peer, number))[RATE],
        }

    return {
        "server": contending(open_served(setup), measure),
        "in process": contending(open_ours(setup), measure),
    }


@asynccontextmanager
async def open_served(setup: Setup) -> AsyncIterator[LlamaServer]:
    flags = f"--port 0 --quiet --speculation off --slots {SLOTS} --context-size {CONTEXT_SIZE}"
    command = ["-m", "llama_actors.cli", "serve", str(setup.model), "--threads", str(setup.threads)]
    process = await asyncio.create_subprocess_exec(
        sys.executable, *command, *flags.split(), stderr=asyncio.subprocess.PIPE
    )
    try:
        assert process.stderr
        line = (await process.stderr.readline()).decode()
        if not (address := re.search(r"http://\S+", line)):
            raise RuntimeError(f"the server did not start: {line}")
        yield LlamaServer(address[0], process.pid, {"logit_bias": dict.fromkeys(end_tokens(setup), -1000)})
    finally:
        if process.returncode is None:
            process.terminate()
        await process.communicate()
