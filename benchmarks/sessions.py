"""Many chats on few slots, resuming from the disk, and what an idle session costs."""

import gc
import string
import tempfile
import tracemalloc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.harness import PEAK_MEMORY, Contenders, Figures, Goal, Round, Setup, filler, workload
from benchmarks.peers import BARE, PYTHON, SERVER, Peer, field, open_ours, server_with, user

USERS, TURNS, REPLY_TOKENS = 16, 3, 16
_RATE = "turns/s"
_BEST_SERVER = server_with("-np 4")


async def chat_rate(peer: Peer, number: int) -> Figures:
    scripts = [
        [f"User {person} asks about {filler(3, (person, turn))}." for turn in range(TURNS)]
        for person in range(USERS)
    ]
    began = perf_counter()
    prefilled = await peer.chats(filler(600, f"chats {number}"), scripts, REPLY_TOKENS)
    return {_RATE: USERS * TURNS / (perf_counter() - began), "tokens prefilled": prefilled}


@workload(
    "chats",
    seconds=200,
    goals=[
        Goal(_RATE, [SERVER], at_least=4),
        Goal(_RATE, [_BEST_SERVER], at_least=1),
        Goal(PEAK_MEMORY, [PYTHON], at_most=1.7),
    ],
    most_rounds={PYTHON: 2},
)
def chats(setup: Setup) -> Contenders:
    """Chats with a shared system prompt

    16 users arrive together on 8 slots, share a new 600-token system prompt, and take 3 turns with replies of
    16 tokens.
    """
    return field(setup, chat_rate, [BARE, SERVER, _BEST_SERVER, PYTHON])


@workload("resume", seconds=20)
def resume(setup: Setup) -> Contenders:
    """Resuming a session

    A newly opened model takes the next turn of a stored 1,000-token session, with its snapshot and without.
    Each round's message begins differently, so only the history can be reused.
    """

    async def take_turn(folder: Path, cache: str, message: str) -> Figures:
        async with open_ours(setup, store=folder / "chats.db", cache_dir=folder / cache) as ours:
            began = perf_counter()
            session = await ours.model.session("long")
            await session.send(message, max_tokens=1, **ours.options)
            seconds = perf_counter() - began
            if len(session.history) > 2:
                await session.rewind()
            return {"first token, s": seconds}

    @asynccontextmanager
    async def resuming(cache: str) -> AsyncIterator[Round]:
        with tempfile.TemporaryDirectory() as folder:
            await take_turn(Path(folder), "warm", filler(1000, "resume"))
            yield lambda number: take_turn(
                Path(folder), cache.format(number), f"{string.ascii_uppercase[number % 26]}. Go on."
            )

    return {"snapshot": resuming("warm"), "prefill": resuming("cold-{}")}


@workload("idle", seconds=15)
def idle(setup: Setup) -> Contenders:
    """Idle sessions

    A short turn among many open sessions and among few. A session's memory is by `tracemalloc`, with its one
    turn of text.
    """
    history = [*user("Hello."), {"role": "assistant", "content": "Hello. How can I help?"}]

    @asynccontextmanager
    async def among(sessions: int) -> AsyncIterator[Round]:
        async def play(number: int) -> Figures:
            seconds = []
            for person in range(10 * number, 10 * number + 10):
                began = perf_counter()
                session = await ours.model.session(f"user {person % 100}")
                await session.send(f"Count to {person}.", max_tokens=4, **ours.options)
                seconds.append(perf_counter() - began)
            return {"turn, ms": 1000 * median(seconds), "a session, kB": kilobytes}

        async with open_ours(setup) as ours:
            for person in range(sessions):
                if person == sessions - 100:  # Tracing is slow.
                    tracemalloc.start()
                await ours.model.session(f"user {person}", messages=history)
            gc.collect()
            kilobytes = tracemalloc.get_traced_memory()[0] / 100 / 1000
            tracemalloc.stop()
            yield play

    return {"10,000 sessions": among(10_000), "100 sessions": among(100)}
