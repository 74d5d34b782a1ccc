"""Throughput, and latency beside long prompts."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from time import perf_counter

from benchmarks.harness import Figures, Setup, compare, filler
from benchmarks.peers import Peer, Trace, open_llama_server, open_ours, user

TOPICS = ["a lighthouse", "a robot", "two sisters", "a storm", "an old map", "a bakery", "a train", "a fox"]


async def against_llama_server(setup: Setup, workload: Callable[[Peer, int], Awaitable[Figures]]) -> None:
    async with open_ours(setup) as ours, open_llama_server(setup) as server:
        for peer in (ours, server):
            await peer.chat(user("Hello"), 8, Trace())
        await compare(
            {"llama_actors": partial(workload, ours), "llama-server": partial(workload, server)}, setup.rounds
        )


async def streams(count: int, tokens: int, peer: Peer, number: int) -> Figures:
    began = perf_counter()
    prompts = [user(f"Story {number}: write about {topic}.") for topic in TOPICS[:count]]
    await asyncio.gather(*(peer.chat(prompt, tokens, Trace()) for prompt in prompts))
    return {"tokens/s": count * tokens / (perf_counter() - began)}


async def one_stream(setup: Setup) -> None:
    await against_llama_server(setup, partial(streams, 1, 128))


async def eight_streams(setup: Setup) -> None:
    await against_llama_server(setup, partial(streams, 8, 64))


async def stall(setup: Setup) -> None:
    """A 1,500-token prompt arrives while a stream is running."""

    async def workload(peer: Peer, number: int) -> Figures:
        live = Trace()
        task = asyncio.create_task(peer.chat(user(f"Story {number}: write about a fox."), 1000, live))
        await _until(lambda: len(live.times) >= 10)
        long = await peer.chat(user(filler(1500, f"stall {number}")), 1, Trace())
        await _until(lambda: live.times[-1] > long.times[0])
        await _cancel(task)
        return {
            "longest gap, s": max(after - before for before, after in pairwise(live.times)),
            "long prompt's first token, s": long.times[0] - long.began,
        }

    await against_llama_server(setup, workload)


async def cancel(setup: Setup) -> None:
    """A 2,000-token prompt is cancelled after half a second, and a short one follows at once."""

    async def workload(peer: Peer, number: int) -> Figures:
        task = asyncio.create_task(peer.chat(user(filler(2000, f"cancel {number}")), 1, Trace()))
        await asyncio.sleep(0.5)
        short = Trace()
        await _cancel(task)
        await peer.chat(user(f"Question {number}: why is the sky blue?"), 1, short)
        return {"next first token, s": short.times[0] - short.began}

    await against_llama_server(setup, workload)


async def isolation(setup: Setup) -> None:
    async with open_ours(setup, isolation="process") as process, open_ours(setup) as thread:
        await compare(
            {"process": partial(streams, 8, 64, process), "thread": partial(streams, 8, 64, thread)},
            setup.rounds,
        )

    async def beside_python(peer: Peer, number: int) -> Figures:
        """The application holds the GIL throughout, and lets its loop run every 20 ms."""
        task = asyncio.create_task(streams(1, 64, peer, number))
        while not task.done():
            deadline = perf_counter() + 0.02
            while perf_counter() < deadline:
                pass
            await asyncio.sleep(0)
        return task.result()

    print("\nWith one core left free:\n")
    threads = max(setup.threads - 1, 1)
    async with (
        open_ours(setup, isolation="process", threads=threads) as process,
        open_ours(setup, threads=threads) as thread,
    ):
        contestants = {
            "process, busy application": partial(beside_python, process),
            "process, idle application": lambda number: streams(1, 64, process, number + 100),
            "thread, busy application": partial(beside_python, thread),
        }
        await compare(contestants, setup.rounds)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110 (a trace has nothing to wait on)
        await asyncio.sleep(0.02)


async def _cancel(task: asyncio.Task[Trace]) -> None:
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
