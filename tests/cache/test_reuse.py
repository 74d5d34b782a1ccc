"""Every test runs on each kind of memory, and compares with a model that had nothing cached."""

import pytest

from llama_actors import Message
from tests.support.driving import GREEDY, assert_same, drain, fresh, gather, open_tiny, read
from tests.support.gate import gate
from tests.support.tiny import CHATML, words

pytestmark = pytest.mark.anyio

OPTIONS = GREEDY | {"max_tokens": 12}
SYSTEM = Message("system", words(200, 100))
SYSTEM_TOKENS = len("<system\n>") + 200
REPLY_OPENING_TOKENS = len("\n<assistant\n")


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [SYSTEM, *map(Message, roles, contents)]


def assert_reused(kind, reply, *, anywhere, at_checkpoint):
    assert reply.usage.cached_tokens == (anywhere if kind.rewindable else at_checkpoint)


async def test_the_same_prompt_twice(kind):
    async with kind.open() as model:
        first, second = [await model.generate(chat(words(30)), **OPTIONS) for _ in range(2)]
        total = first.usage.prompt_tokens
        assert first.usage.cached_tokens == 0
        assert_reused(kind, second, anywhere=total - 1, at_checkpoint=total - REPLY_OPENING_TOKENS)
        assert model.stats().prefilled_tokens == 2 * total - second.usage.cached_tokens
    assert_same(second, first)


async def test_the_next_turn_reuses_the_whole_conversation(kind):
    async with kind.open() as model:
        first = await model.generate(chat(words(30)), **OPTIONS)
        longer = chat(words(30), first.text, words(5, 1))
        second = await model.generate(longer, **OPTIONS)
    assert second.usage.cached_tokens == first.usage.prompt_tokens + 11
    assert_same(second, await fresh(kind.path, longer, **OPTIONS))


async def test_an_edited_history(kind):
    async with kind.open() as model:
        await model.generate(chat(words(30), words(9, 1), words(9, 2)), **OPTIONS)
        edited = chat(words(30), words(9, 3), words(9, 2))
        reply = await model.generate(edited, **OPTIONS)
    common = SYSTEM_TOKENS + len("\n<user\n>") + 30 + REPLY_OPENING_TOKENS
    assert_reused(kind, reply, anywhere=common, at_checkpoint=SYSTEM_TOKENS)
    assert_same(reply, await fresh(kind.path, edited, **OPTIONS))


async def test_a_template_that_rewrites_the_last_reply(kind):
    template = CHATML.replace("assistant\n", "assistant\n<think>")
    async with kind.open(chat_template=template) as model:
        first = await model.generate(chat(words(30)), **OPTIONS)
        longer = chat(words(30), first.text, words(5, 1))
        second = await model.generate(longer, **OPTIONS)
    opening = first.usage.prompt_tokens - 1
    assert_reused(kind, second, anywhere=opening, at_checkpoint=opening - REPLY_OPENING_TOKENS)
    async with open_tiny(kind.path, chat_template=template) as model:
        assert_same(second, await model.generate(longer, **OPTIONS))


async def test_a_busy_sequence_lends_its_prefix(kind):
    async with kind.open() as model, model.stream(chat(words(30)), **GREEDY | {"max_tokens": 400}) as busy:
        with gate(after=8) as held:
            await held.reached()
            async with model.stream(chat(words(30, 1)), **OPTIONS) as borrower:
                held.open()
                borrowed, lender = (await drain(borrower))[1], (await drain(busy))[1]
    assert_reused(kind, borrowed, anywhere=SYSTEM_TOKENS + len("\n<user\n"), at_checkpoint=SYSTEM_TOKENS)
    assert_same(borrowed, await fresh(kind.path, chat(words(30, 1)), **OPTIONS))
    assert_same(lender, await fresh(kind.path, chat(words(30)), max_tokens=400))


async def test_requests_that_arrive_together_compute_their_prefix_once(kind):
    prompts = [words(400, 100) + words(10, seed) for seed in range(8)]
    async with kind.open() as model:
        with gate() as held:
            streams = [await model.stream(prompt, **OPTIONS).__aenter__() for prompt in prompts]
            held.open()
            replies = [reply for _, reply in await gather(*map(drain, streams))]
        assert model.stats().prefilled_tokens < 400 + 8 * 40
    assert_same(replies[-1], await fresh(kind.path, prompts[-1], **OPTIONS))


async def test_a_prefix_comes_back_from_ram(kind):
    async with kind.open(slots=1) as model:
        first = await model.generate(words(300), **OPTIONS)
        await model.generate(words(300, 1), **OPTIONS)
        assert model.stats().ram_cache_bytes > 100_000
        again = await model.generate(words(300), **OPTIONS)
    assert again.usage.cached_tokens > 300
    assert_same(again, first)


async def test_a_cancelled_requests_work_is_still_good(kind):
    async with kind.open(slots=1) as model:
        async with model.stream(chat(words(30)), **GREEDY) as stream:
            await read(stream, 3)
        reply = await model.generate(chat(words(30)), **OPTIONS)
    assert reply.usage.cached_tokens > 230
    assert_same(reply, await fresh(kind.path, chat(words(30)), **OPTIONS))


@pytest.mark.parametrize(
    "tier", [{}, {"slots": 1}, {"slots": 1, "ram_cache_bytes": 0}], ids=["slot", "ram", "disk"]
)
async def test_scopes_share_nothing(kind, tier, tmp_path):
    async with kind.open(cache_dir=tmp_path, **tier) as model:
        together = await gather(*(model.generate(chat("hi"), cache_scope=scope, **OPTIONS) for scope in "ab"))
        later = await model.generate(chat("hi"), cache_scope="c", **OPTIONS)
        assert [reply.usage.cached_tokens for reply in [*together, later]] == [0, 0, 0]
        own = await model.generate(chat("hi", together[0].text, "more"), cache_scope="a", **OPTIONS)
    assert own.usage.cached_tokens > SYSTEM_TOKENS


async def test_the_same_raw_prompt_twice(kind):
    async with kind.open() as model:
        await model.complete(words(100), max_tokens=1)
        assert (await model.complete(words(100), max_tokens=1)).usage.cached_tokens == 99


async def test_sessions_that_share_a_system_prompt_take_turns_on_two_slots(kind):
    async with kind.open(slots=2) as model:
        sessions = [await model.session(name, system=SYSTEM.content) for name in "abc"]
        for turn in range(2):
            replies = [await chat.send(words(30, (turn, ord(chat.name))), **OPTIONS) for chat in sessions]
    for session, reply in zip(sessions, replies, strict=True):
        assert reply.usage.cached_tokens > SYSTEM_TOKENS + 50
        assert_same(reply, await fresh(kind.path, session.history[:-1], **OPTIONS))
