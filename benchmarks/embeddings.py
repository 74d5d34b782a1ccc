"""Embedding throughput, and a query's wait beside bulk work. These always use all-MiniLM-L6-v2."""

import asyncio
import json
import random
import sys
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.harness import Figures, Setup, compare, filler
from benchmarks.peers import LlamaServer, open_llama_server
from llama_actors import Embedder, open_embedder
from llama_actors.models import cache_root, resolve

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PIN = Path(__file__).parents[1] / "vendor/llama.cpp/pin"

Embed = Callable[[list[str]], Awaitable[Any]]


def mixed_texts(count: int, seed: int) -> list[str]:
    """Mostly sentences, with some paragraphs: a median of 20 words, and 250 at most."""
    draw = random.Random(seed)
    lengths = [min(1 + int(draw.lognormvariate(3, 0.8)), 250) for _ in range(count)]
    return [filler(length, (seed, index)) for index, length in enumerate(lengths)]


async def rate(embed: Embed, count: int, number: int) -> Figures:
    texts = mixed_texts(count, number)
    began = perf_counter()
    vectors = await embed(texts)
    seconds = perf_counter() - began
    assert len(vectors) == count
    return {"texts/s": count / seconds}


async def throughput(setup: Setup) -> None:
    """512 texts in one call. The peers keep their defaults, which for the server are the -1 and the 0."""
    setup = replace(setup, model=resolve(MODEL))
    async with (
        open_embedder(setup.model, threads=setup.threads) as pool,
        open_embedder(setup.model, threads=setup.threads, workers=setup.threads) as spread,
        open_llama_server(setup, embedding=True, n_parallel=-1, n_ctx=0) as server,
    ):
        contestants = {
            "llama_actors": pool.embed,
            "llama_actors, a worker for each thread": spread.embed,
            "llama-server": partial(_post, server),
            "llama-cpp-python": _llama_cpp_python(setup),
            "llama-cpp-python, flash_attn=True": _llama_cpp_python(setup, flash_attn=True),
        }
        for embed in contestants.values():
            await embed(mixed_texts(16, -1))
        await compare({name: partial(rate, embed, 512) for name, embed in contestants.items()}, setup.rounds)


async def small_calls(setup: Setup) -> None:
    """A thousand concurrent calls of one text, against one call of them all."""
    async with open_embedder(MODEL, threads=setup.threads) as pool:
        await pool.embed(mixed_texts(16, -1))
        contestants = {
            "concurrent": partial(rate, lambda texts: asyncio.gather(*map(pool.embed, texts)), 1000),
            "bulk": partial(rate, pool.embed, 1000),
        }
        await compare(contestants, setup.rounds)


async def query(setup: Setup) -> None:
    """Twenty short queries, one after another, with and without a bulk call under way."""

    async def latency(pool: Embedder, bulk_texts: int, number: int) -> Figures:
        bulk = asyncio.create_task(pool.embed(mixed_texts(bulk_texts, number)))
        await asyncio.sleep(0.3)
        waits = []
        for index in range(20):
            began = perf_counter()
            await pool.embed(filler(8, index))
            waits.append(1000 * (perf_counter() - began))
        bulk.cancel()
        await asyncio.wait([bulk])
        return {"median wait, ms": median(waits), "longest wait, ms": max(waits)}

    async with open_embedder(MODEL, threads=setup.threads) as pool:
        await compare(
            {"beside bulk": partial(latency, pool, 1000), "idle": partial(latency, pool, 0)}, setup.rounds
        )


async def _post(server: LlamaServer, texts: list[str]) -> Any:
    lines = [line async for line in server.post("/v1/embeddings", {"input": texts})]
    return json.loads(b"".join(lines))["data"]


def _llama_cpp_python(setup: Setup, **options: Any) -> Embed:
    """The llama.cpp that `make` builds is an installation of it, so the two share their kernels."""
    sys.path += map(str, (cache_root() / "build").glob(f"{PIN.read_text().strip()}-*"))
    from llama_cpp import Llama

    threads = {"n_threads": setup.threads, "n_threads_batch": setup.threads}
    model = Llama(str(setup.model), embedding=True, verbose=False, **threads, **options)
    return partial(asyncio.to_thread, model.embed, normalize=True)
