import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.serving import HELLO, chat, collect
from tests.support.driving import saying
from tests.support.tiny import byte_token, words

pytestmark = pytest.mark.anyio


def tool(name):
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema | {"required": ["on"]}}}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


async def whole(client, **fields):
    completion = await chat(client, **fields)
    return ChatCompletion.model_validate(completion.to_dict())


async def streamed(client, **fields):
    """As the client itself puts the chunks together."""
    request = {"model": "chat", "messages": HELLO, "stream_options": {"include_usage": True}} | fields
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in await collect(client.chat.completions.create(stream=True, **request)):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    return state.current_completion_snapshot


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


async def test_a_last_message_is_continued_when_asked_as_vllm_clients_ask(client):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    continued = await whole(client, messages=messages, extra_body=fields)
    opened = await whole(client, messages=HELLO)
    assert continued.usage.prompt_tokens == opened.usage.prompt_tokens + len("Well,")
    with pytest.raises(openai.BadRequestError, match="add_generation_prompt"):
        await whole(client, messages=messages, extra_body={"add_generation_prompt": False})


@both_ways
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 9, "seed": 3, "top_p": 0.9, "top_k": 500, "min_p": 0},
        {"temperature": 0, "presence_penalty": -40, "frequency_penalty": 1, "penalty_window": 8},
        {"temperature": 0, "repeat_penalty": 0.02},
        {"temperature": 0, "logit_bias": {byte_token(65): 100}},
        {"temperature": 0, "stop": ["e", "o"]},
        {"temperature": 0, "thinking": False, "regex": "[ab]{5}"},
        {"temperature": 0, "thinking": False, "choices": ["yes", "no"]},
        {"temperature": 0, "thinking": False, "grammar": 'root ::= "ok"'},
    ],
    ids=lambda options: [*options][-1],
)
async def test_a_reply_is_the_one_that_the_library_gives(client, model, ask, options):
    expected = await model.generate(HELLO, max_tokens=12, **options)
    completion = await ask(client, max_completion_tokens=12, extra_body=options)
    (choice,), usage = completion.choices, completion.usage
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert (usage.prompt_tokens, usage.total_tokens - usage.prompt_tokens) == (
        expected.usage.prompt_tokens,
        expected.usage.completion_tokens,
    )


async def test_a_stream_opens_with_the_role_and_has_usage_only_if_asked(client):
    plain = await collect(chat(client, max_tokens=3, stream=True))
    assert plain[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in plain] == [None] * 4 + ["length"]
    assert len({chunk.id for chunk in plain}) == 1
    assert not any(chunk.usage for chunk in plain)
    *_, last = await collect(chat(client, max_tokens=3, stream=True, stream_options={"include_usage": True}))
    assert (last.choices, last.usage.completion_tokens) == ([], 3)


async def test_cached_tokens_count_what_a_scope_reused(client):
    async def cached(scope):
        messages = [{"role": "user", "content": words(100, seed=77)}]
        completion = await chat(client, messages, max_tokens=1, extra_body={"cache_scope": scope})
        return completion.usage.prompt_tokens_details.cached_tokens

    assert (await cached("a"), await cached("a") >= 100, await cached("b")) == (0, True, 0)


@both_ways
async def test_text_arrives_exactly_with_the_logprobs_of_its_tokens(client, ask):
    text = "🦙\r\n\ndata: [DONE]\u2028\x85\0 end"
    with saying(text):  # The stop string holds back "end" until the end token comes.
        (choice,) = (await ask(client, logprobs=True, stop="ending")).choices
    assert choice.message.content == text
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == text.encode()


@both_ways
async def test_top_logprobs_are_the_librarys(client, model, ask):
    expected = await model.generate(HELLO, max_tokens=4, temperature=0, logprobs=3)
    (choice,) = (await ask(client, max_tokens=4, temperature=0, logprobs=True, top_logprobs=3)).choices
    assert [[other.logprob for other in entry.top_logprobs] for entry in choice.logprobs.content] == [
        pytest.approx([other.logprob for other in entry.alternatives], abs=5e-3)
        for entry in expected.logprobs
    ]


@both_ways
async def test_several_choices_differ_under_one_seed_and_share_their_prompt(client, ask):
    one, many = [await ask(client, n=n, seed=1, temperature=50, max_tokens=8) for n in (1, 6)]
    assert [choice.index for choice in many.choices] == list(range(6))
    assert len({choice.message.content for choice in many.choices}) == 6
    assert many.choices[0].message.content == one.choices[0].message.content
    assert many.usage.prompt_tokens == one.usage.prompt_tokens


class Lamp(pydantic.BaseModel):
    on: bool
    colour: Literal["red", "green"]


async def test_the_client_parses_a_reply_to_its_own_type(client):
    completion = await client.chat.completions.parse(
        model="chat", messages=HELLO, response_format=Lamp, reasoning_effort="none"
    )
    assert isinstance(completion.choices[0].message.parsed, Lamp)


@both_ways
async def test_json_that_is_cut_short_ends_with_length(client, ask):
    (choice,) = (
        await ask(client, response_format={"type": "json_object"}, max_tokens=1, reasoning_effort="none")
    ).choices
    assert (choice.message.content, choice.finish_reason) == ("{", "length")


@both_ways
@pytest.mark.parametrize(("parallel", "names"), [(True, ["lamp", "fan"]), (False, ["lamp"])])
async def test_tool_calls_are_returned_and_their_results_taken(client, ask, parallel, names):
    tools = [tool("lamp"), tool("fan")]
    with saying(call("lamp", on=True) + call("fan", on=True)):
        (choice,) = (await ask(client, tools=tools, parallel_tool_calls=parallel)).choices
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert [(made.function.name, json.loads(made.function.arguments)) for made in calls] == [
        (name, {"on": True}) for name in names
    ]
    results = [{"role": "tool", "tool_call_id": made.id, "content": "done"} for made in calls]
    after = await chat(client, [*HELLO, choice.message, *results], tools=tools, max_tokens=1)
    assert after.usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "function", "function": {"name": "fan"}}, "fan"),
        ({"type": "function", "function": {"name": "none"}}, "none"),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("lamp")]}}, "lamp"),
    ],
)
async def test_tool_choice_forces_its_call(client, choice, name):
    tools = [tool("lamp"), tool("fan"), tool("none")]
    completion = await chat(client, tools=tools, tool_choice=choice, reasoning_effort="none", max_tokens=300)
    assert {made.function.name for made in completion.choices[0].message.tool_calls} == {name}


@both_ways
async def test_reasoning_comes_apart_from_the_answer(client, ask):
    with saying("Hm.\n</think>\n\nYes."):
        completion = await ask(client, extra_body={"chat_template_kwargs": {"enable_thinking": True}})
    message = completion.choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")


async def test_template_variables_reach_the_template(client):
    plain = await chat(client, max_tokens=1)
    greeted = await chat(client, max_tokens=1, extra_body={"chat_template_kwargs": {"greeting": words(5)}})
    assert greeted.usage.prompt_tokens == plain.usage.prompt_tokens + 5
