import math
from collections import Counter

import anyio
import pytest

from llama_actors import InvalidOutput
from tests.support import tiny
from tests.support.driving import GREEDY, assert_same, drain, fresh, gather, open_tiny, saying, until_idle
from tests.support.tiny import byte_token, words

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def model(dense):
    async with open_tiny(dense) as model:
        yield model


async def streamed(model, text, **options):
    with saying(text):
        async with model.stream("speak", **options) as stream:
            return await drain(stream)


@pytest.mark.parametrize("max_tokens", [*range(1, 13), 100])
async def test_pieces_are_whole_characters_wherever_the_reply_is_cut(model, max_tokens):
    text = "🦙 한국어 👩‍👩‍👧"
    pieces, reply = await streamed(model, text, max_tokens=max_tokens)
    assert "".join(pieces) == reply.text == text.encode()[:max_tokens].decode(errors="ignore")
    assert reply.finish_reason == ("stop" if max_tokens == 100 else "length")


@pytest.mark.parametrize(
    ("text", "stop", "expected"), [("one two three", "two thr", "one "), ("the end", ["ending"], "the end")]
)
async def test_stop_strings(model, text, stop, expected):
    pieces, reply = await streamed(model, text, stop=stop)
    assert ("".join(pieces), reply.text, reply.finish_reason) == (expected, expected, "stop")


async def test_the_reply_fills_the_context_by_default_and_no_more(dense):
    async with open_tiny(dense, context_size=100) as model:
        for options in ({}, {"max_tokens": 10**30}):
            reply = await model.complete(words(60), **options)
            assert (reply.usage.completion_tokens, reply.finish_reason) == (40, "length")


async def test_a_seed_fixes_the_text_even_in_company(model):
    def sample(seed):
        return model.generate(words(8), seed=seed, temperature=3, max_tokens=30, logprobs=True)

    alone = await sample(7)
    again, other, unseeded, also_unseeded = await gather(sample(7), sample(8), sample(None), sample(None))
    assert_same(again, alone)
    assert len({alone.text, other.text, unseeded.text, also_unseeded.text}) == 4


@pytest.mark.parametrize(
    "options", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}], ids=str
)
async def test_each_filter_at_its_extreme_is_greedy(model, options):
    greedy = await model.generate(words(8), max_tokens=20, temperature=0)
    loose = {"temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0}
    assert (await model.generate(words(8), max_tokens=20, **loose | options)).text == greedy.text


async def test_samples_follow_the_distribution(model):
    # Outside the tiny model's words every logit is 0, so these biases are the whole distribution.
    shares = {"a": 0.6, "b": 0.3, "c": 0.1}
    bias = {byte_token(ord(letter)): 1000 + 2 * math.log(share) for letter, share in shares.items()}
    reply = await model.complete(
        "x", max_tokens=2000, temperature=2, top_p=1, min_p=0, logit_bias=bias, seed=0
    )
    assert {letter: count / 2000 for letter, count in Counter(reply.text).items()} == pytest.approx(
        shares, abs=0.035
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "aaaaaa"),
        ({"presence_penalty": 1.5}, "abaaaa"),
        ({"frequency_penalty": 0.7}, "aababa"),
        ({"repeat_penalty": 1.002}, "abaaaa"),
        ({"presence_penalty": 1.5, "penalty_window": 1}, "ababab"),
    ],
)
async def test_penalties_count_each_token_once(model, options, expected):
    bias = {byte_token(ord("a")): 1001, byte_token(ord("b")): 1000}
    assert (
        await model.complete("x", max_tokens=6, temperature=0, logit_bias=bias, **options)
    ).text == expected


async def test_logprobs_are_the_models_own_and_stream_with_the_text(model):
    plain = await model.complete(words(8), max_tokens=1, temperature=0, logprobs=3)
    best, second, _ = plain.logprobs[0].alternatives
    assert (plain.logprobs[0].token, best.piece.decode()) == (best.token, plain.text)
    assert second.logprob < best.logprob <= 0

    options = {"max_tokens": 5, "temperature": 0, "logprobs": True, "logit_bias": {best.token: -math.inf}}
    async with model.stream_complete(words(8), **options) as stream:
        *texts, done = [event async for event in stream]
    assert done.reply.logprobs[0].logprob == pytest.approx(second.logprob, abs=1e-3)
    assert tuple(entry for text in texts for entry in text.logprobs) == done.reply.logprobs


async def test_sampling_defaults_and_suppressed_tokens_come_from_the_file(tmp_path, model):
    first = (await model.complete(words(8), max_tokens=1, **GREEDY)).logprobs[0].token
    metadata = {
        "general.sampling.temp": 0.0,
        "general.sampling.top_k": -1,
        "tokenizer.ggml.suppress_tokens": [first],
    }
    expected = await model.complete(words(8), max_tokens=50, temperature=0, logit_bias={first: -math.inf})
    async with open_tiny(tiny.write_dense(tmp_path / "own.gguf", metadata=metadata)) as own:
        assert (await own.complete(words(8), max_tokens=50)).text == expected.text


async def test_logits_that_are_not_numbers_fail_only_their_request(tmp_path, dense):
    adapter = tiny.write_adapter(tmp_path / "adapter.gguf", scale=math.nan)
    async with open_tiny(dense, adapters=[adapter]) as model:
        with pytest.raises(InvalidOutput, match="not numbers"):
            await model.generate("hello")
        assert model.stats().restarts == 0


@pytest.mark.parametrize("kind", ["dense", "hybrid", "sliding_window"])
@pytest.mark.parametrize(("anyio_backend", "ram_cache_bytes"), [("asyncio", None), ("trio", 0)])
async def test_requests_that_outgrow_the_cache_together_all_finish_unchanged(request, kind, ram_cache_bytes):
    path = request.getfixturevalue(kind)
    options = {"max_tokens": 370, "temperature": 0.7, "seed": 1, "repeat_penalty": 1.1, "logprobs": True}
    async with open_tiny(path, cache_size=1024, ram_cache_bytes=ram_cache_bytes) as model:
        replies = await gather(*(model.generate(words(11, seed), **options) for seed in range(4)))
        assert model.stats().restarts == 0
    for seed in (0, 3):
        assert_same(replies[seed], await fresh(path, words(11, seed), **options))


@pytest.mark.soak
async def test_a_thousand_calls_wait_their_turn(model):
    replies = await gather(*(model.generate(f"call {number}", max_tokens=2) for number in range(1000)))
    assert {reply.usage.completion_tokens for reply in replies} == {2}


async def test_a_reader_that_does_not_read_holds_up_nobody(model):
    async with model.stream(words(5), max_tokens=200) as unread:
        await until_idle(model)
        assert len((await drain(unread))[0]) == 200


async def test_a_reader_catches_up_in_few_turns_of_a_busy_loop_without_starving_it(model):
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            await anyio.lowlevel.checkpoint()
            turns += 1

    async with model.stream(words(5), max_tokens=320) as stream, anyio.create_task_group() as group:
        await until_idle(model)
        group.start_soon(count_turns)
        await drain(stream)
        group.cancel_scope.cancel()
    assert 5 <= turns <= 20
