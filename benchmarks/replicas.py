"""What replicas add, and whether chats find their caches among them."""

import asyncio
from dataclasses import replace
from itertools import pairwise
from time import perf_counter

from benchmarks.harness import Contenders, Figures, Goal, Setup, filler, measuring, workload
from benchmarks.peers import Ours, contending, open_ours
from llama_actors import Message, Reply

_RATE = "tokens/s"
_HITS = "follow-ups that hit, %"


async def two_batches(ours: Ours, number: int) -> Figures:
    began = perf_counter()
    await ours.streams([f"{filler(4, (number, each))}: tell a story." for each in range(16)], 24)
    return {_RATE: 16 * 24 / (perf_counter() - began)}


@workload("replicas", seconds=40, goals=[Goal(_RATE, ["one replica"], at_least=1.7)])
def replicas(setup: Setup) -> Contenders:
    """Replicas

    Sixteen short prompts at once, and 24 tokens for each. A replica is a process with one thread.
    """
    single = replace(setup, threads=1)
    return {
        name: contending(open_ours(single, replicas=count, isolation="process"), two_batches)
        for name, count in {"two replicas": 2, "one replica": 1}.items()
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
