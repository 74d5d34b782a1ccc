"""What replicas add, and whether chats find their caches among them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from time import perf_counter

from benchmarks.harness import Contenders, Figures, Goal, Round, Setup, filler, measuring, workload
from benchmarks.peers import Ours, open_ours
from llama_actors import Message, Reply

_RATE = "tokens/s"
_HITS = "follow-ups that hit, %"


@asynccontextmanager
async def two_batches(setup: Setup, *, models: int, replicas: int) -> AsyncIterator[Round]:
    async def play(number: int) -> Figures:
        prompts = [f"{filler(4, (number, each))}: tell a story." for each in range(16)]
        began = perf_counter()
        await asyncio.gather(*(ours.streams(prompts[at::models], 24) for at, ours in enumerate(opened)))
        return {_RATE: 16 * 24 / (perf_counter() - began)}

    async with AsyncExitStack() as stack:
        opening = partial(open_ours, replace(setup, threads=1), replicas=replicas, isolation="process")
        opened = [await stack.enter_async_context(opening()) for _ in range(models)]
        for ours in opened:
            await ours.warm_up()
        yield play


@workload("replicas", seconds=70, goals=[Goal(_RATE, ["one replica"], at_least=1.7)])
def replicas(setup: Setup) -> Contenders:
    """Replicas

    Sixteen short prompts at once, and 24 tokens for each. A replica is a process with one thread. Two
    separate models, each given half of the prompts, show what the machine allows.
    """
    return {
        "two replicas": two_batches(setup, models=1, replicas=2),
        "one replica": two_batches(setup, models=1, replicas=1),
        "two separate models": two_batches(setup, models=2, replicas=1),
    }


async def follow_ups(ours: Ours, number: int) -> Figures:
    async def converse(user: int) -> list[bool]:
        session = await ours.model.session(f"{number} {user}") if user % 2 else None
        history: list[Message] = []
        replies: list[Reply] = []
        for turn in range(3):
            history.append(Message("user", filler(12, (number, user, turn))))
            ask, said = (session.send, history[-1:]) if session else (ours.model.generate, history)
            replies.append(await ask(said, max_tokens=2 + user % 5, **ours.options))
            history += replies[-1].messages
        return [new.usage.cached_tokens >= old.usage.prompt_tokens for old, new in pairwise(replies)]

    hits = [hit for chat in await asyncio.gather(*map(converse, range(10))) for hit in chat]
    return {_HITS: 100 * sum(hits) / len(hits)}


@workload("replica-caches", seconds=0, goals=[Goal(_HITS, at_least=90)])
def replica_caches(setup: Setup) -> Contenders:
    """Chats among four replicas

    Ten chats of three turns, all at once. Half are sessions, and half are sent whole each time. A turn hits
    if all of the prompt before it was cached.
    """
    return {"four replicas": measuring(open_ours(replace(setup, threads=1), replicas=4), follow_ups)}
