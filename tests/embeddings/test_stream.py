import itertools
import sys

import anyio
import numpy as np
import pytest

from llama_actors import ActorCrashed, ActorStopped, InvalidOutput, TextOverflow, open_embedder
from tests.embeddings.encoders import mixed_texts, until
from tests.support import tiny

pytestmark = pytest.mark.anyio


async def slowly(texts, then=anyio.lowlevel.checkpoint):
    for text in texts:
        yield text
    await then()


@pytest.mark.parametrize("wrap", [iter, slowly])
async def test_chunks_come_in_order_with_their_progress(encoder, wrap):
    texts = mixed_texts(25, longest=10)
    texts[12] = "babe " * 600
    async with open_embedder(encoder, workers=2, overflow="truncate") as pool:
        async with pool.stream(wrap(texts), chunk_size=10) as stream:
            chunks, done = zip(*[(chunk, stream.done) async for chunk in stream], strict=True)
        assert sum(chunk.tokens for chunk in chunks) == pool.stats().tokens
        expected = await pool.embed(texts)
    assert done == (10, 20, 25)
    assert [(chunk.start, chunk.truncated) for chunk in chunks] == [(0, ()), (10, (12,)), (20, ())]
    assert [text for chunk in chunks for text in chunk.texts] == texts
    np.testing.assert_allclose(np.vstack([chunk.vectors for chunk in chunks]), expected, atol=2e-3)


async def test_an_endless_source_is_read_only_two_chunks_ahead(encoder):
    read = itertools.count()
    async with open_embedder(encoder) as pool:
        async with pool.stream(("babe" for _ in read), chunk_size=10) as stream:
            await anext(stream)
            await until(lambda: pool.stats().texts == 30)
            await anyio.wait_all_tasks_blocked()
        assert [chunk async for chunk in stream] == []
    assert next(read) == 30


async def test_leaving_the_block_drops_queued_work(encoder, bench):
    async with open_embedder(encoder, batch_size=16) as pool:
        async with pool.stream(itertools.repeat("hold")):
            await until(lambda: pool.stats().queued > 256)
        assert pool.stats().queued == 0
        bench.released.set()


async def test_a_cancelled_wait_loses_no_chunk(encoder, bench):
    async with open_embedder(encoder) as pool, pool.stream(["hold", "babe"], chunk_size=1) as stream:
        with anyio.move_on_after(0.05):
            await anext(stream)
        bench.released.set()
        assert [chunk.texts async for chunk in stream] == [["hold"], ["babe"]]


async def test_a_source_that_pauses_holds_back_nothing_and_closing_wakes_its_reader(encoder):
    async def wait_for_more():
        async with pool.stream(slowly(["babe"], anyio.sleep_forever), chunk_size=1) as stream:
            seen.append(await anext(stream))
            with pytest.raises(ActorStopped):
                await anext(stream)

    seen = []
    async with anyio.create_task_group() as group, open_embedder(encoder) as pool:
        group.start_soon(wait_for_more)
        await until(lambda: seen)
    assert seen[0].texts == ["babe"]


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: "babe " * 600, TextOverflow, "text 4 has 602"),
        (lambda: 7, TypeError, "text 4 must be a str"),
    ],
)
async def test_a_fault_comes_after_the_chunks_before_it(encoder, last, error, message):
    source = ("babe" if index < 4 else last() for index in range(9))
    async with open_embedder(encoder) as pool, pool.stream(source, chunk_size=2) as stream:
        assert [(await anext(stream)).start for _ in range(2)] == [0, 2]
        with pytest.raises(error, match=message):
            await anext(stream)
        assert await anext(stream, None) is None


async def test_a_stream_needs_its_block_and_more_than_one_string(encoder):
    async with open_embedder(encoder) as pool:
        with pytest.raises(RuntimeError, match="async with"):
            await anext(pool.stream(["babe"]))
        with pytest.raises(TypeError, match="not str"):
            pool.stream("babe")
        with pytest.raises(ValueError, match="chunk_size"):
            pool.stream([], chunk_size=0)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.soak
async def test_memory_is_flat_from_ten_thousand_texts_to_a_hundred_thousand(encoder):
    texts = (f"{word} {index}" for index, word in zip(range(100_000), itertools.cycle(tiny.WORDS)))
    async with open_embedder(encoder, threads=1) as pool, pool.stream(texts, chunk_size=250) as stream:
        blocks = {chunk.start + 250: sys.getallocatedblocks() async for chunk in stream}
    assert blocks[100_000] - blocks[10_000] < 5000  # One object kept for each text would be 90,000.


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_source_that_leaks_a_cancellation_fails_its_stream_alone(encoder):
    async def leaky():
        yield "babe"
        raise anyio.get_cancelled_exc_class()

    async with open_embedder(encoder) as pool:
        async with pool.stream(leaky()) as stream:
            with pytest.raises(RuntimeError, match="cancellation"):
                await anext(stream)
        assert len(await pool.embed(["babe"])) == 1


async def test_with_errors_returned_each_bad_text_fails_alone_and_keeps_its_row(encoder, bench):
    texts = ["babe", 7, "babe " * 600, "bibe", "\ud800", None, "raise", "bobe", "babe nan"]
    async with open_embedder(encoder, max_restarts=1) as pool:
        async with pool.stream(texts, chunk_size=3, on_error="return") as stream:
            chunks = [chunk async for chunk in stream]
        expected = np.zeros((9, pool.info.dimensions))
        expected[[0, 3, 7]] = await pool.embed(["babe", "bibe", "bobe"])
    assert [[(index, type(error)) for index, error in chunk.errors.items()] for chunk in chunks] == [
        [(1, TypeError), (2, TextOverflow)],
        [(4, ValueError), (5, TypeError)],
        [(6, ActorCrashed), (8, InvalidOutput)],
    ]
    assert ([text for chunk in chunks for text in chunk.texts], stream.done) == (texts, 9)
    np.testing.assert_allclose(np.vstack([chunk.vectors for chunk in chunks]), expected, atol=2e-3)


async def test_with_errors_returned_a_chunk_may_fail_whole_and_the_sources_error_still_ends_it(encoder):
    source = (1 // number for number in (1, 2, 0))
    async with open_embedder(encoder) as pool, pool.stream(source, chunk_size=2, on_error="return") as stream:
        chunk = await anext(stream)
        assert (list(chunk.errors), chunk.tokens, chunk.vectors.any()) == ([0, 1], 0, False)
        with pytest.raises(ZeroDivisionError):
            await anext(stream)
        with pytest.raises(ValueError, match="on_error"):
            pool.stream([], on_error="skip")
