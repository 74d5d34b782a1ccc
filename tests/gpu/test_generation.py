"""Each reply from the GPU is checked against one that the CPU computed from nothing."""

import threading

import pytest

from llama_actors import MTP, open_model
from llama_actors.llama.fitting import Placement, layers_of
from llama_actors.llama.weights import tensor_sizes
from tests.gpu.comparing import (
    SHORT,
    TOLERANCE,
    assert_agrees,
    buffers_on_gpus,
    cpu_reply,
    on_cpu,
    on_gpu,
    open_small,
)
from tests.models import written
from tests.support import tiny
from tests.support.driving import before, drain, gather, open_tiny, until
from tests.support.tiny import words

pytestmark = [pytest.mark.gpu, pytest.mark.anyio]
each_memory = pytest.mark.parametrize(
    ("path", "speculation"),
    [("dense", "off"), ("sliding_window", "off"), ("hybrid", "off"), ("hybrid", MTP())],
    indirect=["path"],
    ids=str,
)


@pytest.fixture
def path(request):
    return request.getfixturevalue(request.param)


async def test_by_default_a_real_model_and_its_cache_go_to_the_gpu(smollm):
    prompt = "What is the capital of France?"
    with buffers_on_gpus() as buffers:
        async with open_model(smollm) as model:
            reply = await model.generate(prompt, **SHORT)
    assert buffers["model"] * 2**20 > 0.95 * model.info.weights_bytes
    assert buffers["KV"] > 0
    assert "Paris" in reply.text
    # A CPU rounds activations to 8 bits.
    assert_agrees(reply, await cpu_reply(smollm, prompt), tolerance=0.5)


@each_memory
async def test_a_batch_on_a_shared_prefix_agrees(path, speculation):
    prompts = [words(80) + words(5 + 9 * seed, seed) for seed in (1, 2, 3)]
    async with on_gpu(open_small(path, speculation=speculation)) as model:
        replies = await gather(*(model.generate(prompt, **SHORT) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_agrees(reply, await cpu_reply(path, prompt))
    assert sum(reply.usage.cached_tokens >= 80 for reply in replies) == 2


@pytest.mark.parametrize("path", ["dense", "sliding_window", "hybrid"], indirect=True)
async def test_the_comparison_notices_wrong_state_early_in_the_context(path):
    expected = await cpu_reply(path, words(20, seed=1) + words(60))
    async with on_gpu(open_small(path)) as model:
        reply = await model.generate(words(20, seed=2) + words(60), **SHORT)
    with pytest.raises(AssertionError):
        assert_agrees(reply, expected)


async def test_mtp_drafts_are_both_accepted_and_rolled_back(hybrid):
    long = SHORT | {"max_tokens": 80}
    async with on_gpu(open_small(hybrid, speculation=MTP(3))) as model:
        reply = await model.generate(words(30), **long)
    async with on_cpu(open_small(hybrid)) as model:
        assert_agrees(reply, await model.generate(words(30), **long))
    assert 0 < reply.usage.accepted_tokens < reply.usage.drafted_tokens


@each_memory
@pytest.mark.parametrize("prompt_tokens", [9, 300], ids=["decode", "prefill"])
async def test_a_cancel_costs_at_most_one_step_and_leaves_the_state_sound(path, speculation, prompt_tokens):
    prompt, steps, cancelled = words(prompt_tokens), [], threading.Event()

    def hold_the_third(entries, masks):
        steps.append(entries)
        if len(steps) == 3:
            cancelled.wait()

    async with on_gpu(open_small(path, slots=1, speculation=speculation)) as model:
        with before("run", hold_the_third):
            async with model.stream(prompt, temperature=0) as stream:
                await until(lambda: len(steps) == 3)
                stream.cancel()
                cancelled.set()
                assert ((await drain(stream))[1].finish_reason, len(steps)) == ("cancelled", 3)
        reply = await model.generate(prompt, **SHORT)
    assert_agrees(reply, await cpu_reply(path, prompt))


@each_memory
@pytest.mark.parametrize("tier", ["ram", "disk"])
async def test_a_session_goes_on_from_its_snapshot(path, speculation, tier, tmp_path):
    options = {"slots": 1, "speculation": speculation, "store": tmp_path / "chats.db", "cache_dir": tmp_path}
    async with on_gpu(open_small(path, **options)) as model:
        chat = await model.session("chat")
        await chat.send(words(100), **SHORT)
        if tier == "ram":
            await model.generate(words(100, seed=1), **SHORT)  # This takes the only slot.
            reply = await chat.send(words(5, seed=2), **SHORT)
    if tier == "disk":
        async with on_gpu(open_small(path, **options)) as model:
            chat = await model.session("chat")
            reply = await chat.send(words(5, seed=2), **SHORT)
    assert reply.usage.cached_tokens >= 100
    assert_agrees(reply, await cpu_reply(path, chat.history[:-1]))


async def test_a_snapshot_from_the_cpu_is_used_or_rebuilt(dense, tmp_path):
    async with on_cpu(open_small(dense, cache_dir=tmp_path)) as model:
        expected = await model.generate(words(100), **SHORT)
    async with on_gpu(open_small(dense, cache_dir=tmp_path)) as model:
        assert_agrees(await model.generate(words(100), **SHORT), expected)


@pytest.mark.parametrize(
    "options", [{"gpu_layers": 2}, {"flash_attention": False}, {"kv_type": "q8_0"}], ids=str
)
async def test_other_settings_agree(dense, options):
    async with on_gpu(open_small(dense, **options)) as model:
        reply = await model.generate(words(70), **SHORT)
    same_type = {"kv_type": options.get("kv_type", "f32")}
    assert_agrees(
        reply, await cpu_reply(dense, words(70), **same_type), 0.5 if "kv_type" in options else TOLERANCE
    )


async def test_dedicated_sessions_and_an_adapter_share_the_gpu(dense, tmp_path):
    adapters = [tiny.write_adapter(tmp_path / "adapter.gguf")]
    expected = await cpu_reply(dense, words(9), adapters=adapters)
    async with on_gpu(open_small(dense, adapters=adapters)) as model:
        sessions = [await model.session(str(number), dedicated=number < 2) for number in range(4)]
        for reply in await gather(*(session.send(words(9), **SHORT) for session in sessions)):
            assert_agrees(reply, expected)


async def test_a_worker_process_uses_the_gpu_although_its_parent_has(dense):
    async with on_gpu(open_small(dense, isolation="process")) as model:
        reply = await model.generate(words(70), **SHORT)
    assert_agrees(reply, await cpu_reply(dense, words(70)))


@pytest.mark.parametrize("cpu_moe", [False, 1, True])
async def test_experts_may_stay_on_the_cpu(tmp_path, cpu_moe):
    path, prompt = written.write("llama-moe", tmp_path), list(range(40))
    with buffers_on_gpus() as buffers:
        async with open_small(path, cpu_moe=cpu_moe, context_size=256) as model:
            reply = await model.complete(prompt, **SHORT)
    async with on_cpu(open_tiny(path, context_size=256)) as reference:
        assert_agrees(reply, await reference.complete(prompt, **SHORT))
    layers = layers_of(tensor_sizes((bytes(path),)))
    foretold = sum(Placement(len(layers), model.info.cpu_moe, ()).loads(layers))
    assert model.info.cpu_moe == (2 if cpu_moe is True else cpu_moe)
    assert buffers["model"] * 2**20 == pytest.approx(foretold, rel=0.02)
