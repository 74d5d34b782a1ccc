"""What the library costs the program around it: lag in its event loop, and the time to import."""

import asyncio
import sys
from contextlib import nullcontext
from functools import partial
from statistics import quantiles
from time import perf_counter

from benchmarks.generation import TOPICS
from benchmarks.harness import Contenders, Figures, Goal, Setup, filler, workload
from benchmarks.peers import OURS, Peer, contending, open_ours

_LAG = "lag at p99, ms"
_TICK_SECONDS = 0.005
_IMPORT = "import, ms"
_DEPENDENCIES = "anyio, msgspec, structlog"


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
        program = (
            f"from time import perf_counter as now; began = now(); import {modules}; print(now() - began)"
        )
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", program, stdout=asyncio.subprocess.PIPE
        )
        return {_IMPORT: 1000 * float((await process.communicate())[0])}

    return {modules: nullcontext(partial(measure, modules)) for modules in (OURS, _DEPENDENCIES)}
