"""Throughput, and latency beside long prompts."""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from time import perf_counter

from benchmarks.harness import PEAK_MEMORY, Contenders, Figures, Goal, Setup, filler, workload
from benchmarks.peers import (
    BARE,
    PYTHON,
    SERVER,
    Peer,
    Trace,
    contending,
    field,
    open_ours,
    server_with,
    user,
)

TOPICS = ["a lighthouse", "a robot", "two sisters", "a storm", "an old map", "a bakery", "a train", "a fox"]
RATE = "tokens/s"
_GAP = "longest gap, s"
_FIRST_TOKEN = "first token, s"
_BEST_FOR_STREAMS = server_with("-kvu --cache-ram 0")
_BEST_FOR_STALLS = server_with("-b 32 -fa off")


async def streams(count: int, tokens: int, peer: Peer, number: int) -> Figures:
    began = perf_counter()
    await peer.streams([f"Story {number}: write about {topic}." for topic in TOPICS[:count]], tokens)
    return {RATE: count * tokens / (perf_counter() - began)}


one_stream_rate = partial(streams, 1, 128)
eight_streams_rate = partial(streams, 8, 64)


@workload(
    "one-stream",
    seconds=60,
    goals=[
        Goal(RATE, [SERVER], at_least=1.05),
        Goal(RATE, [_BEST_FOR_STREAMS], at_least=1),
        Goal(RATE, [BARE], at_least=0.97),
        Goal(PEAK_MEMORY, [PYTHON], at_most=1.2),
    ],
)
def one_stream(setup: Setup) -> Contenders:
    """One stream

    A short prompt, and a reply of 128 tokens.
    """
    return field(setup, one_stream_rate, [BARE, SERVER, _BEST_FOR_STREAMS, PYTHON])


@workload(
    "eight-streams",
    seconds=70,
    goals=[Goal(RATE, [SERVER], at_least=1.4), Goal(RATE, [_BEST_FOR_STREAMS], at_least=1)],
    most_rounds={PYTHON: 2},
)
def eight_streams(setup: Setup) -> Contenders:
    """Eight streams

    Eight short prompts at once, and 64 tokens for each.
    """
    return field(setup, eight_streams_rate, [BARE, SERVER, _BEST_FOR_STREAMS, PYTHON])


@workload(
    "stall",
    seconds=100,
    goals=[
        Goal(_GAP, [SERVER], at_most=1 / 15),
        Goal(_GAP, [_BEST_FOR_STALLS], at_most=1),
        Goal(_FIRST_TOKEN, [SERVER], at_most=1),
    ],
    most_rounds={_BEST_FOR_STALLS: 3},
)
def stall(setup: Setup) -> Contenders:
    """Stall beside a long prompt

    A 1,500-token prompt arrives while a stream is running. The figures are the longest gap in that stream,
    and the long prompt's wait. llama-cpp-python is left out, since it cannot run two requests at once.
    """

    async def measure(peer: Peer, number: int) -> Figures:
        live = Trace()
        task = asyncio.create_task(peer.chat(user(f"Story {number}: write about a fox."), 1000, live))
        await _until(lambda: len(live.times) >= 10 or task.done())
        long = await peer.chat(user(filler(1500, f"stall {number}")), 1, Trace())
        await _until(lambda: live.times[-1] > long.times[0] or task.done())
        await cancel(task)
        gap = max(after - before for before, after in pairwise(live.times))
        return {_GAP: gap, _FIRST_TOKEN: long.times[0] - long.began}

    return field(setup, measure, [SERVER, _BEST_FOR_STALLS])


@workload(
    "cancel",
    seconds=60,
    goals=[Goal(_FIRST_TOKEN, [SERVER], at_most=1 / 100), Goal(_FIRST_TOKEN, [_BEST_FOR_STALLS], at_most=1)],
    most_rounds={SERVER: 3, PYTHON: 1},
)
def recovery(setup: Setup) -> Contenders:
    """Recovery after a cancel

    A 2,000-token prompt is cancelled after half a second, and a short one follows at once. The figure is the
    short one's wait.
    """

    async def measure(peer: Peer, number: int) -> Figures:
        task = asyncio.create_task(peer.chat(user(filler(2000, f"cancel {number}")), 1, Trace()))
        await asyncio.sleep(0.5)
        short = Trace()
        await cancel(task)
        await peer.chat(user(f"Question {number}: why is the sky blue?"), 1, short)
        return {_FIRST_TOKEN: short.times[0] - short.began}

    return field(setup, measure, [SERVER, _BEST_FOR_STALLS, PYTHON])


@workload("isolation", seconds=18)
def isolation(setup: Setup) -> Contenders:
    """Process isolation

    Eight streams, decoded in a worker process and in a thread.
    """
    return {
        place: contending(open_ours(setup, isolation=place), eight_streams_rate)
        for place in ("process", "thread")
    }


@workload("busy-application", seconds=15)
def busy_application(setup: Setup) -> Contenders:
    """Beside a busy application

    One stream of 64 tokens, with a core left free. A busy application holds the GIL throughout, and lets its
    loop run every 20 ms. A request needs several such turns to start and to end, however long it is.
    """
    idle = partial(streams, 1, 64)

    async def busy(peer: Peer, number: int) -> Figures:
        task = asyncio.create_task(idle(peer, number))
        while not task.done():
            deadline = perf_counter() + 0.02
            while perf_counter() < deadline:
                pass
            await asyncio.sleep(0)
        return task.result()

    opening = partial(open_ours, setup, threads=max(setup.threads - 1, 1))
    return {
        "process, busy": contending(opening(isolation="process"), busy),
        "process, idle": contending(opening(isolation="process"), idle),
        "thread, busy": contending(opening(), busy),
    }


async def cancel(task: asyncio.Task[object]) -> None:
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110 (a trace has nothing to wait on)
        await asyncio.sleep(0.02)
