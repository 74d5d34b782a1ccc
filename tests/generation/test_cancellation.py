import asyncio
import gc
import random

import anyio
import pytest

from llama_actors import MTP, ActorStopped, Done, Overloaded
from tests.support.driving import (
    GREEDY,
    assert_same,
    drain,
    fresh,
    gather,
    open_tiny,
    outcome,
    read,
    until,
    until_idle,
)
from tests.support.gate import gate
from tests.support.tiny import words


@pytest.mark.anyio
@pytest.mark.parametrize(("kind", "speculation"), [("dense", "off"), ("hybrid", "off"), ("hybrid", MTP())])
async def test_asking_again_at_once_gives_the_undisturbed_text(request, kind, speculation):
    path = request.getfixturevalue(kind)
    expected = await fresh(path, words(9), max_tokens=8)
    async with open_tiny(path, slots=1, speculation=speculation) as model:
        for _ in range(50):
            async with model.stream(words(9), max_tokens=400, **GREEDY) as stream:
                await read(stream, 3)
            assert_same(await model.generate(words(9), max_tokens=8, **GREEDY), expected)
        assert model.stats().restarts == 0


@pytest.mark.anyio
@pytest.mark.parametrize("slots", [1, 2])
async def test_cancelling_one_request_leaves_the_other_unchanged(dense, slots):
    expected = await fresh(dense, words(5), max_tokens=50)
    async with open_tiny(dense, slots=slots) as model:
        with gate(after=5) as held:
            async with model.stream(words(5), max_tokens=50, **GREEDY) as a, model.stream(words(30, 1)) as b:
                await held.reached()
                b.cancel()
                held.open()
                assert (await drain(b))[1].finish_reason == "cancelled"
                assert_same((await drain(a))[1], expected)
        if slots == 1:
            assert model.stats().prefilled_tokens == expected.usage.prompt_tokens


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("steps", "prompt_tokens", "produces"), [(0, 5, False), (2, 500, False), (6, 5, True)]
)
async def test_a_reader_gets_done_when_another_task_cancels(dense, steps, prompt_tokens, produces):
    async def cancel():
        await held.reached()
        stream.cancel()
        stream.cancel()
        held.open()

    async with open_tiny(dense) as model:
        with gate(after=steps) as held:
            async with model.stream(words(prompt_tokens)) as stream:
                (pieces, reply), _ = await gather(drain(stream), cancel())
        assert (reply.finish_reason, reply.text, bool(pieces)) == ("cancelled", "".join(pieces), produces)
        assert [event async for event in stream] == []
        assert model.stats().active == 0


@pytest.mark.anyio
async def test_a_stream_cancelled_before_it_starts_computes_nothing(dense):
    async with open_tiny(dense) as model:
        stream = model.stream("hello")
        stream.cancel()
        async with stream:
            assert (await drain(stream))[1].finish_reason == "cancelled"
        assert model.stats().prefilled_tokens == 0


@pytest.mark.anyio
async def test_a_timeout_on_one_read_loses_nothing(dense):
    expected = await fresh(dense, words(5), max_tokens=20)
    async with open_tiny(dense) as model:
        with gate() as held:
            async with model.stream(words(5), max_tokens=20, **GREEDY) as stream:
                with anyio.move_on_after(0.01):
                    await anext(stream)
                held.open()
                assert "".join((await drain(stream))[0]) == expected.text


@pytest.mark.anyio
async def test_an_abandoned_stream_is_cancelled(dense):
    async with open_tiny(dense) as model:
        with gate(after=6):
            async for _ in model.stream(words(5), **GREEDY):
                break
            gc.collect()
            await anyio.wait_all_tasks_blocked()
        await until(lambda: model.stats().results)
        assert model.stats().results == {"cancelled": 1}
        assert model.stats().completion_tokens <= 7


@pytest.mark.anyio
async def test_a_storm_of_cancels_leaves_nothing_running(dense):
    rng = random.Random(0)

    async def impatient(number):
        with anyio.move_on_after(rng.uniform(0, 0.05)):
            match number % 3:
                case 0:
                    await model.generate(words(20, number))
                case 1:
                    async with model.stream(words(20, number)) as stream:
                        await drain(stream)
                case 2:
                    await drain(model.stream(words(20, number)))

    async with open_tiny(dense) as model:
        for wave in range(0, 500, 20):
            await gather(*map(impatient, range(wave, wave + 20)))
        gc.collect()
        await until_idle(model)
        earlier_tokens = model.stats().completion_tokens
        await model.generate(words(5), max_tokens=20, **GREEDY)
        assert (model.stats().completion_tokens - earlier_tokens, model.stats().restarts) == (20, 0)


@pytest.mark.asyncio
@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_native_asyncio_cancellation_frees_the_slot(dense, how):
    async def generate():
        async with asyncio.timeout(0.02 if how == "timeout" else None):
            await model.generate(words(5))

    async with open_tiny(dense, slots=1) as model:
        with gate(after=3) as held:
            task = asyncio.create_task(generate())
            if how == "cancel":
                await held.reached()
                task.cancel()
            with pytest.raises(TimeoutError if how == "timeout" else asyncio.CancelledError):
                await task
        await until_idle(model)
        assert model.stats().completion_tokens <= 4
        assert (await model.generate("again", max_tokens=2)).finish_reason == "length"


@pytest.mark.anyio
async def test_shutdown_fails_running_and_queued_requests_with_their_partial_replies(dense):
    async with open_tiny(dense, slots=1, context_size=8000, cache_size=8000) as model:
        running, queued = await model.stream(words(5)).__aenter__(), await model.stream(words(6)).__aenter__()
        text = await read(running, 3)
    for stream in (running, queued):
        error = await outcome(drain(stream))
        assert isinstance(error, ActorStopped)
        assert error.reply.text.startswith(text if stream is running else "")
    with pytest.raises(ActorStopped):
        await model.generate("too late")


@pytest.mark.anyio
async def test_a_full_queue_refuses_at_once_and_a_cancel_makes_room(dense):
    async with open_tiny(dense, slots=1, max_queue=1) as model:
        with gate() as held:
            async with model.stream("a", max_tokens=2), model.stream("b") as waiting:
                with pytest.raises(Overloaded, match="max_queue=1"):
                    await model.generate("c")
                await until(lambda: (model.stats().active, model.stats().queued) == (1, 1))
                waiting.cancel()
                async with model.stream("d", max_tokens=1) as accepted:
                    held.open()
                    assert isinstance([event async for event in accepted][-1], Done)


@pytest.mark.anyio
async def test_an_abandoned_stream_gives_up_its_place_in_a_full_queue(dense):
    async with open_tiny(dense, slots=1, max_queue=1) as model:
        with gate() as held:
            async with model.stream("a", max_tokens=2):
                await model.stream("dropped").__aenter__()
                gc.collect()
                async with model.stream("c", max_tokens=1) as accepted:
                    held.open()
                    assert (await drain(accepted))[1].finish_reason == "length"
