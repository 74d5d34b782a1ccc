"""What depends on local GPUs, with descriptions of some in place of the real thing."""

import threading
from types import SimpleNamespace

import pytest

from llama_actors import MTP, LoadError, _native, open_embedder, open_model
from llama_actors.engine.protocol import WeightsSettings
from llama_actors.llama.backend import LlamaContext
from llama_actors.llama.hardware import choose_gpus, room_for_cache
from tests.embeddings.encoders import write_encoder
from tests.support.driving import GREEDY, assert_same, before, drain, fresh, open_tiny, until
from tests.support.tiny import words

GIB = 1 << 30


def device(name, kind="gpu", address="", free=8, total=8):
    return SimpleNamespace(
        name=name,
        description="a card",
        kind=kind,
        backend=name.rstrip("0123456789"),
        address=address,
        free_bytes=free * GIB,
        total_bytes=total * GIB,
    )


CPU, BLAS, REMOTE = device("CPU", "cpu"), device("BLAS", "accelerator"), device("RPC0", "remote")
CARDS = [device("CUDA0", address="a"), device("CUDA1", address="b")]
BUILT_IN = [device("Vulkan1", "integrated"), device("SYCL0", "integrated")]


@pytest.mark.parametrize(
    ("devices", "options", "names"),
    [
        ([CPU, BLAS], {}, []),
        ([CPU, *CARDS, REMOTE], {}, ["RPC0", "CUDA0", "CUDA1"]),
        ([*CARDS, device("Vulkan0", address="a"), *BUILT_IN], {}, ["CUDA0", "CUDA1"]),
        ([*BUILT_IN, REMOTE], {}, ["RPC0", "Vulkan1"]),
        (CARDS, {"split_mode": "none", "main_gpu": 1}, ["CUDA1"]),
    ],
)
def test_each_gpu_is_used_once_and_an_integrated_one_only_if_there_is_no_other(devices, options, names):
    assert [gpu.name for gpu in choose_gpus(WeightsSettings(parts=(), **options), devices)] == names


@pytest.mark.parametrize("options", [{"split_mode": "none", "main_gpu": 2}, {"tensor_split": (1, 1, 1)}])
def test_asking_for_a_gpu_too_many_lists_those_there_are(options):
    with pytest.raises(LoadError, match=r"0 is CUDA0 \(a card\), 1 is CUDA1"):
        choose_gpus(WeightsSettings(parts=(), **options), CARDS)


@pytest.mark.parametrize(
    ("gpus", "options", "budget", "most", "tightest"),
    [
        ([], {}, 64, 64, "this machine"),
        ([], {"neighbours": 4}, 16, 64, "this machine"),
        (CARDS, {"gpu_layers": 0}, 64, 64, "this machine"),
        ([device("Vulkan0", free=0, total=0)], {}, 64, 64, "this machine"),
        ([device("CUDA0", free=1)], {}, 4, 8, "CUDA0"),
        ([device("CUDA0", free=0)], {}, 0, 8, "CUDA0"),
        ([device("CUDA0", free=1)], {"gpu_layers": 11}, 8, 16, "CUDA0"),
        ([device("CUDA0", free=7)], {"gpu_layers": 2}, 64 / 0.95, 64 / 0.95, "this machine"),
        ([REMOTE], {}, 16, 8, "RPC0"),
        (CARDS, {}, 48, 16, "CUDA0"),
        (CARDS, {"tensor_split": (0, 1)}, 16, 8, "CUDA1"),
    ],
)
def test_the_room_for_a_cache_follows_the_layers(gpus, options, budget, most, tightest):
    settings = WeightsSettings(parts=(), **options)
    room = room_for_cache(settings, gpus, layers=20, weights_bytes=4 * GIB, memory_bytes=64 * GIB)
    assert (room.budget_bytes / GIB, room.most_bytes / GIB) == pytest.approx((budget, most))
    assert room.tightest.startswith(tightest)


@pytest.mark.anyio
@pytest.mark.parametrize("opener", [open_model, open_embedder])
@pytest.mark.parametrize("layers", [-1, 1])
async def test_asking_for_a_gpu_where_there_is_none_says_how_to_get_one(
    opener, layers, dense, tmp_path, monkeypatch
):
    monkeypatch.setattr(_native, "devices", lambda: [CPU])
    path = dense if opener is open_model else write_encoder(tmp_path / "encoder.gguf")
    with pytest.raises(LoadError, match=f"gpu_layers={layers} needs a GPU.*-DGGML_CUDA=ON"):
        async with opener(path, gpu_layers=layers):
            pass


@pytest.mark.anyio
@pytest.mark.parametrize(("kind", "speculation"), [("dense", "off"), ("hybrid", MTP())])
@pytest.mark.parametrize("prompt_tokens", [9, 1000], ids=["decode", "prefill"])
async def test_without_the_abort_callback_a_cancel_costs_at_most_the_step_under_way(
    request, monkeypatch, kind, speculation, prompt_tokens
):
    monkeypatch.setattr(LlamaContext, "set_interrupted", lambda self, value: None)
    path, prompt = request.getfixturevalue(kind), words(prompt_tokens)
    steps, cancelled = [], threading.Event()

    def hold_the_third(entries, masks):
        steps.append(entries)
        if len(steps) == 3:
            cancelled.wait()

    async with open_tiny(path, slots=1, speculation=speculation) as model:
        with before("run", hold_the_third):
            async with model.stream(prompt, **GREEDY) as stream:
                await until(lambda: len(steps) == 3)
                stream.cancel()
                cancelled.set()
                assert ((await drain(stream))[1].finish_reason, len(steps)) == ("cancelled", 3)
        reply = await model.generate(prompt, max_tokens=20, **GREEDY)
    assert_same(reply, await fresh(path, prompt, max_tokens=20))
