"""llama-server's own routes and fields. `tests/models` compares them with the real one."""

import json

import openai
import pytest

from tests.server.serving import chat, plain_client, scripted, serving
from tests.support.driving import open_tiny, saying
from tests.support.tiny import byte_token, words, write_dense

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:deprecated")]

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
CURSOR = {"input_prefix": "def f():\n", "input_suffix": "\nf()", "prompt": "  "}


@pytest.fixture(scope="module")
async def coder(tmp_path_factory):
    path = write_dense(tmp_path_factory.mktemp("coder") / "coder.gguf", extra_tokens=FIM, add_bos=True)
    async with open_tiny(path, context_size=512) as model:
        yield model


@pytest.fixture(scope="module")
async def editor(coder):
    async with serving({"coder": coder}) as client, plain_client(client.base_url.port) as plain:
        yield plain


@pytest.fixture
def prompts(coder, monkeypatch):
    """The text of each prompt of token ids."""

    def stream_complete(prompt, **options):
        seen.append(b"".join(map(coder.token_bytes, prompt)).decode())
        return original(prompt, **options)

    seen, original = [], coder.stream_complete
    monkeypatch.setattr(coder, "stream_complete", stream_complete)
    return seen


async def post(client, path, **body):
    response = await client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


async def test_tokenizing_and_back(editor):
    async def tokens(**body):
        return (await post(editor, "/tokenize", **body))["tokens"]

    assert await tokens(content="a<|im_end|>") == [byte_token(ord("a")), 2]
    assert await tokens(content="a", add_special=True) == [0, byte_token(ord("a"))]
    assert len(await tokens(content="<|im_end|>", parse_special=False)) == len("<|im_end|>")
    pieces = [token["piece"] for token in await tokens(content="aéa", with_pieces=True)]
    assert (pieces, await tokens()) == (["a", [0xC3], [0xA9], "a"], [])
    text = "naïve <|im_start|>"
    assert await post(editor, "/detokenize", tokens=await tokens(content=text)) == {"content": text}


async def test_infill_lays_out_a_repository_and_keeps_its_text_as_text(editor, coder, prompts):
    extra = [{"filename": "a.py", "text": "<|fim_middle|>", "time": 1}]
    with saying("pass"):
        result = await post(editor, "/infill", input_extra=extra, **CURSOR)
    assert prompts == [
        "<|endoftext|><|repo_name|>myproject\n<|file_sep|>a.py\n<|fim_middle|><|file_sep|>filename\n"
        "<|fim_prefix|>def f():\n  <|fim_suffix|>\nf()<|fim_middle|>"
    ]
    assert result["tokens_evaluated"] == len(await coder.tokenize(prompts[0], special=True)) + len(FIM[2]) - 1
    assert (result["content"], result["stop_type"], result["truncated"]) == ("pass", "eos", False)


async def test_a_long_file_is_cut_to_what_is_near_the_cursor(editor, prompts):
    long = {
        "input_prefix": f"{words(900)}A",
        "input_suffix": f"B{words(900)}",
        "input_extra": [{"text": words(900)}],
    }
    result = await post(editor, "/infill", n_predict=8, **long)
    assert ("A<|fim_suffix|>B" in prompts[0], result["truncated"], result["tokens_predicted"]) == (
        True,
        True,
        8,
    )


async def test_what_editors_send_is_understood(editor):
    fields = ["content", "timings/predicted_n", "truncated", "no/such"]
    vim = {
        "id_slot": 0,
        "top_k": 40,
        "samplers": ["top_k", "infill"],
        "cache_prompt": True,
        "t_max_prompt_ms": 500,
    }
    with saying("a\n  b\n c\nd"):
        result = await post(editor, "/infill", n_indent=2, response_fields=fields, **CURSOR | vim)
    assert (result["content"], list(result)) == ("a\n  b\n ", fields[:3])
    with saying("ab\ncd\nef"):
        result = await post(editor, "/infill", t_max_predict_ms=1e-6, **CURSOR)
    assert (result["content"], result["stop_type"]) == ("ab\n", "limit")
    warmed = await post(editor, "/infill", n_predict=0, **CURSOR | {"prompt": "warm"})
    again = await post(editor, "/infill", n_predict=1, n_cmpl=2, **CURSOR | {"prompt": "warm"})
    assert (warmed["content"], [each["tokens_cached"] for each in again]) == (
        "",
        [warmed["tokens_evaluated"] - 1] * 2,
    )


async def test_infill_streams(editor):
    with saying("one two"):
        response = await editor.post("/infill", json=CURSOR | {"stream": True, "stop": [" t"]})
    *pieces, last = [json.loads(line.removeprefix("data: ")) for line in response.text.splitlines() if line]
    assert "".join(piece["content"] for piece in pieces) == "one"
    assert (last["stop"], last["stop_type"], last["stopping_word"]) == (True, "word", " t")


@pytest.mark.parametrize(
    ("path", "body", "kind", "words"),
    [
        ("/tokenize", {"content": 1}, "invalid_request_error", "content"),
        ("/detokenize", {"tokens": [-1]}, "invalid_request_error", "tokens"),
        ("/infill", {"input_prefix": ""}, "invalid_request_error", "input_suffix"),
        ("/infill", CURSOR | {"input_extra": [{}]}, "invalid_request_error", "input_extra"),
        ("/infill", CURSOR | {"mirostat": 2}, "invalid_request_error", "mirostat"),
        (
            "/infill",
            CURSOR | {"prompt": words(600)},
            "exceed_context_size_error",
            "exceeds the available context size",
        ),
    ],
)
async def test_errors_have_llama_servers_shape(editor, path, body, kind, words):
    response = await editor.post(path, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"], words in error["message"]) == (
        400,
        400,
        kind,
        True,
    )


async def test_a_model_without_the_tokens_cannot_infill():
    async with scripted("x") as served:
        assert (await served.plain.post("/infill", json=CURSOR)).json()["error"][
            "type"
        ] == "not_supported_error"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"max_tokens": -1}, "Hello"),
        ({"max_completion_tokens": -1}, "Hello"),
        ({"top_k": -1}, "Hello"),
        ({"stop": ""}, "Hello"),
        ({"stop": ["", "lo"]}, "Hel"),
        ({"repeat_last_n": -1}, "Hello"),
        ({"reasoning_effort": "high"}, "Hello"),
        ({"n_predict": -1}, "Hello"),
        ({"n_predict": 2, "max_tokens": 4}, "He"),
        ({"n_predict": 0}, ""),
    ],
)
async def test_fields_have_llama_servers_meaning(fields, text):
    async with scripted("Hello") as served:
        assert (await chat(served.openai, extra_body=fields)).choices[0].message.content == text


async def test_cache_prompt_can_be_turned_off():
    async with scripted("Hello") as served:
        replies = [
            await chat(served.openai, extra_body={"cache_prompt": on}) for on in (True, False, False, True)
        ]
    assert [reply.usage.prompt_tokens_details.cached_tokens > 0 for reply in replies] == [
        False,
        False,
        False,
        True,
    ]


async def test_a_seed_of_minus_one_is_random(client, model):
    async def texts(seed):
        replies = [await chat(client, seed=seed, n=2, temperature=50, max_tokens=20) for _ in range(2)]
        return {choice.message.content for reply in replies for choice in reply.choices}

    assert (len(await texts(-1)), len(await texts(-2))) == (4, 2)
    assert (
        len({(await model.generate("hi", seed=-1, temperature=50, max_tokens=20)).text for _ in range(2)})
        == 2
    )


@pytest.mark.parametrize("parse_special", [True, False])
async def test_control_tokens_count_in_a_raw_prompt_and_never_in_a_chat(parse_special):
    text = "<|im_start|>user\nhi<|im_end|>"
    async with scripted("x", parse_special=parse_special) as served:
        await served.openai.completions.create(model="chat", prompt=text)
        assert served.sent == [("user", "hi")] * parse_special
        await chat(served.openai, [{"role": "user", "content": text}])
        assert served.sent == [("user", text)]


async def test_an_overflow_has_the_words_that_gateways_look_for():
    async with scripted("x", {"context_size": 16}) as served:
        with pytest.raises(
            openai.BadRequestError, match=r"(?i)this model's maximum context length is 16 tokens"
        ):
            await chat(served.openai)
