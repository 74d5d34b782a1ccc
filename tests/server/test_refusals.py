import json

import openai
import pytest
from openai.types import CompletionCreateParams, EmbeddingCreateParams
from openai.types.chat import CompletionCreateParams as ChatCreateParams

from llama_actors import Model
from tests.server.serving import HELLO, chat, posting, status_of
from tests.support.tiny import words

pytestmark = pytest.mark.anyio

CHAT, TEXT, EMBED, RANK = "/chat/completions", "/completions", "/embeddings", "/rerank"
GOOD = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    TEXT: {"prompt": "hello", "max_tokens": 1},
    EMBED: {"input": "hello"},
    RANK: {"query": "hello", "documents": ["there"]},
}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def by_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


BAD = [
    (CHAT, "messages", None),
    (CHAT, "messages", []),
    (CHAT, "messages", "hello"),
    (CHAT, "messages", HELLO * 10_001),
    (CHAT, "messages", [{"role": "stop", "content": "x"}]),
    (CHAT, "messages", [{"role": "user", "content": [PICTURE]}]),
    (CHAT, "messages", [{"role": "assistant", "content": "", "function_call": {"name": "f"}}]),
    *((CHAT, "messages", [HELLO[0] | {key: ["x"]}]) for key in ("images", "audio", "attachments", "files")),
    (CHAT, "messages", [{"role": "assistant", "content": "", "refusal": "No."}]),
    (CHAT, "model", 1),
    (CHAT, "model", "rank"),
    (CHAT, "temperature", -1),
    (CHAT, "temperature", "hot"),
    (CHAT, "temprature", 1),
    (CHAT, "max_tokens", 0),
    (CHAT, "max_completion_tokens", 2),
    (CHAT, "repetition_penalty", 0),
    (CHAT, "n", 0),
    (CHAT, "seed", 1.5),
    (CHAT, "stop", [1]),
    (CHAT, "logit_bias", {"99999999": 1}),
    (CHAT, "logit_bias", {"word": 1}),
    (CHAT, "top_logprobs", 2),
    (CHAT, "stream_options", {"continuous_usage_stats": True}),
    (CHAT, "response_format", {"type": "xml"}),
    (CHAT, "response_format", by_schema({"type": "array", "uniqueItems": True})),
    (CHAT, "regex", "("),
    (CHAT, "choices", "yes"),
    (CHAT, "tools", [{"type": "custom", "custom": {"name": "f"}}]),
    (CHAT, "tools", [{"type": "function", "function": {"name": "two words"}}]),
    (CHAT, "tools", [{"type": "function", "function": {"name": "not a name"}}]),
    (CHAT, "tool_choice", "required"),
    (CHAT, "tool_choice", {"type": "function", "function": {"name": "absent"}}),
    (CHAT, "functions", [{"name": "f"}]),
    (CHAT, "reasoning_effort", "utmost"),
    (CHAT, "chat_template_kwargs", {"messages": []}),
    (CHAT, "chat_template_kwargs", {"enable_thinking": "yes"}),
    (CHAT, "modalities", ["text", "audio"]),
    (CHAT, "verbosity", "low"),
    (CHAT, "web_search_options", {}),
    (TEXT, "prompt", []),
    (TEXT, "prompt", [99999999]),
    (TEXT, "prompt", [{"text": "x"}]),
    (TEXT, "prompt", ["x"] * 129),
    (TEXT, "logprobs", 21),
    (TEXT, "echo", True),
    (TEXT, "suffix", "x"),
    (TEXT, "best_of", 2),
    (EMBED, "input", []),
    (EMBED, "input", [[1, 2]]),
    (EMBED, "input", ["x", 1]),
    (EMBED, "input", ["x"] * 2049),
    (EMBED, "dimensions", 999),
    (EMBED, "encoding_format", "int8"),
    (RANK, "query", 1),
    (RANK, "documents", [{"image": "x"}]),
    (RANK, "top_n", 0),
]


async def refusal(client, path, changes):
    with pytest.raises(openai.BadRequestError) as caught:
        await client.post(path, body=GOOD[path] | changes, cast_to=object)
    return caught.value


@pytest.mark.parametrize(("path", "field", "value"), BAD, ids=[field for _, field, _ in BAD])
async def test_a_bad_field_is_refused_by_name(client, path, field, value):
    error = await refusal(client, path, {field: value})
    assert (error.param, error.type) == (field, "invalid_request_error")


async def test_the_field_at_fault_is_not_guessed_from_the_words_of_the_message(client):
    error = await refusal(client, CHAT, {"stop": "x", "seed": 1, "tools": [{"type": "stop"}]})
    assert error.param == "tools"
    assert (await refusal(client, CHAT, {"regex": "a", "choices": ["a"]})).param == "choices"


@pytest.mark.parametrize(
    ("path", "changes"),
    [
        (CHAT, {"messages": [{"role": "user", "content": words(3000)}], "stream": True}),
        (TEXT, {"prompt": ["short", words(3000)]}),
        (EMBED, {"input": words(600)}),
        (RANK, {"documents": [words(600)]}),
    ],
)
async def test_too_many_tokens_get_the_code_that_clients_look_for(client, path, changes):
    error = await refusal(client, path, changes)
    assert (error.code, error.param) == ("context_length_exceeded", next(iter(changes)))


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        (CHAT, ChatCreateParams.__args__[1]),
        (TEXT, CompletionCreateParams.__args__[1]),
        (EMBED, EmbeddingCreateParams),
    ],
)
async def test_every_field_that_the_client_knows_may_be_null(client, path, kind):
    body = dict.fromkeys(kind.__annotations__) | GOOD[path]
    assert "usage" in await client.post(path, body=body, cast_to=object)


async def test_fields_that_change_nothing_are_accepted(client):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "modalities": ["text"], "tools": []}
    completion = await chat(client, max_tokens=1, tool_choice="auto", prompt_cache_key="k", **harmless)
    assert completion.usage.completion_tokens == 1


async def test_a_schema_cannot_refer_to_a_file(client, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps({"const": "private"}))
    error = await refusal(client, CHAT, {"response_format": by_schema({"$ref": path.as_uri()})})
    assert (error.param, "private" in error.message) == ("response_format", False)


async def test_a_model_is_only_a_name_and_never_a_path(client, dense):
    with pytest.raises(openai.NotFoundError, match="chat, org/embed, rank") as caught:
        await chat(client, model=str(dense))
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"a": "\xff"}', b'{"a": "\\ud800"}', b'{"a": 1e999}', b'{"a":' + b"[" * 100_000],
    ids=["empty", "cut", "array", "bytes", "surrogate", "infinite", "deep"],
)
async def test_a_body_that_is_not_a_json_object_is_refused(client, body):
    async with posting(client.base_url.port, body) as reader:
        assert await status_of(reader) == 400
        assert await reader.readuntil(b"invalid_json")


async def test_too_many_containers_are_refused_but_brackets_in_text_are_not_counted(client):
    with pytest.raises(openai.APIStatusError, match="300,000") as caught:
        await client.post(CHAT, body=GOOD[CHAT] | {"user": "\\", "metadata": [[]] * 300_000}, cast_to=object)
    assert caught.value.status_code == 413
    assert (await chat(client, max_tokens=1, user='"' + "[{" * 300_000)).choices


@pytest.mark.parametrize(("path", "status"), [("/assistants", 404), (CHAT, 405)])
async def test_a_wrong_route_has_the_same_shape_of_error(client, path, status):
    with pytest.raises(openai.APIStatusError, match=path) as caught:
        await client.get(path, cast_to=object)
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")


async def test_a_bug_is_logged_and_not_shown_to_the_client(client, monkeypatch, caplog):
    monkeypatch.setattr(Model, "stream", lambda *arguments, **options: {}["private"])
    with pytest.raises(openai.InternalServerError) as caught:
        await chat(client)
    assert ("private" in caught.value.message, "private" in caplog.text) == (False, True)
    assert "Traceback" in caplog.text
