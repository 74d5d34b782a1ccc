"""However a request with images comes by its state, its reply is that of running alone, uncached."""

import os
import signal

import pytest

from llama_actors import MTP, Image, Message, PromptLookup
from tests.images.tiny_vision import OPTIONS, picture, write_projector
from tests.support.driving import assert_same, drain, gather, read
from tests.support.tiny import words

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    """What these tests check happens on the decode thread, so one event loop will do."""
    return "asyncio"


def about(*seeds, question=0, before=""):
    return Message(
        "user", before + words(6, question), images=[Image(picture(s), len(before)) for s in seeds]
    )


def assert_different(reply, other):
    with pytest.raises(AssertionError):
        assert_same(reply, other)


async def test_the_reply_depends_on_which_images_stand_where(seeing):
    text = words(6)
    prompts = [
        about(0, 1),
        about(1, 0),
        about(0, 2),
        Message("user", text, images=[picture(0), Image(picture(1), 5)]),
    ]
    first, *others = [await seeing.fresh(prompt) for prompt in prompts]
    for other in others:
        assert_different(other, first)


@pytest.mark.parametrize("batch_size", [40, 64])
async def test_batched_equals_alone(seeing, batch_size):
    prompts = [
        about(0),
        words(150),
        about(1, 2, before=words(70, 3)),
        about(0, question=1),
        words(3),
        about(3),
    ]
    async with seeing.open(batch_size=batch_size) as model:
        replies = await gather(*(model.generate(prompt, **OPTIONS) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_same(reply, await seeing.fresh(prompt))


@pytest.mark.parametrize("slots", [4, 1], ids=["in a slot", "in RAM"])
async def test_a_second_question_encodes_nothing_and_reads_only_its_text(seeing, slots):
    async with seeing.open(slots=slots) as model:
        await model.generate(about(0, 1), **OPTIONS)
        await model.generate(words(300), **OPTIONS)
        assert model.stats().encoded_tiles == 2 * seeing.tiles
        second = await model.generate(about(0, 1, question=1), **OPTIONS)
        assert model.stats().encoded_tiles == 2 * seeing.tiles
    assert second.usage.prompt_tokens - second.usage.cached_tokens < 50  # Markers are spelled out here.
    assert_same(second, await seeing.fresh(about(0, 1, question=1)))


async def test_a_session_resumes_from_disk_without_encoding(seeing, tmp_path):
    for question in (about(0), words(5, 1)):
        async with seeing.open(store=tmp_path / "chats.db", cache_dir=tmp_path / "cache") as model:
            chat = await model.session("alice")
            reply = await chat.send(question, **OPTIONS)
            encoded = model.stats().encoded_tiles
    assert encoded == 0
    assert_same(reply, await seeing.fresh(chat.history[:-1]))


async def test_a_question_after_reopening_finds_the_image_on_disk(seeing, tmp_path):
    for question in (0, 1):
        async with seeing.open(cache_dir=tmp_path) as model:
            reply = await model.generate(about(0, question=question), **OPTIONS)
            encoded = model.stats().encoded_tiles
    assert (encoded, reply.usage.prompt_tokens - reply.usage.cached_tokens < 50) == (0, True)
    assert_same(reply, await seeing.fresh(about(0, question=1)))


async def test_another_image_of_the_same_size_shares_only_what_came_before_it(seeing):
    async with seeing.open() as model:
        await model.generate(about(0, 1), **OPTIONS)
        reply = await model.generate(about(0, 2), **OPTIONS)
        assert model.stats().encoded_tiles >= 3 * seeing.tiles
    assert_same(reply, await seeing.fresh(about(0, 2)))


async def test_another_projector_does_not_find_the_first_ones_state(tiled, tmp_path):
    other, replies = write_projector(tmp_path / "other.gguf", "idefics3", seed=2), []
    for projector in (tiled.projector, other):
        async with tiled.open(cache_dir=tmp_path / "cache", projector=projector) as model:
            replies.append(await model.generate(about(0), **OPTIONS))
            assert model.stats().encoded_tiles == tiled.tiles
    assert_different(*replies)


async def test_requests_that_outgrow_the_cache_pause_and_go_on(seeing):
    prompts, options = [about(seed) for seed in range(4)], OPTIONS | {"max_tokens": 200}
    async with seeing.open(cache_size=512) as model:
        replies = await gather(*(model.generate(prompt, **options) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_same(reply, await seeing.fresh(prompt, **options))


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_stream_resumes_when_its_worker_dies(seeing_models, replicas):
    seeing = seeing_models["M-RoPE hybrid"]
    options = OPTIONS | {"max_tokens": 600, "temperature": 1, "seed": 5, "repeat_penalty": 1.2}
    async with (
        seeing.open(isolation="process", replicas=replicas) as model,
        model.stream(about(0), **options) as stream,
    ):
        await read(stream, 2)
        os.kill(max(model.stats().replicas, key=lambda replica: replica.active).pid, signal.SIGKILL)
        _, reply = await drain(stream)
        assert model.stats().encoded_tiles == 2
    assert_same(reply, await seeing.fresh(about(0), **options))


async def test_a_second_question_goes_to_the_replica_that_has_the_image(tiled):
    async with tiled.open(replicas=2, isolation="thread") as model:
        for question in range(3):
            await gather(*(model.generate(about(seed, question=question), **OPTIONS) for seed in (0, 1)))
        assert model.stats().encoded_tiles == 2 * tiled.tiles


async def test_prompt_lookup_drafts_after_an_image(seeing, seeing_models):
    """Also in place of a head."""
    speculation = MTP() if seeing is seeing_models["M-RoPE hybrid"] else PromptLookup()
    options = OPTIONS | {
        "max_tokens": 60,
        "temperature": 2,
        "seed": 1,
        "logit_bias": dict.fromkeys([70, 71], 100),
    }
    async with seeing.open(speculation=speculation) as model:
        reply = await model.generate(about(0), **options)
    assert 0 < reply.usage.accepted_tokens < reply.usage.drafted_tokens
    assert_same(reply, await seeing.fresh(about(0), **options))


async def test_an_mtp_head_drafts_only_for_the_streams_without_images(seeing_models):
    seeing, prompts = seeing_models["M-RoPE hybrid"], [about(0), words(9), about(0, question=1), words(90, 1)]
    async with seeing.open(speculation=MTP(), slots=2) as model:
        replies = await gather(*(model.generate(prompt, **OPTIONS) for prompt in prompts))
        assert model.stats().restarts == 0  # The native context refuses to draft after an image.
    assert all(reply.usage.accepted_tokens for reply in replies[1::2])
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_same(reply, await seeing.fresh(prompt))
