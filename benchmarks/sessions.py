"""Many chats on few slots, resuming from the disk, and what an idle session costs."""

import asyncio
import gc
import tempfile
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.harness import Figures, Setup, compare, filler
from benchmarks.peers import Ours, Peer, Trace, open_llama_server, open_ours, user

USERS, TURNS, REPLY_TOKENS = 16, 3, 16


async def chats(setup: Setup) -> None:
    """16 users arrive together on 8 slots, share a 600-token system prompt, and take 3 turns."""

    def question(person: int, turn: int) -> str:
        return f"User {person} asks about {filler(3, (person, turn))}."

    async def by_session(ours: Ours, system: str, person: int) -> int:
        session = await ours.model.session(f"{system[:60]} {person}", system=system)
        replies = [
            await session.send(question(person, turn), max_tokens=REPLY_TOKENS, **ours.options)
            for turn in range(TURNS)
        ]
        return sum(reply.usage.prompt_tokens - reply.usage.cached_tokens for reply in replies)

    async def by_messages(peer: Peer, system: str, person: int) -> int:
        messages, prefilled = [{"role": "system", "content": system}], 0
        for turn in range(TURNS):
            messages += user(question(person, turn))
            trace = await peer.chat(messages, REPLY_TOKENS, Trace())
            messages.append({"role": "assistant", "content": trace.text})
            prefilled += trace.prefilled
        return prefilled

    async def workload(converse, number: int) -> Figures:
        system, began = filler(600, f"chats {number}"), perf_counter()
        prefilled = await asyncio.gather(*(converse(system, person) for person in range(USERS)))
        return {"seconds": perf_counter() - began, "tokens prefilled": sum(prefilled)}

    async with open_ours(setup) as ours, open_llama_server(setup) as server:
        contestants = {
            "llama_actors": partial(workload, partial(by_session, ours)),
            "llama-server": partial(workload, partial(by_messages, server)),
        }
        await compare(contestants, setup.rounds)


async def resume(setup: Setup) -> None:
    """A new process takes the next turn of a 1,000-token session, with its snapshot and without."""

    async def in_new_process(folder: Path, cache: str, message: str) -> float:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return await asyncio.wrap_future(pool.submit(_take_turn, setup, folder, cache, message))

    async def workload(folder: Path, cache: str, number: int) -> Figures:
        return {"first token, s": await in_new_process(folder, cache.format(number), f"Go on, {number}.")}

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        await in_new_process(folder, "warm", filler(1000, "resume"))
        contestants = {
            "snapshot": partial(workload, folder, "warm"),
            "prefill": partial(workload, folder, "cold-{}"),
        }
        await compare(contestants, setup.rounds)


def _take_turn(setup: Setup, folder: Path, cache: str, message: str) -> float:
    async def take() -> float:
        async with open_ours(setup, store=folder / "chats.db", cache_dir=folder / cache) as ours:
            began = perf_counter()
            session = await ours.model.session("long")
            await session.send(message, max_tokens=1, **ours.options)
            seconds = perf_counter() - began
            if len(session.history) > 2:
                await session.rewind()
            return seconds

    return asyncio.run(take())


async def idle(setup: Setup) -> None:
    """A turn's latency among 10,000 open sessions and among 100, and the Python memory of each."""
    history = [*user("Hello."), {"role": "assistant", "content": "Hello. How can I help?"}]

    async def workload(ours: Ours, number: int) -> Figures:
        seconds = []
        for person in range(10 * number, 10 * number + 10):
            began = perf_counter()
            session = await ours.model.session(f"user {person % 100}")
            await session.send(f"Count to {person}.", max_tokens=4, **ours.options)
            seconds.append(perf_counter() - began)
        return {"turn, ms": 1000 * median(seconds)}

    async with open_ours(setup) as many, open_ours(setup) as few:
        for person in range(100):
            await few.model.session(f"user {person}", messages=history)
        tracemalloc.start()
        for person in range(10_000):
            await many.model.session(f"user {person}", messages=history)
        gc.collect()
        print(f"Each holds {tracemalloc.get_traced_memory()[0] / 10_000 / 1000:.1f} kB, text included.\n")
        tracemalloc.stop()
        await compare(
            {"10,000 sessions": partial(workload, many), "100 sessions": partial(workload, few)}, setup.rounds
        )
