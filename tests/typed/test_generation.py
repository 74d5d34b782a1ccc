"""Constraints through the public API, with everything else that a request can meet."""

import enum
import json
import os
import re
import signal
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

import msgspec
import pydantic
import pytest

from llama_actors import MTP, InvalidConstraint, InvalidOutput, PromptLookup, open_model
from llama_actors.engine.grammar import GrammarCompiler
from tests.support.driving import before, drain, gather, open_tiny, outcome, read
from tests.support.gate import Gate
from tests.support.tiny import words

pytestmark = pytest.mark.anyio

Small = Annotated[int, msgspec.Meta(ge=0, le=99)]
WORDY = {
    "regex": r"( [a-z]{4}){40} and that is all( [a-z]{4}){40}\.",
    "temperature": 1,
    "seed": 1,
    "frequency_penalty": 1,
}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Struct(msgspec.Struct):
    colour: Colour
    count: Small


@dataclass
class Data:
    flag: bool


class Typed(TypedDict):
    size: Literal["s", "m"]


class Pydantic(pydantic.BaseModel):
    count: int = pydantic.Field(ge=3, le=5)


@pytest.fixture(scope="module")
async def model(dense):
    async with open_tiny(dense) as model:
        yield model


@pytest.mark.parametrize(
    ("kind", "instance_of"),
    [
        (Struct, Struct),
        (Data, Data),
        (Typed, dict),
        (Colour, Colour),
        (Pydantic, Pydantic),
        (Annotated[list[Struct], msgspec.Meta(min_length=1, max_length=3)], list),
    ],
)
async def test_a_type_gives_a_typed_value(model, kind, instance_of):
    for reply in await gather(*(model.generate("go", type=kind, seed=seed) for seed in range(4))):
        assert (type(reply.value), reply.finish_reason) == (instance_of, "stop")


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"choices": ["yes", "no"]}, "yes|no"),
        ({"regex": r"\d{3}-[A-C]"}, r"\d{3}-[A-C]"),
        ({"grammar": 'root ::= "(" [0-9] ")"'}, r"\(\d\)"),
        ({"grammar": 'start: "(" /[0-9]/ ")"'}, r"\(\d\)"),
        ({"json_schema": {"type": "boolean"}}, "true|false"),
    ],
)
async def test_each_constraint_holds_in_chat_raw_and_session_requests(model, options, pattern):
    session = await model.session(pattern)
    for ask in (model.generate, model.complete, session.send):
        reply = await ask("go", **options)
        assert re.fullmatch(pattern, reply.text)
        assert reply.value == (json.loads(reply.text) if "json_schema" in options else reply.text)


async def test_a_real_model_extracts_an_object(smollm):
    class Person(msgspec.Struct):
        name: str
        age: int

    async with open_model(smollm, context_size=512, slots=1) as model:
        reply = await model.generate(
            "Alice is 31 years old. Give her name and age as JSON.", type=Person, temperature=0
        )
    assert reply.value == Person("Alice", 31)


async def test_forced_tokens_take_one_step_unless_logprobs_are_wanted(model):
    text = "🦙 한국어 <|im_end|> and a good deal more"
    for logprobs, most_steps in [(None, 1), (True, 100)]:
        steps = []
        with before("run", lambda *_: steps.append(1)):  # noqa: B023
            async with model.stream("go", choices=[text], logprobs=logprobs) as stream:
                pieces, reply = await drain(stream)
        assert "".join(pieces) == reply.value == text
        assert len(steps) <= most_steps
    assert len(steps) == len(reply.logprobs) == reply.usage.completion_tokens


@pytest.mark.parametrize("max_tokens", [1, 5, 12])
async def test_output_cut_short_raises_with_the_raw_text_and_is_not_a_turn(model, max_tokens):
    session = await model.session("cut short")
    for ask in (model.generate, session.send):
        with pytest.raises(InvalidOutput, match="cut short") as caught:
            await ask("go", type=Struct, max_tokens=max_tokens)
        partial = caught.value.reply
        assert (partial.finish_reason, partial.usage.completion_tokens, partial.text[0]) == (
            "length",
            max_tokens,
            "{",
        )
    assert session.history == []


async def test_a_stop_string_may_end_constrained_text_but_not_json(model):
    reply = await model.generate("go", choices=["one two three"], stop="two thr")
    assert (reply.text, reply.value) == ("one ", None)
    with pytest.raises(InvalidOutput):
        await model.generate("go", type=Struct, stop="count")


async def test_a_cancelled_constrained_stream_ends_with_done_and_no_value(model):
    async with model.stream("go", regex="[a-z ]{1900}") as stream:
        await read(stream, 2)
        stream.cancel()
        _, reply = await drain(stream)
    assert (reply.finish_reason, reply.value) == ("cancelled", None)


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grammar": "root ::= ("}, ""),
        ({"grammar": "root ::= " + "(" * 60_000 + '"a"' + ")" * 60_000}, "limit"),
        ({"json_schema": nested(2000)}, "deep|nest"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"grammar": "start: <|no_such_token|>"}, "no_such_token"),
    ],
    ids=["syntax", "parentheses", "deep", "keyword", "token"],
)
async def test_a_bad_constraint_fails_only_its_request(model, options, message):
    error, bystander = await gather(
        outcome(model.generate("go", **options)), model.generate("go", max_tokens=50)
    )
    assert isinstance(error, InvalidConstraint)
    assert re.search(message, str(error))
    assert (bystander.finish_reason, model.stats().restarts) == ("length", 0)


async def test_a_slow_compile_holds_up_no_other_stream_and_can_be_cancelled(model, monkeypatch):
    held, compile_grammar = Gate(0), GrammarCompiler.compile
    monkeypatch.setattr(GrammarCompiler, "compile", lambda *arguments: held() or compile_grammar(*arguments))
    async with model.stream("go", choices=["slow"]) as slow:
        await held.reached()
        assert (await model.generate("go", max_tokens=20)).finish_reason == "length"
        slow.cancel()
        assert (await drain(slow))[1].finish_reason == "cancelled"
    held.open()


@pytest.mark.parametrize(
    "options",
    [{"speculation": MTP()}, {"speculation": PromptLookup()}, {"cache_size": 256}, {"isolation": "process"}],
    ids=["mtp", "lookup", "pausing", "crash"],
)
async def test_constrained_output_is_unchanged_by_drafts_pauses_and_crashes(hybrid, options):
    async with open_tiny(hybrid) as plain:
        expected = [await plain.generate(words(9, seed), **WORDY) for seed in range(4)]
    async with open_tiny(hybrid, **options) as model:
        streams = [await model.stream(words(9, seed), **WORDY).__aenter__() for seed in range(4)]
        if "isolation" in options:
            await read(streams[0], 2)
            os.kill(model.stats().pid, signal.SIGKILL)
        replies = [reply for _, reply in await gather(*map(drain, streams))]
        assert model.stats().accepted_tokens > 0 or options.get("speculation") != MTP()
    assert [reply.value for reply in replies] == [reply.value for reply in expected]
