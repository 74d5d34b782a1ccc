import gc
import itertools
import sys
from contextvars import ContextVar
from dataclasses import dataclass

import anyio
import pytest

from llama_actors import (
    ActorCrashed,
    ActorStopped,
    ContextOverflow,
    InvalidConstraint,
    InvalidOutput,
    Message,
    ToolCall,
    open_model,
)
from llama_actors.testing import Script
from tests.support.driving import gather, open_tiny, until, until_idle

pytestmark = pytest.mark.anyio


@dataclass
class Invoice:
    total: int


def echo():
    """It repeats the last message, except that it calls the tool that follows an exclamation mark."""

    def reply(prompt):
        text = prompt.messages[-1].content
        return ToolCall(text[1:]) if text.startswith("!") else text

    return Script(reply)


async def slowly(prompts, then=anyio.lowlevel.checkpoint):
    for prompt in prompts:
        yield prompt
    await then()


async def collect(stream):
    async with stream as results:
        return [result async for result in results]


async def texts(stream):
    return [result.reply.text for result in await collect(stream)]


@pytest.mark.parametrize("wrap", [list, iter, slowly])
async def test_results_come_in_input_order_whenever_they_finish(wrap):
    prompts = [f"{index} " * (40 if index % 7 == 0 else 1) for index in range(50)]
    async with open_model(echo(), slots=2) as model:
        results = await collect(model.map(wrap(prompts)))
        assert await collect(model.map(wrap([]))) == []
    assert [(each.index, each.reply.text, each.error) for each in results] == [
        (index, prompt, None) for index, prompt in enumerate(prompts)
    ]


async def test_a_bad_prompt_fails_alone():
    good = '{"total": 7}'
    prompts = [good, 7, "x" * 999, [], '{"total": 1234567890123456}', [Message("user", good)]]
    async with open_model(echo(), context_size=256) as model:
        results = await collect(model.map(prompts, type=Invoice, max_tokens=14, on_error="return"))
    errors = [result.error and type(result.error) for result in results]
    assert errors == [None, TypeError, ContextOverflow, ValueError, InvalidOutput, None]
    assert [result.reply and result.reply.value for result in results] == [
        Invoice(7),
        *[None] * 4,
        Invoice(7),
    ]
    assert results[4].error.reply.text.startswith('{"total": 123')


async def test_a_prompt_whose_tool_raises_fails_alone_and_every_prompt_has_the_tools():
    user = ContextVar("user")
    user.set("alice")

    def who():
        return user.get()

    def broken():
        raise KeyError("order")

    async with open_model(echo()) as model:
        stream = model.map(["!who", "!broken", "!who"], tools=iter([who, broken]), on_error="return")
        first, second, third = await collect(stream)
    assert (first.reply.text, type(second.error), third.reply.text) == ("alice", KeyError, "alice")


async def test_a_prompt_that_crashes_the_model_fails_alone():
    (script := echo()).crash(times=3)
    async with open_model(script, slots=1, max_queue=0) as model:
        first, second = await collect(model.map(["a", "b"], on_error="return"))
    assert (type(first.error), second.reply.text) == (ActorCrashed, "b")


async def test_by_default_a_bad_prompt_ends_the_map_in_its_place_and_cancels_the_rest():
    async def wait():
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    started, cancelled = anyio.Event(), anyio.Event()
    async with open_model(echo()) as model, model.map(["a", 7, "!wait"], tools=[wait]) as results:
        assert (await anext(results)).reply.text == "a"
        await started.wait()
        with pytest.raises(TypeError, match=r"not int\n.*index 1"):
            await anext(results)
        await cancelled.wait()
        assert await anext(results, None) is None


async def test_the_sources_error_comes_after_the_results_before_it():
    prompts = (str(1 // number) for number in (1, 2, 0, 3))
    async with open_model(echo()) as model, model.map(prompts, on_error="return") as results:
        assert [(await anext(results)).reply.text for _ in range(2)] == ["1", "0"]
        with pytest.raises(ZeroDivisionError):
            await anext(results)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"max_token": 3}, TypeError, "did you mean 'max_tokens'"),
        ({"on_error": "skip"}, ValueError, "on_error"),
        ({"type": complex}, InvalidConstraint, "complex"),
        ({"regex": "("}, InvalidConstraint, "regex"),
        ({"thinking": True}, ValueError, "cannot switch thinking on"),
    ],
)
async def test_bad_options_end_the_map_before_a_prompt_is_read(dense, options, error, cause):
    prompts = iter(["a", "b"])
    async with open_tiny(dense) as model:
        with pytest.raises(error, match=cause):
            await collect(model.map(prompts, **{"on_error": "return"} | options))
    assert list(prompts) == ["a", "b"]


async def test_a_map_needs_its_block_and_more_than_one_string():
    async with open_model(echo()) as model:
        with pytest.raises(RuntimeError, match=r"async with model\.map"):
            await anext(model.map(["a"]))
        for prompts in ("abc", {"role": "user", "content": "a"}, {"a", "b"}, None):
            with pytest.raises(TypeError, match="prompts must be"):
                model.map(prompts)


@pytest.mark.parametrize("source", [lambda: itertools.repeat("a"), lambda: slowly("a", anyio.sleep_forever)])
async def test_closing_the_model_ends_the_map_even_if_its_source_is_waiting(source):
    async def read():
        with pytest.raises(ActorStopped):  # noqa: PT012
            async with model.map(source(), on_error="return") as results:
                async for result in results:
                    errors.append(result.error)

    errors = []
    async with anyio.create_task_group() as group, open_model(echo()) as model:
        group.start_soon(read)
        await until(lambda: errors)
    assert set(errors) == {None}


async def test_draining_finishes_the_prompts_that_have_begun_and_reads_no_more():
    (script := echo()).stall()
    async with open_model(script, slots=1) as model, model.map(itertools.repeat("a")) as results:
        await until(lambda: len(script.prompts) == 2)
        await gather(model.drain(60), anyio.to_thread.run_sync(script.resume))
        assert [(await anext(results)).reply.text for _ in script.prompts] == ["a"] * len(script.prompts)
        with pytest.raises(ActorStopped, match="draining"):
            await anext(results)


@pytest.mark.parametrize("max_queue", [0, 1, 4])
async def test_maps_are_never_refused_for_the_queue(max_queue):
    prompts = [str(index) for index in range(30)]
    async with open_model(echo(), slots=2, max_queue=max_queue) as model:
        assert await gather(*(texts(model.map(prompts)) for _ in range(3))) == [prompts] * 3


async def test_a_map_fills_the_slots_and_leaves_half_of_the_queue_to_others():
    (script := echo()).stall()
    async with open_model(script, slots=4, max_queue=2) as model, model.map(itertools.repeat("a")):
        await until(lambda: len(script.prompts) == 5)
        async with model.stream("other") as stream:
            script.resume()
            assert [event async for event in stream][-1].reply.text == "other"


async def test_a_slow_prompt_holds_up_others_only_once_they_are_far_ahead_and_a_timeout_loses_nothing():
    async def wait():
        await released.wait()
        return "late"

    released, read = anyio.Event(), itertools.count()
    prompts = ("!wait" if index == 0 else "a" for index in read)
    async with open_model(script := echo(), slots=2) as model, model.map(prompts, tools=[wait]) as results:
        await until(lambda: len(script.prompts) == 32)
        await until_idle(model)
        with anyio.move_on_after(0.01):
            await anext(results)
        assert next(read) == 32
        released.set()
        result = await anext(results)
    assert (result.index, result.reply.text) == (0, "late")


async def test_leaving_the_block_cancels_its_requests_and_reads_no_more():
    (script := Script("long " * 100)).stall(after_tokens=2)
    read = itertools.count()
    async with open_model(script, slots=2) as model:
        async with model.map(str(index) for index in read) as results:
            await until(lambda: len(script.prompts) == 4)
        script.resume()
        await until_idle(model)
        assert model.stats().completion_tokens < 500
        assert (next(read), await anext(results, None)) == (4, None)


async def test_a_source_may_wait_for_the_results_of_its_own_prompts():
    send, receive = anyio.create_memory_object_stream(1)
    async with send, receive, open_model(echo()) as model, model.map(receive) as results:
        text = "a"
        for _ in range(3):
            await send.send(text + "a")
            text = (await anext(results)).reply.text
    assert text == "aaaa"


async def test_a_generator_may_yield_inside_the_block():
    async def replies():
        async with model.map(itertools.repeat("a")) as results:
            async for result in results:
                yield result.reply.text

    async with open_model(echo()) as model:
        [first] = await gather(anext(generator := replies()))  # It is entered and left in different tasks.
        await generator.aclose()
        await until_idle(model)
    assert first == "a"


async def test_equal_prompts_are_sampled_afresh_unless_a_seed_is_given(dense):
    options = {"max_tokens": 8, "temperature": 100, "top_k": 0, "min_p": 0}
    async with open_tiny(dense, slots=1) as model:
        assert len(set(await texts(model.map(["a"] * 4, **options)))) > 1
        assert len(set(await texts(model.map(["a"] * 4, seed=7, **options)))) == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.soak
async def test_memory_is_flat_from_five_hundred_prompts_to_three_thousand(dense):
    async def prompts():
        for index in range(3001):
            if index in (500, 3000):  # Nothing is under way while the objects are counted.
                await until(lambda index=index: answered == index)
                gc.collect()
                blocks.append(sys.getallocatedblocks())
            yield None if index % 10 == 0 else "a"

    answered, blocks = 0, []
    async with open_tiny(dense) as model, model.map(prompts(), max_tokens=1, on_error="return") as results:
        async for result in results:
            answered = result.index + 1
    assert blocks[1] - blocks[0] < 1000  # One object kept for each prompt would be 2,500.
