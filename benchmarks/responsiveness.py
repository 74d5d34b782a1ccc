"""What the library costs the program around it: lag in its event loop, and the time to import."""

import asyncio
import sys
from asyncio.subprocess import PIPE
from contextlib import nullcontext
from functools import partial
from statistics import quantiles
from time import perf_counter

from benchmarks.generation import TOPICS
from benchmarks.harness import Contenders, Figures, Goal, Setup, filler, workload
from benchmarks.peers import OURS, Peer, contending, open_ours
from benchmarks.rounds import peak_memory

_LAG = "lag at p99, ms"
_TICK_SECONDS = 0.005
_IMPORT = "import, ms"
_DEPENDENCIES = "anyio, msgspec, structlog"
_IMPORTING = """
import time
began = time.perf_counter()
import {modules}
print(time.perf_counter() - began, flush=True)
input()
"""


@workload("lag", seconds=25, goals=[Goal(_LAG, at_most=5)])
def lag(setup: Setup) -> Contenders:
    """Event-loop lag under full load

    How late a task wakes from sleeps of 5 ms, while 16 sessions arrive together on 8 slots and stream their
    replies, and decoding takes every core.
    """

    async def measure(peer: Peer, number: int) -> Figures:
        scripts = [[f"Write about {topic}."] for topic in 2 * TOPICS]
        load = asyncio.create_task(peer.chats(filler(100, f"lag {number}"), scripts, 32))
        lags = []
        while not load.done():
            began = perf_counter()
            await asyncio.sleep(_TICK_SECONDS)
            lags.append(1000 * (perf_counter() - began - _TICK_SECONDS))
        load.result()
        return {_LAG: quantiles(lags, n=100, method="inclusive")[-1], "longest lag, ms": max(lags)}

    return {OURS: contending(open_ours(setup), measure)}


@workload("import", seconds=6, goals=[Goal(_IMPORT, [_DEPENDENCIES], at_most=3)])
def importing(setup: Setup) -> Contenders:
    """Importing

    The `import` statement alone, in a new interpreter.
    """

    async def measure(modules: str, number: int) -> Figures:
        program = _IMPORTING.format(modules=modules)
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, stdin=PIPE, stdout=PIPE)
        assert process.stdout
        figures = {_IMPORT: 1000 * float(await process.stdout.readline()), **peak_memory(process.pid)}
        await process.communicate(b"\n")
        return figures

    return {modules: nullcontext(partial(measure, modules)) for modules in (OURS, _DEPENDENCIES)}
