"""Embedding throughput, and a query's wait beside bulk work. These always use all-MiniLM-L6-v2."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Sized
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any, Literal

from benchmarks.generation import RATE, cancel, streams
from benchmarks.harness import Contenders, Figures, Goal, Round, Setup, filler, measuring, workload
from benchmarks.peers import (
    BARE,
    OURS,
    PYTHON,
    SERVER,
    Peer,
    Trace,
    flags_of,
    open_llama_server,
    open_ours,
    rivals_of,
    server_with,
    user,
)
from benchmarks.peers.bare_loop import open_bare_loop
from benchmarks.peers.llama_cpp_python import open_llama_cpp_python
from benchmarks.peers.onnx_runtime import open_onnx_runtime
from llama_actors import Embedder, open_embedder
from llama_actors.sources import resolve

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_RATE = "texts/s"
_PYTHON_FLASH = f"{PYTHON}, flash_attn"
_SHARES = "both, %"
_ONNX = "ONNX Runtime"
_BEST_SERVER = server_with("-np 8 -kvu")


def mixed_texts(count: int, seed: int) -> list[str]:
    """Mostly sentences, with some paragraphs: a median of 20 words, and 250 at most."""
    draw = random.Random(seed)
    lengths = [min(1 + int(draw.lognormvariate(3, 0.8)), 250) for _ in range(count)]
    return [filler(length, (seed, index)) for index, length in enumerate(lengths)]


async def rate(embed: Callable[[list[str]], Awaitable[Sized]], count: int, number: int) -> Figures:
    texts = mixed_texts(count, number)
    began = perf_counter()
    vectors = await embed(texts)
    seconds = perf_counter() - began
    assert len(vectors) == count
    return {_RATE: count / seconds}


@workload(
    "embed",
    seconds=110,
    goals=[
        Goal(_RATE, [SERVER], at_least=1.7),
        Goal(_RATE, [_BEST_SERVER], at_least=1),
        Goal(_RATE, [_ONNX], at_least=1),
    ],
    most_rounds={_PYTHON_FLASH: 3},
)
def throughput(setup: Setup) -> Contenders:
    """Embeddings

    all-MiniLM-L6-v2, whatever the model is elsewhere, on 512 texts in one call. They have a median of 20
    words, and 250 at most. ONNX Runtime has it in float32, and takes batches of 16 texts of like length.
    """
    setup = replace(setup, model=resolve(MODEL))

    @asynccontextmanager
    async def embedding(opening: AbstractAsyncContextManager[Any]) -> AsyncIterator[Round]:
        async def play(number: int) -> Figures:
            return {
                **await rate(peer.embed, 512, number),
                **(peer.memory() if isinstance(peer, Peer) else {}),
            }

        async with opening as peer:
            await peer.embed(mixed_texts(16, -1))
            yield play

    its_defaults = "--embedding", "--parallel", "-1", "--ctx-size", "0"
    return {
        OURS: embedding(open_embedder(setup.model, threads=setup.threads)),
        BARE: embedding(open_bare_loop(setup, "embed")),
        **{
            name: embedding(open_llama_server(setup, *its_defaults, *flags_of(name)))
            for name in rivals_of(setup, [SERVER, _BEST_SERVER])
        },
        _PYTHON_FLASH: embedding(open_llama_cpp_python(setup, embedding=True, n_ctx=512, flash_attn=True)),
        _ONNX: embedding(open_onnx_runtime(setup)),
    }


@workload("embed-small-calls", seconds=30)
def small_calls(setup: Setup) -> Contenders:
    """Many small embedding calls

    A thousand concurrent calls of one text, against one call of them all.
    """

    async def concurrent(pool: Embedder, number: int) -> Figures:
        return await rate(lambda texts: asyncio.gather(*map(pool.embed, texts)), 1000, number)

    async def bulk(pool: Embedder, number: int) -> Figures:
        return await rate(pool.embed, 1000, number)

    opening = partial(open_embedder, MODEL, threads=setup.threads)
    return {"concurrent": measuring(opening(), concurrent), "bulk": measuring(opening(), bulk)}


@workload("embed-query", seconds=8)
def query(setup: Setup) -> Contenders:
    """A query beside bulk embedding

    Twenty short queries, one after another, with and without a bulk call under way.
    """

    async def latency(bulk_texts: int, pool: Embedder, number: int) -> Figures:
        bulk = asyncio.create_task(pool.embed(mixed_texts(bulk_texts, number)))
        await asyncio.sleep(0.3)
        waits = []
        for index in range(20):
            began = perf_counter()
            await pool.embed(filler(8, index))
            waits.append(1000 * (perf_counter() - began))
        await cancel(bulk)
        return {"median wait, ms": median(waits), "longest wait, ms": max(waits)}

    opening = partial(open_embedder, MODEL, threads=setup.threads)
    return {
        "beside bulk": measuring(opening(), partial(latency, 1000)),
        "idle": measuring(opening(), partial(latency, 0)),
    }


@workload("shared-cores", seconds=40, goals=[Goal(_SHARES, at_least=80)])
def shared_cores(setup: Setup) -> Contenders:
    """A model and a pool on the same cores

    One stream and bulk embedding, each with every core. A figure is the speed together as a share of the
    speed alone, so the two add up to 100 if sharing costs nothing.
    """

    async def measure(ours: Peer, pool: Embedder, number: int) -> Figures:
        tokens_alone = (await streams(1, 128, ours, number))[RATE]
        texts_alone = (await rate(pool.embed, 256, number))[_RATE]
        tokens, texts, began = Trace(), 0, perf_counter()
        writing = asyncio.create_task(ours.chat(user(f"Story {number}: write about a fox."), 2000, tokens))
        while perf_counter() < began + 4:
            texts += len(await pool.embed(mixed_texts(256, number)))
        seconds = perf_counter() - began
        shares = {
            "stream, %": 100 * len(tokens.times) / seconds / tokens_alone,
            "pool, %": 100 * texts / seconds / texts_alone,
        }
        await cancel(writing)
        return {_SHARES: sum(shares.values()), **shares}

    @asynccontextmanager
    async def both(isolation: Literal["thread", "process"]) -> AsyncIterator[Round]:
        async with (
            open_ours(setup, isolation=isolation) as ours,
            open_embedder(MODEL, threads=setup.threads, isolation=isolation) as pool,
        ):
            yield partial(measure, ours, pool)

    return {"in processes": both("process"), "in threads": both("thread")}
