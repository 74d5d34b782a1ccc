"""Anthropic's Messages API, through its own client and against its published types."""

import anthropic
import pytest
from anthropic import types
from pydantic import TypeAdapter

from llama_actors import Message, ToolCall
from tests.server.serving import HELLO, anthropic_for, collect, scripted, serving
from tests.support.driving import open_tiny, saying
from tests.support.tiny import CHATML

pytestmark = pytest.mark.anyio

TOOLS = [
    {"name": name, "input_schema": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    for name in "fg"
]
CALLS = tuple(ToolCall(name, arguments={"n": 1}) for name in "fg")
EVERYTHING = Message("assistant", "Hi ü", reasoning="Hm.", tool_calls=CALLS)
THINKING = {"type": "enabled", "budget_tokens": 1024}


def create(client, messages=HELLO, **fields):
    return client.messages.create(messages=messages, **{"model": "chat", "max_tokens": 999} | fields)


async def test_a_stream_adds_up_to_the_whole_message():
    def essence(message):
        return [
            block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for block in message.content
        ]

    request = {"model": "chat", "max_tokens": 999, "messages": HELLO, "tools": TOOLS, "thinking": THINKING}
    async with scripted(EVERYTHING) as served:
        whole = await served.anthropic.messages.create(**request)
        async with served.anthropic.messages.stream(**request) as stream:
            streamed = await stream.get_final_message()
        for event in await collect(served.anthropic.messages.create(stream=True, **request)):
            TypeAdapter(types.RawMessageStreamEvent).validate_python(event.to_dict())
        del request["max_tokens"]
        count = await served.anthropic.messages.count_tokens(**request)
    types.Message.model_validate(whole.to_dict())
    assert (
        essence(whole)
        == essence(streamed)
        == [
            {"type": "thinking", "thinking": "Hm.", "signature": "unsigned"},
            {"type": "text", "text": "Hi ü"},
            *({"type": "tool_use", "name": name, "input": {"n": 1}} for name in "fg"),
        ]
    )
    assert whole.stop_reason == streamed.stop_reason == "tool_use"
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (count.input_tokens, 0)
    assert (streamed.usage.input_tokens, streamed.usage.cache_read_input_tokens) == (
        1,
        count.input_tokens - 1,
    )


async def test_blocks_become_the_messages_of_a_chat():
    async with scripted(EVERYTHING) as served:
        first = await create(served.anthropic, tools=TOOLS, thinking=THINKING)
        one, other = (block.id for block in first.content[2:])
        answers = [
            {"type": "tool_result", "tool_use_id": one, "content": [{"type": "text", "text": "4"}] * 2},
            {"type": "tool_result", "tool_use_id": other, "content": "no", "is_error": True},
            {"type": "text", "text": "Thanks.", "cache_control": {"type": "ephemeral"}},
        ]
        history = [
            *HELLO,
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": answers},
        ]
        await create(served.anthropic, history, tools=TOOLS, system=[{"type": "text", "text": "Be brief."}])
        system, _, (_, reply), *rest = served.sent
    assert (system, reply.count("<tool_call>")) == (("system", "Be brief."), 2)
    assert rest == [("tool", "4\n4"), ("tool", "Error: no"), ("user", "Thanks.")]


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "one two three", "end_turn", None),
        ({"max_tokens": 3}, "one", "max_tokens", None),
        ({"stop_sequences": ["three", " tw"]}, "one", "stop_sequence", " tw"),
        (
            {"messages": [{"role": "user", "content": "x" * 59}]},
            "one ",
            "model_context_window_exceeded",
            None,
        ),
    ],
)
async def test_it_says_why_it_stopped(fields, text, reason, sequence):
    async with scripted("one two three", {"context_size": 96}) as served:
        message = await create(served.anthropic, **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, sequence)


async def test_thinking_is_off_unless_it_is_asked_for_and_may_be_left_out():
    async with scripted(Message("assistant", "Hi", reasoning="Hm.")) as served:
        assert [block.type for block in (await create(served.anthropic)).content] == ["text"]
        assert served.script.prompts[-1].endswith("<think></think>")
        omitted = await create(served.anthropic, thinking={"type": "adaptive", "display": "omitted"})
        assert (omitted.content[0].thinking, omitted.content[1].text) == ("", "Hi")


@pytest.mark.parametrize(("opening", "types"), [("", ["text"]), ("<think>\n", ["thinking", "text"])])
async def test_a_model_that_cannot_switch_its_thinking_answers_either_way(dense, opening, types):
    said = "Hm.</think>Hi" if opening else "Hi"
    async with (
        open_tiny(dense, chat_template=CHATML + opening + "{# </think> #}" * bool(opening)) as model,
        serving({"chat": model}) as client,
        anthropic_for(client.base_url.port) as other,
    ):
        with saying(*[said] * 3):
            replies = [await create(other), await create(other, thinking=THINKING)]
            response = await client.responses.create(input="hello", reasoning={"effort": "none"})
    assert [[block.type for block in reply.content] for reply in replies] == [["text"], types]
    assert response.output_text == "Hi"


async def test_a_last_turn_of_the_assistants_is_continued():
    async with scripted("lo") as served:
        message = await create(served.anthropic, [*HELLO, {"role": "assistant", "content": "Hel"}])
        assert (message.content[0].text, served.script.prompts[-1].endswith("assistant\nHel")) == ("lo", True)


async def test_tool_choice_is_honoured():
    async with scripted([Message("assistant", tool_calls=CALLS), CALLS[1], "Text", "Text"]) as served:
        single = await create(
            served.anthropic, tools=TOOLS, tool_choice={"type": "any", "disable_parallel_tool_use": True}
        )
        assert ([block.name for block in single.content], single.stop_reason) == (["f"], "tool_use")
        await create(served.anthropic, tools=TOOLS, tool_choice={"type": "tool", "name": "g"})
        assert [tool["function"]["name"] for tool in served.script.prompts[-1].tools] == ["g"]
        with pytest.raises(anthropic.InternalServerError, match="breaks the request's constraint"):
            await create(served.anthropic, tools=TOOLS, tool_choice={"type": "any"})


async def test_the_key_goes_in_x_api_key_and_errors_have_anthropics_shape():
    async with scripted([], {"context_size": 64}, api_key="secret") as served:
        client = served.anthropic.with_options(api_key="secret")
        assert [model.display_name async for model in client.models.list()] == ["chat"]
        for call, kind, words in [
            (lambda: create(served.anthropic), "authentication_error", "x-api-key"),
            (served.anthropic.models.list, "authentication_error", "x-api-key"),
            (lambda: client.messages.batches.list(), "not_found_error", "/v1/messages/batches"),
            (
                lambda: create(client, system="x" * 99),
                "invalid_request_error",
                "prompt is too long: 146 tokens > 63",
            ),
            (lambda: create(client), "api_error", "replies have run out"),
            (lambda: collect(create(client, stream=True)), "api_error", "replies have run out"),
        ]:
            with pytest.raises(anthropic.APIStatusError) as caught:
                await call()
            body = types.ErrorResponse.model_validate(caught.value.body)
            assert (body.error.type, words in body.error.message) == (kind, True), body
            assert body.request_id == caught.value.request_id is not None


PICTURE = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/cat.png"}}
BAD = [
    ("max_tokens", None),
    ("max_tokens", 0),
    ("messages", []),
    ("messages", [{"role": "user", "content": [PICTURE]}]),
    ("messages", [{"role": "user", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}]),
    ("messages", [{"role": "tool", "content": "x"}]),
    ("system", [PICTURE]),
    ("temperature", "hot"),
    ("stop_sequences", [""]),
    ("tools", [{"type": "web_search_20250305", "name": "web_search"}]),
    ("tools", [{"name": "f", "input_schema": {"type": "string"}}]),
    ("tool_choice", {"type": "tool", "name": "absent"}),
    ("thinking", {"type": "deep"}),
    ("output_config", {"format": {"type": "json_schema", "schema": {"$ref": "#/nowhere"}}}),
    ("container", "c"),
]


@pytest.mark.parametrize(("field", "value"), BAD, ids=[field for field, _ in BAD])
async def test_a_bad_field_is_refused_by_name(client, field, value):
    async with anthropic_for(client.base_url.port) as other:
        with pytest.raises(anthropic.BadRequestError) as caught:
            await other.post(
                "/v1/messages", body={"messages": HELLO, "max_tokens": 1, field: value}, cast_to=object
            )
    assert caught.value.body["error"]["message"].startswith(field)
