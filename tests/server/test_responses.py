"""OpenAI's Responses API, through its own client and against its published types."""

import openai
import pytest
from openai.types.responses import Response, ResponseCreateParams, ResponseStreamEvent
from pydantic import TypeAdapter

from llama_actors import Message, ToolCall, open_model
from llama_actors.server import ResponseStore, open_response_store, open_server
from llama_actors.testing import Script
from tests.server.serving import client_for, collect, endless, scripted
from tests.support.driving import until_idle

pytestmark = pytest.mark.anyio

EVENT = TypeAdapter(ResponseStreamEvent)
TOOLS = [
    {"type": "function", "name": name, "parameters": {"properties": {"n": {"type": "integer"}}}}
    for name in "fg"
]
CALLS = tuple(ToolCall(name, arguments={"n": 1}) for name in "fg")
EVERYTHING = Message("assistant", "Hi ü", reasoning="Hm.", tool_calls=CALLS)


def create(served, input="hello", **fields):
    return served.openai.responses.create(model="chat", input=input, **fields)


def checked(events):
    """The client itself validates nothing."""
    for event in events:
        EVENT.validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def deltas(events, kind):
    return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")


@pytest.mark.parametrize("background", [False, True])
async def test_a_stream_builds_the_response_that_is_then_retrieved(background):
    async with scripted(EVERYTHING) as served:
        events = checked(await collect(create(served, tools=TOOLS, stream=True, background=background)))
        response = events[-1].response
        assert await served.openai.responses.retrieve(response.id) == response
        assert await collect(served.openai.responses.retrieve(response.id, stream=True)) == events
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert [item.type for item in response.output] == [
        "reasoning",
        "message",
        "function_call",
        "function_call",
    ]
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    assert deltas(events, "reasoning_text") == response.output[0].content[0].text == "Hm."
    assert deltas(events, "output_text") == response.output_text == "Hi ü"
    assert deltas(events, "function_call_arguments") == '{"n":1}' * 2
    assert response.usage.output_tokens_details.reasoning_tokens == 3


async def test_a_whole_response_has_the_published_shape_and_repeats_its_request():
    async with scripted("Hi") as served:
        response = await create(
            served, instructions="Be brief.", metadata={"a": "b"}, tools=TOOLS, temperature=0
        )
        count = await served.openai.responses.input_tokens.count(
            input="hello", instructions="Be brief.", tools=TOOLS
        )
    Response.model_validate(response.to_dict())
    assert (response.status, response.output_text, response.metadata) == ("completed", "Hi", {"a": "b"})
    assert ([tool.name for tool in response.tools], response.temperature) == (["f", "g"], 0)
    assert (response.usage.input_tokens, response.usage.output_tokens) == (count.input_tokens, 3)


async def test_a_conversation_goes_on_from_any_response_and_leaves_its_instructions_behind():
    async with scripted(["One", "Two", "Three", "Other"]) as served:
        first = await create(served, "a", instructions="Count.")
        second = await create(served, "b", previous_response_id=first.id)
        third = await create(served, "c", previous_response_id=second.id, instructions="Stop.")
        assert [text for _, text in served.sent] == ["Stop.", "a", "One", "b", "Two", "c"]
        assert third.previous_response_id == second.id
        await create(served, "d", previous_response_id=first.id)
        assert served.sent == [("user", "a"), ("assistant", "One"), ("user", "d")]


async def test_output_sent_back_as_items_or_references_is_the_same_prompt_as_the_stored_one():
    async with scripted(EVERYTHING) as served:
        first = await create(served, tools=TOOLS)
        results = [
            {
                "type": "function_call_output",
                "call_id": call.call_id,
                "output": [{"type": "input_text", "text": "ok"}],
            }
            for call in first.output[2:]
        ]
        question = {"role": "user", "content": [{"type": "input_text", "text": "hello"}]}
        await create(served, results, tools=TOOLS, previous_response_id=first.id)
        await create(served, [question, *first.output, *results], tools=TOOLS)
        await create(served, [question, *({"id": item.id} for item in first.output), *results], tools=TOOLS)
        assert len(set(served.script.prompts[1:])) == 1
        assert [role for role, _ in served.sent] == ["user", "assistant", "tool", "tool"]


async def test_what_is_deleted_or_was_not_stored_cannot_be_read_or_followed():
    async with scripted("Hi") as served:
        unstored, first = await create(served, store=False), await create(served)
        second = await create(served, previous_response_id=first.id)
        await served.openai.responses.delete(first.id)
        for id in (unstored.id, first.id, "resp_", "\0"):
            with pytest.raises(openai.NotFoundError):
                await served.openai.responses.retrieve(id)
        for id in (unstored.id, first.id, second.id, ""):
            with pytest.raises(openai.BadRequestError) as caught:
                await create(served, previous_response_id=id)
            assert caught.value.code == "previous_response_not_found"
        assert (await served.openai.responses.retrieve(second.id)).output_text == "Hi"


async def test_past_the_memory_budget_the_least_recently_used_go_and_a_live_conversation_stays():
    async with scripted("Hi", responses=ResponseStore(60_000)) as served:
        first = last = await create(served)
        others = []
        for _ in range(10):
            others.append(await create(served, "x" * 10_000))
            last = await create(served, previous_response_id=last.id)
        statuses = [
            (await served.plain.get(f"/v1/responses/{each.id}")).status_code for each in (first, *others)
        ]
        assert (statuses[0], statuses[1], statuses[-1]) == (200, 404, 200)
        assert statuses[1:].count(200) < 6


@pytest.mark.parametrize("background", [False, True])
async def test_limits_and_a_single_call_end_it_as_openai_does(background):
    async def last(**fields):
        return checked(await collect(create(served, stream=True, background=background, **fields)))[-1]

    schema = {"format": {"type": "json_schema", "name": "a", "schema": {"type": "array"}}}
    async with scripted(["[1, 2, 3]", Message("assistant", tool_calls=CALLS), ""]) as served:
        cut = await last(max_output_tokens=4, text=schema)
        assert (cut.type, cut.response.incomplete_details.reason) == (
            "response.incomplete",
            "max_output_tokens",
        )
        assert (cut.response.output_text, cut.response.output[0].status) == ("[1, ", "incomplete")
        single = (await last(tools=TOOLS, parallel_tool_calls=False)).response
        assert (single.status, [item.name for item in single.output]) == ("completed", ["f"])
        assert [item.type for item in (await last()).response.output] == ["message"]


async def test_tool_choice_and_logprobs_are_honoured():
    async with scripted([CALLS[0], CALLS[1], "ab"]) as served:
        with pytest.raises(openai.InternalServerError, match="breaks the request's constraint"):
            await create(served, tools=TOOLS, tool_choice={"type": "function", "name": "g"})
        forced = await create(served, tools=TOOLS, tool_choice={"type": "function", "name": "g"})
        assert [item.name for item in forced.output] == ["g"]
        response = await create(served, include=["message.output_text.logprobs"])
        assert [entry.token for entry in response.output[0].content[0].logprobs] == ["a", "b"]


async def test_a_background_response_runs_with_no_reader_and_streams_again_from_any_event():
    (script := Script("Hello there")).stall(after_tokens=5)
    async with scripted(script) as served:
        responses = served.openai.responses
        async with await create(served, background=True, stream=True) as stream:
            seen = [await anext(stream) for _ in range(6)]
        id = seen[0].response.id
        assert (await responses.retrieve(id)).status == "in_progress"
        with pytest.raises(openai.BadRequestError, match="has not been answered"):
            await create(served, previous_response_id=id)
        resumed = await responses.retrieve(id, stream=True, starting_after=5)
        script.resume()
        events = checked([*seen, *[event async for event in resumed]])
        assert deltas(events, "output_text") == "Hello there"
        assert await collect(responses.retrieve(id, stream=True, starting_after=8)) == events[9:]
        assert await collect(responses.retrieve(id, stream=True, starting_after=99)) == []
        following = await create(served, "more", previous_response_id=id)
        assert following.usage.input_tokens_details.cached_tokens > len("hello" + "Hello there")
        assert await served.model.list_sessions() == []


async def test_a_background_response_can_be_cancelled_or_deleted_and_holds_a_place_until_then():
    async with scripted(endless(), {"slots": 1}, max_queue=0) as served:
        responses = served.openai.responses
        started = await create(served, background=True)
        with pytest.raises(openai.RateLimitError):
            await create(served, background=True)
        cancelled = await responses.cancel(started.id)
        assert (cancelled.status, await responses.cancel(started.id)) == ("cancelled", cancelled)
        events = checked(await collect(responses.retrieve(started.id, stream=True)))
        assert events[-1].response == cancelled
        await responses.delete((await create(served, background=True)).id)
        await until_idle(served.model)
        assert await served.model.list_sessions() == []
        with pytest.raises(openai.BadRequestError, match="only a background"):
            await responses.cancel((await create(served, max_output_tokens=1)).id)


@pytest.mark.parametrize("background", [False, True])
async def test_a_failure_in_a_stream_is_raised_by_the_client_and_ends_with_a_failed_response(background):
    async with scripted([]) as served:
        body = {"input": "hello", "stream": True, "background": background}
        with pytest.raises(openai.APIError, match="replies have run out"):
            await collect(create(served, **body))
        lines = (await served.plain.post("/v1/responses", json=body)).text.splitlines()
    *_, error, last = [EVENT.validate_json(line[5:]) for line in lines if line.startswith("data:")]
    assert (error.type, last.type, last.response.error.code) == ("error", "response.failed", "server_error")


async def test_a_background_response_that_is_too_long_is_refused_at_once():
    async with scripted("Hi", {"context_size": 64}) as served:
        for background in (False, True):
            with pytest.raises(openai.BadRequestError) as caught:
                await create(served, "x" * 100, background=background)
            assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")


PICTURE = {"type": "input_image", "image_url": "http://127.0.0.1/cat.png"}
BAD = [
    ("input", []),
    ("input", [{"role": "user", "content": [PICTURE]}]),
    ("input", [{"type": "web_search_call", "id": "x"}]),
    ("input", [{"type": "function_call", "call_id": "a", "name": "f", "arguments": "{"}]),
    ("input", [{"role": "user", "content": "x"}] * 10_001),
    ("tools", [{"type": "web_search"}]),
    ("tools", [{"type": "function", "name": "two words"}]),
    ("tool_choice", {"type": "function", "name": "absent"}),
    ("text", {"format": {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}}),
    ("text", {"verbosity": "utmost"}),
    ("max_output_tokens", 0),
    ("temperature", -1),
    ("truncation", "auto"),
    ("conversation", "conv_1"),
    ("metadata", {"a": 1}),
]


@pytest.mark.parametrize(("field", "value"), BAD, ids=[field for field, _ in BAD])
async def test_a_bad_field_is_refused_by_name(client, field, value):
    for background in (False, True):
        with pytest.raises(openai.BadRequestError) as caught:
            await client.post(
                "/responses", body={"input": "hi", "background": background, field: value}, cast_to=object
            )
        assert caught.value.param == field


async def test_every_field_that_the_client_knows_may_be_null(client):
    fields = dict.fromkeys(ResponseCreateParams.__args__[1].__annotations__)
    assert "usage" in await client.post(
        "/responses", body=fields | {"input": "hi", "max_output_tokens": 1}, cast_to=object
    )


async def test_a_stop_string_inside_constrained_json_is_a_reply_that_was_cut_short():
    async with scripted('{"a": "one two"}') as served:
        shape = {"format": {"type": "json_object"}}
        response = await create(served, text=shape, extra_body={"stop": " two"})
    assert response.output_text == '{"a": "one'


async def test_background_responses_stop_at_the_memory_budget_and_end_with_their_server():
    async with open_model(endless()) as model:
        server = open_server({"chat": model}, port=0, drain_seconds=0, responses=ResponseStore(100))
        async with server as running, client_for(running.port) as client:
            await client.responses.create(model="chat", input="one", background=True)
            with pytest.raises(openai.RateLimitError, match="filled the memory"):
                await client.responses.create(model="chat", input="two", background=True)
        assert await model.list_sessions() == []


async def test_a_server_without_the_model_shows_a_running_response_and_erases_its_turn(tmp_path):
    (script := Script("Hello")).stall()
    store, options = tmp_path / "store.db", {"port": 0, "drain_seconds": 0}
    async with (
        open_response_store(store) as responses,
        open_model(script, store=store) as model,
        open_model(Script("other")) as other,
        open_server({"chat": model}, responses=responses, **options) as first,
        open_server({"other": other}, responses=responses, **options) as second,
        client_for(first.port) as starter,
        client_for(second.port) as reader,
    ):
        id = (await starter.responses.create(model="chat", input="secret", background=True)).id
        assert (await reader.responses.retrieve(id)).status == "in_progress"
        await reader.responses.delete(id)
        assert await model.list_sessions() == []
        script.resume()


async def test_references_cannot_multiply_a_small_request():
    async with scripted("x" * 3000) as served:
        item = (await create(served)).output[0]
        with pytest.raises(openai.BadRequestError, match="items referred to exceed"):
            await create(served, [{"type": "item_reference", "id": item.id}] * 9000)
