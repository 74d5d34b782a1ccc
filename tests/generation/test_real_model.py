"""Behaviour on SmolLM2-135M."""

import json
import math
from pathlib import Path

import pytest

from llama_actors import ContextOverflow, Message, open_model
from tests.support.driving import drain, gather, read

pytestmark = pytest.mark.anyio

REFERENCE = json.loads((Path(__file__).parents[1] / "sources" / "reference.json").read_text())
LOOPING = "la la la la la la la la la la la la"


@pytest.fixture(scope="module")
async def model(smollm):
    async with open_model(smollm, context_size=1024, slots=4, speculation="off") as model:
        yield model


async def test_it_answers_a_question(model):
    reply = await model.generate("What is the capital of France?", temperature=0, max_tokens=30)
    assert "Paris" in reply.text
    assert reply.usage.prompt_tokens == 37
    assert reply.timings.prompt_seconds > 0 < reply.timings.generation_seconds


async def test_it_stops_at_its_end_token(model):
    reply = await model.generate("Say only the word yes.", temperature=0, max_tokens=100)
    assert reply.finish_reason == "stop"
    assert "<|" not in reply.text


async def test_concurrent_requests_each_get_their_own_answer(model):
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid", "Germany": "Berlin"}
    questions = [f"What is the capital of {country}?" for country in capitals]
    replies = await gather(
        *(model.generate(question, temperature=0, max_tokens=10) for question in questions)
    )
    assert all(capital in reply.text for capital, reply in zip(capitals.values(), replies, strict=True))


async def test_complete_applies_no_template(model):
    reply = await model.complete("1, 2, 3, 4,", temperature=0, max_tokens=6)
    assert (reply.text, reply.finish_reason, reply.usage.prompt_tokens) == (" 5, 6,", "length", 11)


async def test_a_repeat_penalty_changes_a_loop_and_a_penalty_of_one_changes_nothing(model):
    async def text(scope, **options):
        return (
            await model.complete(LOOPING, temperature=0, max_tokens=12, cache_scope=scope, **options)
        ).text

    assert await text("a") == await text("b", repeat_penalty=1.0) != await text("c", repeat_penalty=1.5)


async def test_asking_again_after_a_cancel_gives_the_undisturbed_text(model):
    options = {"temperature": 0, "logprobs": 2}
    expected = await model.generate("Tell a story.", max_tokens=8, cache_scope="alone", **options)
    for _ in range(5):
        async with model.stream("Tell a story.", max_tokens=400, **options) as stream:
            await read(stream, 3)
        reply = await model.generate("Tell a story.", max_tokens=8, **options)
        for got, wanted in zip(reply.logprobs, expected.logprobs, strict=True):
            if got.token != wanted.token:  # Logits depend on the batch, so a near-tie may go either way.
                assert wanted.alternatives[0].logprob - wanted.alternatives[1].logprob < 0.5
                break


async def test_cancelling_a_long_prefill_stops_it(model):
    before = model.stats().prefilled_tokens
    async with model.stream("word " * 900) as stream:
        stream.cancel()
        assert (await drain(stream))[1].finish_reason == "cancelled"
    assert model.stats().prefilled_tokens - before < 300


async def test_an_overflow_gives_both_counts(model):
    with pytest.raises(ContextOverflow, match=r"1031 tokens.*1024") as caught:
        await model.generate("word " * 1000)
    assert (caught.value.prompt_tokens, caught.value.context_size) == (1031, 1024)


async def test_tokens_are_those_of_transformers(model):
    for case in REFERENCE["texts"]:
        assert await model.tokenize(case["text"], special=True) == case["ids"]
    for case in REFERENCE["chats"]:
        prompt = await model._responder.prompts.chat([Message(**message) for message in case["messages"]])
        assert prompt.tokens == case["ids"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_logprobs_are_those_of_transformers(anyio_backend):
    options = {"quantization": "F32", "kv_type": "f32", "context_size": 256, "slots": 1}
    async with open_model("HuggingFaceTB/SmolLM2-135M-Instruct", **options) as model:
        for case in REFERENCE["logprobs"]:
            (first,) = (await model.complete(case["ids"], max_tokens=1, logprobs=5)).logprobs
            assert [other.token for other in first.alternatives] == [token for token, _ in case["top"]]
            for other, (_, logprob) in zip(first.alternatives, case["top"], strict=True):
                assert math.isclose(other.logprob, logprob, abs_tol=0.02)
