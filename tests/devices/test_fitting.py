"""Fitting a model to described GPUs."""

import pytest

from llama_actors import _native
from llama_actors.engine.protocol import WeightsSettings
from llama_actors.llama.fitting import Layer, Needs, Placement, layers_of, place
from llama_actors.llama.weights import tensor_sizes
from tests.devices.test_gpus import GIB, device
from tests.models import written

DENSE = [Layer(GIB)] * 20 + [Layer(2 * GIB)]
EXPERTS = [Layer(GIB)] * 2 + [Layer(4 * GIB, 3 * GIB + GIB // 2)] * 18 + [Layer(2 * GIB)]
"""Two dense layers, as in DeepSeek and GLM. Without its experts it has 13 GiB."""
NEEDS = Needs(cache_bytes=5 * GIB, compute_bytes=GIB // 2)
"""A quarter of a GiB for each layer, and with the margin, one for each GPU."""


def cards(*sizes):
    return [device(f"CUDA{number}", free=free, total=100) for number, free in enumerate(sizes)]


@pytest.mark.parametrize(
    ("layers", "gpus", "options", "expected"),
    [
        (DENSE, cards(28), {}, (21, 0, ())),
        (DENSE, cards(27.9), {}, (20, 0, ())),
        (DENSE, cards(8), {}, (5, 0, ())),
        (DENSE, cards(2.9), {}, (0, 0, ())),
        (DENSE, cards(100), {"neighbours": 10}, (6, 0, ())),
        (DENSE, cards(8), {"gpu_layers": -1}, (21, 0, ())),
        (DENSE, cards(80), {"gpu_layers": 7}, (7, 0, ())),
        (DENSE, cards(8), {"cpu_moe": True}, (5, 0, ())),
        (DENSE, [device("Vulkan0", free=0, total=0)], {}, (21, 0, ())),
        (DENSE, [], {"cpu_moe": True}, (0, 0, ())),
        (DENSE, cards(24, 24), {}, (21, 0, ())),
        (DENSE, cards(24, 8), {"tensor_split": (1, 1)}, (11, 0, (1, 1))),
        (DENSE, cards(24, 0.5), {"tensor_split": (1, 0)}, (17, 0, (1, 0))),
        (EXPERTS, cards(82), {}, (21, 0, ())),
        (EXPERTS, cards(81), {}, (21, 3, ())),
        (EXPERTS, cards(24), {}, (21, 19, ())),
        (EXPERTS, cards(19), {}, (21, 20, ())),
        (EXPERTS, cards(9), {}, (9, 20, ())),
        (EXPERTS, cards(24), {"cpu_moe": False}, (5, 0, ())),
        (EXPERTS, cards(24), {"cpu_moe": 17}, (15, 17, ())),
        (EXPERTS, cards(90), {"cpu_moe": True}, (21, 20, ())),
        (EXPERTS, cards(8), {"gpu_layers": -1, "cpu_moe": 99}, (21, 20, ())),
        # The layers that keep their experts are the last, so equal shares would overfill the second.
        (EXPERTS, cards(24, 24), {}, (21, 14, (16, 5))),
    ],
)
def test_what_fits_goes_to_the_gpus(layers, gpus, options, expected):
    assert place(WeightsSettings(parts=(), **options), layers, gpus, NEEDS) == expected


def test_layers_and_experts_are_found_in_a_real_file(tmp_path):
    sizes = tensor_sizes((bytes(written.write("gpt-oss-moe", tmp_path)),))
    *blocks, output = layers_of(sizes)
    assert len(blocks) == 2
    assert all(block.bytes / 2 < block.expert_bytes < block.bytes for block in blocks)
    assert sum(layer.bytes for layer in [*blocks, output]) == sum(sizes.values()) - sizes["token_embd.weight"]
    assert Placement(3, 1, ()).loads([*blocks, output])[0] == blocks[0].bytes - blocks[0].expert_bytes


def test_tied_embeddings_count_for_the_output():
    assert layers_of({"token_embd.weight": 7, "output_norm.weight": 1, "blk.0.attn_q.weight": 2}) == [
        (2, 0),
        (8, 0),
    ]


@pytest.mark.parametrize("kind", ["dense", "sliding_window", "hybrid"])
def test_a_dry_run_foretells_the_buffers_of_a_real_context(kind, request):
    path, parameters = bytes(request.getfixturevalue(kind)), _native.ContextParameters()
    parameters.cache_size, parameters.sequences = 8192, 4
    needs = Needs.from_log(_native.Context(_native.Model(path, dry_run=True), parameters).opening_log)
    real = [
        line for line in _native.Context(_native.Model(path), parameters).opening_log if "buffer size" in line
    ]
    cache, compute = (
        sum(float(line.split()[-2]) * 2**20 for line in real if any(word in line for word in words))
        for words in ([" KV ", " RS "], [" compute "])
    )
    assert cache > 0
    assert needs == pytest.approx((cache, compute), rel=0.05)
