"""A request costs bounded work however large it is, and the work stops when its caller leaves."""

import asyncio
import gc
import itertools
import random
import threading
import tracemalloc

import anyio
import gguf
import pytest

from llama_actors import ContextOverflow, InvalidConstraint, Message, ToolCall, _native, open_model
from llama_actors.actors.tasks import ThreadLimit, in_thread
from llama_actors.chat import template
from llama_actors.chat.formats.parameters import branches
from llama_actors.llama.tokenizer import Tokenizer
from llama_actors.llama.weights import load_vocabulary
from llama_actors.testing import Script
from tests.formats.families import family
from tests.support import tiny
from tests.support.driving import open_tiny
from tests.typed.walks import parse_constraint

pytestmark = pytest.mark.anyio

MEGABYTE = "word " * 200_000
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
async def model(dense):
    async with open_tiny(dense, context_size=256) as model:
        yield model


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that llama.cpp is given."""
    lengths, tokenize = [], _native.Model.tokenize

    def counted(vocabulary, text, special):
        lengths.append(len(text))
        return tokenize(vocabulary, text, special)

    monkeypatch.setattr(_native.Model, "tokenize", counted)
    return lengths


def call(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


def tools(count):
    return [{"name": f"f{number}", "description": MEGABYTE[:900_000]} for number in range(count)]


def nested(depth, width):
    value = {}
    for _ in range(depth):
        value = {"a": [value] * width}
    return value


TOO_LARGE = {
    "name": ([Message("user", name=MEGABYTE * 9)], {}),
    "arguments": (call({"a": [MEGABYTE] * 9}), {}),
    "arguments in a Message": (
        [Message("assistant", tool_calls=(ToolCall("f", arguments=nested(9, 9)),))],
        {},
    ),
    "arguments as text": (call('{"a": [' + "[], " * 300_000 + "1]}"), {}),
    "deep arguments": (call(nested(300, 1)), {}),
    "endless messages": (itertools.repeat(Message("user")), {}),
    "tools": ("hi", {"tools": tools(10)}),
    "endless tools": ("hi", {"tools": itertools.repeat({"name": "f"})}),
    "variables": ("hi", {"template_variables": {"a": [MEGABYTE] * 9}}),
    "shared variables": ("hi", {"template_variables": nested(40, 2)}),
    "logit_bias": ("hi", {"logit_bias": dict.fromkeys(range(10_000), 1)}),
    "stop": ("hi", {"stop": ["a"] * 257}),
    "cache_scope": ("hi", {"cache_scope": "a" * 8193}),
}


@pytest.mark.parametrize("case", TOO_LARGE)
async def test_what_is_past_a_limit_is_refused_at_the_call(model, case):
    prompt, options = TOO_LARGE[case]
    with pytest.raises(ValueError, match="limit"):
        model.stream(prompt, **options)


async def test_one_limit_covers_all_the_parts_of_a_request(model):
    with pytest.raises(ValueError, match="limit of 8,388,608"):
        await model.generate(MEGABYTE * 3, tools=tools(3), template_variables={"a": MEGABYTE * 3})


async def test_a_request_keeps_the_data_that_it_was_given():
    schema, choices = {"const": "a"}, ["a"]
    async with open_model(Script(['"a"', "a"])) as model:
        streams = [model.stream("hi", json_schema=schema), model.stream("hi", choices=choices)]
        schema["const"] = choices[0] = "b"
        for stream in streams:
            assert [event async for event in stream][-1].reply.value == "a"


@pytest.mark.parametrize("method", ["generate", "complete"])
async def test_a_prompt_that_cannot_fit_is_not_tokenized_to_its_end(model, tokenized, method):
    with pytest.raises(ContextOverflow, match="at least") as caught:
        await getattr(model, method)(MEGABYTE * 8)
    assert 256 < caught.value.prompt_tokens < sum(tokenized) < 200_000
    with pytest.raises(ContextOverflow, match="has 20000 tokens"):
        await model.complete(tiny.words(20_000))


async def test_llama_cpp_never_gets_thousands_of_messages_at_once(model, tokenized):
    with pytest.raises(ContextOverflow):
        await model.generate([Message("user", "hi")] * 5000)
    assert max(tokenized) < 20_000


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_tokenizing_stops_when_its_task_is_cancelled(dense, monkeypatch, tokenized):
    began, cancelled, tokenize = threading.Event(), threading.Event(), _native.Model.tokenize

    def held(*arguments, **keywords):
        began.set()
        cancelled.wait()
        return tokenize(*arguments, **keywords)

    async with open_tiny(dense) as model:
        monkeypatch.setattr(_native.Model, "tokenize", held)
        task = asyncio.create_task(model.tokenize(MEGABYTE * 8))
        await asyncio.to_thread(began.wait)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()
        await model.tokenize(MEGABYTE[:100_000])  # It waits for the abandoned thread to end.
    assert sum(tokenized) < 200_000


async def test_an_abandoned_thread_keeps_its_place_until_it_ends():
    limit, release, ran = ThreadLimit(1), threading.Event(), []

    def stuck():
        anyio.from_thread.run_sync(scope.cancel)
        release.wait()
        ran.append("first")

    with anyio.CancelScope() as scope:
        await in_thread(stuck, limit)
    with anyio.move_on_after(0.05):
        await in_thread(lambda: ran.append("too soon"), limit)
    early = ran.copy()
    release.set()
    await in_thread(lambda: ran.append("last"), limit)
    assert (early, ran) == ([], ["first", "last"])


@pytest.mark.parametrize(
    "source", [ENDLESS, "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}"]
)
async def test_a_template_that_would_never_end_fails_only_chat(dense, monkeypatch, source):
    monkeypatch.setattr(template, "_MOST_STEPS", 1000)
    async with open_tiny(dense, chat_template=source) as model:
        with pytest.raises(ValueError, match="limit of 1,000 steps"):
            await model.generate("hi")
        assert (await model.complete("hi", max_tokens=1)).finish_reason == "length"


async def test_a_cancelled_rendering_makes_way_for_the_next(dense, monkeypatch):
    monkeypatch.setattr(template, "_MOST_STEPS", 10**12)
    async with open_tiny(dense, chat_template="a{% if slow %}" + ENDLESS + "{% endif %}") as model:
        with anyio.move_on_after(0.1):
            await model.generate("hi", template_variables={"slow": True})
        assert (await model.generate("hi", max_tokens=1)).finish_reason == "length"


async def test_too_many_token_ids_are_refused(model):
    with pytest.raises(ValueError, match="limit is 4,194,304"):
        model.stream_complete([5] * (2**22 + 1))


def test_alternatives_that_multiply_are_refused():
    with pytest.raises(InvalidConstraint, match="limit"):
        branches({"anyOf": [{}] * 200, "oneOf": [{}] * 200}, {})


def test_a_grammar_that_repeats_a_large_schema_for_each_parameter_is_refused():
    parameters = {
        "properties": {
            f"p{number}": {"type": "array", "items": {"$ref": "#/$defs/a"}} for number in range(20)
        },
        "$defs": {"a": {"description": MEGABYTE[:900_000]}},
    }
    offered = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}]
    with pytest.raises(InvalidConstraint, match="grammar is larger than the limit"):
        family("qwen-xml").format.grammar("start", offered, "required", False, {})


def test_large_constraints_are_not_kept():
    parse_constraint({"choices": ["a"]})
    tracemalloc.start()
    for number in range(4):
        parse_constraint({"json_schema": {"const": number, "description": MEGABYTE[:500_000]}})
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 500_000


def write_sentencepiece(path):
    """A vocabulary whose tokens run across spaces, and whose control tokens swallow the spaces after them."""
    merged = ["▁", "a", "b", "aa", "aaaa", "▁a", "▁▁", "ab", "b▁", "b▁a"]
    control = ["<unk>", "<s>", "</s>", "<|endoftext|>", *tiny.CONTROL[1:]]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("phi3")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*control, *(f"<0x{byte:02X}>" for byte in range(256)), *merged])
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL] * len(control) + [kinds.BYTE] * 256 + [kinds.NORMAL] * len(merged))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", ["BPE", "SentencePiece"])
def test_a_long_text_has_the_tokens_that_one_call_of_llama_cpp_gives(smollm, tmp_path, kind):
    vocabulary = load_vocabulary(bytes(smollm if kind == "BPE" else write_sentencepiece(tmp_path / "v.gguf")))
    tokenizer, chance = Tokenizer(vocabulary), random.Random(0)
    units = ["a", "ab ", " ", "\n", "7", "é", "<|im_end|>\n", "<|im_start|>b", "<", "international."]
    texts = ["b " + unit * (40_000 // len(unit)) for unit in units] + [
        "".join(chance.choice(units) * chance.randrange(longest) for _ in range(50_000 // longest))
        for longest in (3, 30, 300, 3000)
    ]
    for text in texts:
        assert tokenizer.encode(text) == vocabulary.tokenize(text, special=True)
        assert tokenizer.unmask(tokenizer.mask(text)) == text
