"""Turn-taking, cancellation and crashes. The `bench` fixture makes some words stall or fail a worker."""

import asyncio
import os
import signal
import threading

import anyio
import numpy as np
import pytest

from llama_actors import ActorCrashed, ActorStopped, TooManyRestarts, _native, open_embedder
from tests.embeddings.encoders import mixed_texts, token, until

BULK = ["hold " * 14] * 50


async def settle(outcomes, name, call):
    try:
        outcomes[name] = await call
    except (ActorCrashed, ActorStopped) as error:
        outcomes[name] = error


@pytest.mark.anyio
async def test_a_query_waits_for_one_batch_of_bulk_work(encoder, bench):
    async with open_embedder(encoder, workers=1, batch_size=32) as pool, anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(pool.embed, BULK)
        await until(lambda: pool.stats().queued == 148)
        group.start_soon(pool.embed, "babe")
        await until(lambda: pool.stats().queued == 149)
        bench.released.set()
    assert bench.batches[1] == [[2, token("babe"), 3]]


@pytest.mark.anyio
async def test_a_lone_batch_has_every_thread_to_itself_and_bulk_work_divides_them(encoder, bench):
    async with open_embedder(encoder, threads=2, batch_size=32) as pool, anyio.create_task_group() as group:
        group.start_soon(pool.embed, "hold")
        await until(lambda: bench.batches)
        group.start_soon(pool.embed, BULK[:4])
        await until(lambda: pool.stats().queued == 4)
        bench.released.set()
    assert (pool.info.workers, bench.threads) == (2, [2, 1, 1])


@pytest.mark.anyio
async def test_cancelling_drops_queued_work(encoder, bench):
    async with open_embedder(encoder, workers=1, batch_size=32) as pool:
        async with anyio.create_task_group() as group:
            group.start_soon(pool.embed, BULK)
            await until(lambda: pool.stats().active)
            group.cancel_scope.cancel()
        assert pool.stats().queued == 0
        bench.released.set()
        await pool.embed("babe")
    assert len(bench.batches) == 2


@pytest.mark.asyncio
async def test_a_native_cancel_drops_queued_work_too(encoder, bench):
    async with open_embedder(encoder, batch_size=32) as pool:
        task = asyncio.create_task(pool.embed(BULK))
        await until(lambda: pool.stats().active)
        task.cancel()
        await asyncio.wait([task])
        assert pool.stats().queued == 0
        bench.released.set()


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("word", "count", "options"),
    [
        ("raise", 80, {}),
        ("abort", 4, {"isolation": "process"}),
    ],
)
async def test_only_a_guilty_texts_call_fails_and_the_search_is_free(encoder, bench, word, count, options):
    texts = mixed_texts(count, longest=3)
    outcomes = {}
    async with open_embedder(encoder, workers=2, max_restarts=1, **options) as pool:
        expected = await pool.embed(texts)
        for _ in range(1 if options else 3):
            async with anyio.create_task_group() as group:
                for index, text in enumerate(texts):
                    group.start_soon(settle, outcomes, index, pool.embed(text))
                    if index == count // 2:
                        group.start_soon(settle, outcomes, "guilty", pool.embed(["babe", word]))
            assert "text 1 crashes the worker" in str(outcomes["guilty"])
            np.testing.assert_allclose([outcomes[index] for index in range(count)], expected, atol=2e-3)
        assert pool.stats().restarts >= 2


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_text_that_hangs_its_worker_fails(encoder, bench):
    async with open_embedder(encoder, isolation="process", hang_seconds=2) as pool:
        with pytest.raises(ActorCrashed, match="made no progress"):
            await pool.embed("hang")


@pytest.mark.anyio
async def test_a_killed_worker_process_costs_its_callers_nothing(encoder):
    texts = mixed_texts(200)
    outcomes = {}
    async with open_embedder(encoder, isolation="process", workers=2) as pool:
        expected, pid = await pool.embed(texts), pool.stats().pid
        os.kill(pid, signal.SIGSTOP)
        async with anyio.create_task_group() as group:
            group.start_soon(settle, outcomes, "call", pool.embed(texts))
            await until(lambda: pool.stats().active)
            os.kill(pid, signal.SIGKILL)
        assert (pool.stats().restarts, pool.stats().pid == pid) == (1, False)
    np.testing.assert_allclose(outcomes["call"], expected, atol=1e-5)


@pytest.mark.anyio
async def test_a_pool_that_is_given_up_fails_its_callers(encoder, bench):
    async def use():
        async with open_embedder(encoder, max_restarts=0) as pool:
            with pytest.raises(ActorStopped):
                await pool.embed("raise")

    with pytest.raises(TooManyRestarts):
        await use()


@pytest.mark.anyio
async def test_closing_fails_waiting_calls_and_leaves_no_threads(encoder):
    outcomes = {}
    async with anyio.create_task_group() as group, open_embedder(encoder, workers=2) as pool:
        group.start_soon(settle, outcomes, "call", pool.embed(["babe " * 500] * 500))
        await until(lambda: pool.stats().active)
    assert isinstance(outcomes["call"], ActorStopped)
    assert not [thread for thread in threading.enumerate() if "embed-" in thread.name]


@pytest.mark.anyio
async def test_a_handle_refuses_a_forked_process(encoder, monkeypatch):
    async with open_embedder(encoder) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: -1)
            with pytest.raises(RuntimeError, match="forked"):
                await pool.embed("babe")


def test_the_native_layer_refuses_what_would_abort(encoder):
    model = _native.Model(bytes(encoder))
    settings = {"pooling": "mean", "context_size": 300, "batch_size": 7, "threads": 1}
    for name, value in {"pooling": "none", "context_size": 513, "batch_size": 0, "threads": 0}.items():
        with pytest.raises(ValueError, match=name):
            _native.Embedder(model, **settings | {name: value})
    embedder = _native.Embedder(model, **settings)
    del model
    for texts in ([], [[]], [[-1]], [[10**6]], [[2] * 301], [[2] * 300] * 2, [[2]] * 257):
        with pytest.raises(ValueError, match="must be from"):
            embedder.embed(texts)
    embedder.set_interrupted(True)
    assert embedder.embed([[2]]) is None
    embedder.set_interrupted(False)
    assert len(embedder.embed([[2, 3]] * 256)) == 256 * embedder.width * 4


def test_a_second_thread_cannot_enter_a_context(encoder):
    embedder = _native.Embedder(
        _native.Model(bytes(encoder)), pooling="mean", context_size=512, batch_size=2048, threads=1
    )
    refusals = []

    def hammer():
        for _ in range(500):
            try:
                embedder.embed([[2] * 512] * 4)
            except RuntimeError as error:
                refusals.append(str(error))
            if refusals:
                return

    other = threading.Thread(target=hammer)
    other.start()
    hammer()
    other.join()
    assert "another thread" in refusals[0]
