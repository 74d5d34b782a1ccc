import logging
import threading

import anyio
import pytest
import structlog

from llama_actors import LoadError, ModelSpec, open_model
from llama_actors.engine.protocol import ContextSettings
from llama_actors.llama.hardware import Footprint, choose_sizes
from llama_actors.sources import resolve
from tests.support import tiny
from tests.support.driving import GREEDY, fresh, open_tiny, until
from tests.support.tiny import words

pytestmark = pytest.mark.anyio


async def load_error(source, **options):
    with pytest.raises(LoadError) as caught:
        async with open_model(source, **options):
            pass
    return str(caught.value)


@pytest.mark.parametrize("isolation", ["thread", "process"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: None, "does not exist"),
        (lambda data: b"", "empty"),
        (lambda data: data[:2000], "truncated"),
        (lambda data: data[:-2000], "truncated"),
        (lambda data: b"hello, world, this is no model", "not a GGUF"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data.replace(b"llama", b"alpac"), "newer llama.cpp"),
    ],
)
async def test_a_bad_file_names_the_cause_and_the_remedy(tmp_path, dense, damage, message, isolation):
    path = tmp_path / "model.gguf"
    if (data := damage(dense.read_bytes())) is not None:
        path.write_bytes(data)
    assert message in await load_error(path, isolation=isolation)


async def test_an_embedding_model_cannot_chat():
    assert "embedding model" in await load_error(resolve("sentence-transformers/all-MiniLM-L6-v2"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_size": 2**24}, "lower context_size"),
        ({"kv_type": "q8_0", "flash_attention": False}, "flash_attn"),
        ({"adapters": ["/no/such/adapter.gguf"]}, "does not exist"),
    ],
)
async def test_options_that_cannot_be_met_are_refused_at_open(smollm, options, message):
    assert message in await load_error(smollm, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_ctx": 5}, TypeError, "n_ctx"),
        ({"slots": 0}, ValueError, "slots"),
        ({"slots": 257}, ValueError, "slots"),
        ({"context_size": 512, "cache_size": 256}, ValueError, "cannot exceed"),
        ({"kv_type": "q3"}, ValueError, "kv_type"),
        ({"isolation": "fork"}, ValueError, "isolation"),
        ({"speculation": "on"}, ValueError, "speculation"),
        ({"rope_factor": 2}, ValueError, "rope_scaling"),
        ({"progress": True}, TypeError, "progress"),
    ],
)
def test_bad_options_are_refused_before_anything_is_loaded(options, error, message):
    with pytest.raises(error, match=message):
        ModelSpec("never-read.gguf", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"kv_type": "q4_0"},
        {"kv_type": ("q8_0", "f16"), "flash_attention": False},
        {"rope_scaling": "linear", "rope_factor": 4},
        {"rope_scaling": "yarn", "rope_factor": 4, "rope_original_context": 512},
        {"rope_base": 100},
    ],
    ids=str,
)
async def test_context_options_reach_llama_cpp(dense, options):
    usual = await fresh(dense, words(40), max_tokens=10)
    async with open_tiny(dense, split_mode="none", gpu_layers=0, **options) as model:
        reply = await model.generate(words(40), max_tokens=10, **GREEDY)
    assert [entry.logprob for entry in reply.logprobs] != pytest.approx(
        [entry.logprob for entry in usual.logprobs], abs=1e-3
    )


async def test_an_adapter_changes_the_text_by_its_scale(tmp_path, dense):
    adapter = tiny.write_adapter(tmp_path / "adapter.gguf")
    texts = []
    for adapters in (None, {adapter: 0}, [adapter]):
        async with open_tiny(dense, adapters=adapters) as model:
            texts.append((await model.generate(words(9), max_tokens=30, temperature=0)).text)
    assert texts[0] == texts[1] != texts[2]


def test_defaults_fit_a_laptop_even_for_a_long_context_hybrid():
    footprint = Footprint(bytes_per_token=64 << 10, bytes_per_slot=200 << 20)
    sizes = choose_sizes(ContextSettings(), 262_144, footprint, memory_bytes=8 << 30)
    assert (sizes.context_size, sizes.cache_size, sizes.slots) == (16384, 16384, 2)


@pytest.mark.parametrize("isolation", ["thread", "process"])
async def test_progress_arrives_on_the_event_loop_and_reaches_the_end(dense, isolation):
    seen = []
    async with open_tiny(
        dense, isolation=isolation, progress=lambda step: seen.append((step, threading.current_thread()))
    ) as model:
        assert (model.info.architecture, model.info.context_size, model.info.slots) == ("llama", 2048, 4)
    assert {thread for _, thread in seen} == {threading.current_thread()}
    assert (seen[-1][0].stage, seen[-1][0].done, seen[-1][0].total) == ("load", 100, 100)


@pytest.mark.parametrize("isolation", ["thread", "process"])
async def test_loading_can_be_cancelled(smollm, isolation):
    earlier = set(threading.enumerate())
    with anyio.CancelScope() as scope:
        async with open_model(smollm, isolation=isolation, progress=lambda step: scope.cancel()):
            await anyio.sleep_forever()
    assert scope.cancelled_caught
    await until(
        lambda: not any("llama-actors" in thread.name for thread in {*threading.enumerate()} - earlier)
    )


async def test_the_blocks_own_exception_leaves_it_bare(dense):
    with pytest.raises(KeyError):
        async with open_tiny(dense):
            raise KeyError


async def test_llama_cpps_log_is_silent_until_someone_listens(dense, capfd, caplog):
    await fresh(dense, "hello", max_tokens=1)
    assert capfd.readouterr() == ("", "")
    with caplog.at_level(logging.DEBUG, "llama_actors"):
        await fresh(dense, "hello", max_tokens=1)
    assert "llama_model_loader" in caplog.text
    with structlog.testing.capture_logs() as events:
        await fresh(dense, "hello", max_tokens=1)
    structlog.reset_defaults()
    assert any("llama_model_loader" in event.get("line", "") for event in events)


async def test_an_open_model_has_no_work_left_in_threads_for_a_fork_to_cut_short(dense, monkeypatch):
    async def warm_up(self):
        await anyio.sleep(0.2)
        finished.append(True)

    finished = []
    monkeypatch.setattr("llama_actors.chat.prompts.Prompts.warm_up", warm_up)
    async with open_tiny(dense):
        assert finished


@pytest.mark.parametrize(
    ("options", "slots"),
    [
        ({}, (4, 12)),
        ({"idle_slots": 70}, (4, 70)),
        ({"flash_attention": False}, (4, 0)),
        ({"batch_size": 8}, (4, 3)),
        ({"slots": 100, "batch_size": 512}, (100, 155)),
        ({"slots": 256}, (255, 0)),
    ],
    ids=str,
)
async def test_idle_slots_are_added_where_they_are_free(dense, options, slots):
    async with open_tiny(dense, **{"idle_slots": None} | options) as model:
        assert (model.info.slots, model.info.idle_slots) == slots
        assert (await model.generate("Hello", max_tokens=2)).usage.completion_tokens == 2
