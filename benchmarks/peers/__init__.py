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
    "PYTHON",
    "SERVER",
    "SLOTS",
    "Ours",
    "Peer",
    "Server",
    "Trace",
    "contending",
    "field",
    "flags_of",
    "open_llama_server",
    "open_our_server",
    "open_ours",
    "rivals_of",
    "server_with",
    "user",
]

OURS = "llama_actors"
SERVER = "llama-server"
PYTHON = "llama-cpp-python"
BARE = "bare C++ loop"

Measure = Callable[[Any, int], Awaitable[Figures]]


def server_with(flags: str) -> str:
    """The name of llama-server with other settings than its defaults."""
    return f"{SERVER} {flags}"


def rivals_of(setup: Setup, named: Iterable[str]) -> list[str]:
    return [*named, *map(server_with, setup.server_trials)]


def flags_of(server: str) -> list[str]:
    return server.removeprefix(SERVER).split()


def field(setup: Setup, measure: Measure, rivals: Iterable[str]) -> Contenders:
    """Us, and these rivals."""
    others = {OURS: open_ours, BARE: open_bare_loop, PYTHON: open_llama_cpp_python}
    return {
        name: contending(
            others[name](setup) if name in others else open_llama_server(setup, *flags_of(name)), measure
        )
        for name in (OURS, *rivals_of(setup, rivals))
    }


@asynccontextmanager
async def contending(opening: AbstractAsyncContextManager[Peer], measure: Measure) -> AsyncIterator[Round]:
    """A peer as a contender, warmed up."""

    async def play(number: int) -> Figures:
        return {**await measure(peer, number), **peer.memory()}

    async with opening as peer:
        await peer.warm_up()
        yield play
