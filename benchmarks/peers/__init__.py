"""Us, our rivals and the floor, behind one interface."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from benchmarks.harness import Contenders, Figures, Round, Setup
from benchmarks.peers.bare_loop import open_bare_loop
from benchmarks.peers.llama_cpp_python import open_llama_cpp_python
from benchmarks.peers.ours import Ours, open_ours
from benchmarks.peers.peer import CONTEXT_SIZE, SLOTS, Peer, Trace, user
from benchmarks.peers.servers import Server, open_llama_server, open_our_server

__all__ = [
    "BARE",
    "CONTEXT_SIZE",
    "OURS",
    "PEERS",
    "PYTHON",
    "SERVER",
    "SERVER_64",
    "SLOTS",
    "Ours",
    "Peer",
    "Server",
    "Trace",
    "contending",
    "field",
    "open_llama_server",
    "open_our_server",
    "open_ours",
    "user",
]

OURS = "llama_actors"
SERVER = "llama-server"
SERVER_64 = "llama-server, batch 64"
PYTHON = "llama-cpp-python"
BARE = "bare C++ loop"
PEERS = [SERVER, SERVER_64, PYTHON]

Measure = Callable[[Any, int], Awaitable[Figures]]


def field(setup: Setup, measure: Measure, rivals: Iterable[str]) -> Contenders:
    """Us, and these rivals."""
    openings: dict[str, AbstractAsyncContextManager[Peer]] = {
        OURS: open_ours(setup),
        BARE: open_bare_loop(setup),
        SERVER: open_llama_server(setup),
        SERVER_64: open_llama_server(setup, "--batch-size", "64", "--ubatch-size", "64"),
        PYTHON: open_llama_cpp_python(setup),
    }
    return {name: contending(openings[name], measure) for name in (OURS, *rivals)}


@asynccontextmanager
async def contending(opening: AbstractAsyncContextManager[Peer], measure: Measure) -> AsyncIterator[Round]:
    """A peer as a contender, warmed up."""

    async def play(number: int) -> Figures:
        return {**await measure(peer, number), **peer.memory()}

    async with opening as peer:
        await peer.warm_up()
        yield play
