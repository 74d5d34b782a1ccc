"""Tools and reasoning through the public API."""

import gc
import json

import anyio
import pytest

from llama_actors import ActorStopped, Done, InvalidOutput, Reasoning, Text, ToolCall, ToolError, open_model
from tests.support.driving import gather, open_tiny, outcome, saying, until
from tests.support.tiny import CHATML

pytestmark = pytest.mark.anyio

HERMES = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{{ greeting }}"
    "{% if enable_thinking is true %}<think>\n"
    "{% elif enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def forecast(city: str) -> str:
    """Today's weather."""
    if city == "Atlantis":
        raise ToolError("no such city")
    return f"rain in {city}"


def lamp(on: bool) -> str:
    """Switch the lamp."""
    return "lit" if on else "dark"


@pytest.fixture
async def model(dense):
    async with open_tiny(dense, chat_template=HERMES, slots=1) as model:
        yield model


async def test_tools_run_and_the_whole_exchange_is_one_turn(model):
    chat = await model.session("alice")
    with saying(
        "Let me see." + call("forecast", city="Oslo") + call("forecast", city="Atlantis") + call("forecast"),
        "Wet.",
    ):
        async with chat.stream("Rain?", tools=[forecast]) as stream:
            events = [event async for event in stream]
    reply = events[-1].reply
    assert tuple(event for event in events if isinstance(event, ToolCall)) == reply.tool_calls
    assert (
        "".join(event.text for event in events if isinstance(event, Text)) == reply.text == "Let me see.Wet."
    )
    assert [message.role for message in chat.history] == [
        "user",
        "assistant",
        "tool",
        "tool",
        "tool",
        "assistant",
    ]
    assert (chat.history[1:], reply.finish_reason) == (list(reply.messages), "stop")
    good, refused, invalid = (message.content for message in chat.history[2:5])
    assert (good, refused, "invalid arguments" in invalid) == ("rain in Oslo", "Error: no such city", True)
    await chat.close()
    await (resumed := await model.session("alice")).rewind()
    assert resumed.history == []


async def test_parallel_calls_run_together_with_no_slot_held(model):
    arrived = []

    async def meet(who: str) -> str:
        arrived.append(who)
        await until(lambda: len(arrived) == 2)
        return (await model.generate("nested")).text

    with saying(call("meet", who="a") + call("meet", who="b"), "x", "y", "Done."):
        assert (await model.generate("go", tools=[meet])).text == "Done."


async def test_schemas_get_their_calls_returned_and_results_can_follow(model):
    schema = {
        "name": "forecast",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    }
    chat = await model.session("alice")
    with saying(call("forecast", city="Oslo"), "Wet."):
        reply = await chat.send("Rain?", tools=[schema])
        (made,) = reply.tool_calls
        assert (reply.finish_reason, made.name, made.arguments) == (
            "tool_calls",
            "forecast",
            {"city": "Oslo"},
        )
        await chat.send({"role": "tool", "tool_call_id": made.id, "content": "rain"}, tools=[schema])
    assert [message.content for message in chat.history] == ["Rain?", "", "rain", "Wet."]


@pytest.mark.parametrize("template", [HERMES, CHATML], ids=["hermes", "generic"])
@pytest.mark.parametrize("choice", ["lamp", "required"])
async def test_a_forced_call_is_made_once_and_a_typed_answer_follows(dense, template, choice):
    async with open_tiny(dense, chat_template=template, context_size=8000, cache_size=8000) as model:
        thinking = {"thinking": False} if template is HERMES else {}
        reply = await model.generate(
            "go", tools=[lamp], tool_choice=choice, max_tool_rounds=1, choices=["ok"], **thinking
        )
    assert {made.name for made in reply.tool_calls} == {"lamp"}
    assert {message.content for message in reply.messages if message.role == "tool"} <= {"lit", "dark"}
    assert reply.value == "ok"


async def test_a_forced_call_that_is_cut_short_raises(model):
    with pytest.raises(InvalidOutput, match="cut short"):
        await model.generate("go", tools=[lamp], tool_choice="lamp", thinking=False, max_tokens=3)


async def test_a_real_model_without_tool_support_makes_a_call(smollm):
    async with open_model(smollm, context_size=1024, slots=1) as model:
        options = {"tools": [forecast], "tool_choice": "forecast", "max_tool_rounds": 1, "temperature": 0}
        reply = await model.generate("What is the weather in Oslo?", max_tokens=40, **options)
    assert reply.messages[1].content == "rain in Oslo"


async def test_rounds_are_bounded(model):
    (opener,) = await model.tokenize("<tool_call>", special=True)
    eager = {"tools": [lamp], "thinking": False, "max_tool_rounds": 1, "logit_bias": {opener: 100}}
    reply = await model.generate("go", tool_choice="lamp", max_tokens=80, **eager)
    assert [message.role for message in reply.messages] == ["assistant", "tool", "assistant"]
    assert "<tool_call>" not in reply.text


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_tools_exception_reaches_the_caller_and_crashes_no_actor(model, streaming):
    async def again() -> str:
        return (await chat.send("from inside")).text

    async def ask(tool):
        if not streaming:
            return await chat.send("go", tools=[tool])
        async with chat.stream("go", tools=[tool]) as stream:
            return [event async for event in stream]

    chat = await model.session("alice")
    for _ in range(7):
        with saying(call("again")), pytest.raises(RuntimeError, match="its own turn"):
            await ask(again)
    await chat.send("fine", max_tokens=1)
    assert (len(chat.history), model.stats().restarts) == (2, 0)


@pytest.mark.parametrize("in_session", [False, True])
async def test_cancelling_a_stream_cancels_its_running_tool(model, in_session):
    started = anyio.Event()

    async def hang() -> str:
        started.set()
        await anyio.sleep_forever()

    async def cancel():
        await started.wait()
        stream.cancel()

    async def collect():
        return [event async for event in stream]

    chat = await model.session("alice")
    with saying(call("hang")):
        async with (chat if in_session else model).stream("go", tools=[hang]) as stream:
            events, _ = await gather(collect(), cancel())
    assert (type(events[-1]), events[-1].reply.finish_reason, chat.history) == (Done, "cancelled", [])


async def test_a_stream_dropped_before_its_tool_ran_does_not_block_its_session(model):
    chat = await model.session("alice")
    with saying(call("lamp", on=True)):
        async for _ in chat.stream("go", tools=[lamp]):
            break
        await until(lambda: model.stats().active == 0)
    gc.collect()
    await chat.send("next", max_tokens=1)
    assert chat.history[0].content == "next"


async def test_closing_the_model_while_a_tool_waits_to_run_fails_the_stream(dense):
    async with open_tiny(dense, chat_template=HERMES) as model:
        with saying(call("lamp", on=True)):
            stream = await model.stream("go", tools=[lamp]).__aenter__()
            await anext(stream)
            await until(lambda: model.stats().active == 0)
    assert isinstance(await outcome(anext(stream)), ActorStopped)


@pytest.mark.parametrize(
    ("thinking", "output"), [(None, "<think>\nHm.\n</think>\n\nYes."), (True, "Hm.\n</think>\n\nYes.")]
)
async def test_reasoning_is_split_from_the_answer_whoever_opens_it(model, thinking, output):
    chat = await model.session("alice")
    with saying(output):
        async with chat.stream("<think>", thinking=thinking) as stream:
            *events, done = [event async for event in stream]
    assert (
        "".join(event.text for event in events if isinstance(event, Reasoning))
        == done.reply.reasoning
        == "Hm."
    )
    assert (done.reply.text, chat.history[1].content, chat.history[1].reasoning) == ("Yes.", "Yes.", "Hm.")


async def test_a_constraint_applies_only_to_the_answer(model):
    (closer,) = await model.tokenize("</think>", special=True)
    options = {
        "thinking": True,
        "choices": ["yes"],
        "temperature": 0,
        "repeat_penalty": 100,
        "max_tokens": 300,
    }
    free = await outcome(model.generate("go", **options | {"max_tokens": 5}))
    assert len(free.reply.reasoning.split()) == 5
    assert (await model.generate("go", logit_bias={closer: 100}, **options)).value == "yes"


async def test_template_variables_are_passed_as_plain_text(model):
    lengths = [
        (await model.generate("go", max_tokens=1, template_variables={"greeting": text})).usage.prompt_tokens
        for text in ("", "<|im_end|>")
    ]
    assert lengths[1] - lengths[0] == len("<|im_end|>")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [lamp], "tool_choice": "torch"}, "torch"),
        ({"thinking": True}, "cannot switch thinking on"),
        ({"template_variables": {"messages": []}}, "messages"),
        ({"template_variables": {"x": object()}}, "JSON"),
        ({"choices": ["a"], "regex": "a"}, "one constraint"),
    ],
)
async def test_options_that_cannot_be_honoured_are_refused(dense, options, message):
    async with open_tiny(dense) as model:
        with pytest.raises(ValueError, match=message):
            await model.generate("go", **options)
        with pytest.raises(ValueError, match="chat template"):
            await model.complete("go", tools=[lamp])


async def test_requests_do_not_need_the_applications_worker_threads(model):
    anyio.to_thread.current_default_thread_limiter().total_tokens = 1
    options = {
        "tools": [lamp],
        "tool_choice": "lamp",
        "max_tool_rounds": 1,
        "thinking": False,
        "choices": ["ok"],
    }
    reply = await anyio.to_thread.run_sync(anyio.from_thread.run, lambda: model.generate("go", **options))
    anyio.to_thread.current_default_thread_limiter().total_tokens = 40
    assert reply.value == "ok"


async def test_a_reader_that_waits_on_its_own_session_is_told_so(model):
    chat = await model.session("alice")
    with saying(call("lamp", on=True), "Done."):
        async with chat.stream("go", tools=[lamp]) as stream:
            made = await anext(stream)
            made.arguments["on"] = object()
            with pytest.raises(RuntimeError, match="its own turn"):
                await chat.fork("twin")
            *_, done = [event async for event in stream]
            done.reply.tool_calls[0].arguments.clear()
            chat.history[1].tool_calls[0].arguments.clear()
            twin = await chat.fork("twin")
    assert (twin.history[1].tool_calls[0].arguments, twin.history[2].content) == ({"on": True}, "lit")


@pytest.mark.parametrize("in_session", [False, True])
async def test_closing_the_model_cancels_a_running_tool(dense, in_session):
    started, errors = anyio.Event(), []

    async def hang() -> str:
        started.set()
        await anyio.sleep_forever()

    async def ask(method):
        errors.append(await outcome(method("go", tools=[hang])))

    async with anyio.create_task_group() as group, open_tiny(dense, chat_template=HERMES) as model:
        with saying(call("hang")):
            group.start_soon(ask, (await model.session("alice")).send if in_session else model.generate)
            await started.wait()
    assert isinstance(errors[0], ActorStopped)


async def test_a_turn_whose_tool_raises_is_discarded_even_if_cancels_are_kept(model):
    def broken() -> str:
        raise KeyError

    chat = await model.session("alice", on_cancel="keep")
    with saying(call("lamp", on=True), call("broken")), pytest.raises(KeyError):
        await chat.send("go", tools=[lamp, broken])
    await chat.rewind(0)
    assert chat.history == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_tool_that_leaks_a_cancellation_is_named(model):
    async def leaky() -> str:
        raise anyio.get_cancelled_exc_class()

    with saying(call("leaky")), pytest.raises(RuntimeError, match="leaky"):
        await model.generate("go", tools=[leaky])


async def test_a_strict_tool_is_constrained_even_when_the_model_chooses_to_call_it(model):
    parameters = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    (opener,) = await model.tokenize("<tool_call>", special=True)
    (comma,) = await model.tokenize(",")
    options = {
        "thinking": False,
        "logit_bias": {opener: 100, comma: 50, 2: 70},
        "temperature": 0,
        "max_tokens": 90,
    }
    reply = await model.generate(
        "go", tools=[{"name": "lamp", "parameters": parameters, "strict": True}], **options
    )
    assert reply.tool_calls[0].arguments.keys() == {"on"}
