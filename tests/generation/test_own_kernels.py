"""Choosing our CPU kernels, and what they do to a trained model."""

import math

import pytest
from structlog.testing import capture_logs

from benchmarks.perplexity import logprobs, passages
from llama_actors import _native, open_embedder
from tests.support.driving import open_tiny

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(
    ("options", "used"),
    [
        ({"kv_type": "f16"}, True),
        ({"kv_type": "q8_0"}, True),
        ({"kv_type": ("q8_0", "f16"), "isolation": "process"}, True),
        ({"attention": "upstream"}, False),
        ({"attention": "upstream", "isolation": "process"}, False),
        ({"kv_type": "q4_0"}, False),
        ({"flash_attention": False}, False),
    ],
    ids=str,
)
async def test_a_model_says_whose_kernels_it_runs(dense, options, used):
    async with open_tiny(dense, **options) as model:
        assert model.info.kernels == (_native.kernel_set() if used else "upstream")


@pytest.mark.parametrize("embeds", [False, True])
async def test_kernels_that_fail_their_check_are_passed_over_with_a_warning(dense, monkeypatch, embeds):
    def disagree():
        raise _native.NativeError("they disagree")

    monkeypatch.setattr(_native, "kernel_set", disagree)
    with capture_logs() as events:
        if embeds:
            async with open_embedder(dense, pooling="last") as pool:
                assert len(await pool.embed(["Hello"])) == 1
        else:
            async with open_tiny(dense) as model:
                assert model.info.kernels == "upstream"
                assert (await model.generate("Hello", max_tokens=3)).usage.completion_tokens == 3
    warnings = [(event["event"], event["reason"]) for event in events if event["log_level"] == "warning"]
    assert warnings == [("own kernels not used", "they disagree")]


def test_a_trained_model_finds_a_text_as_likely_as_under_llama_cpps_kernels(smollm):
    """llama.cpp rounds each layer's input to 8 bits, so it is the less exact, and single tokens differ."""
    model = _native.Model(bytes(smollm))
    [text] = passages(model, 1, 400)
    ours, theirs = (logprobs(model, text, own_kernels=own) for own in (True, False))
    assert ours != theirs
    assert ours == pytest.approx(theirs, abs=0.6)
    assert math.exp((sum(theirs) - sum(ours)) / len(ours)) == pytest.approx(1, abs=0.015)


def test_with_our_kernels_a_token_is_as_likely_alone_as_in_a_batch(smollm):
    """Where llama.cpp keeps the linear layers, as on Arm, its rounding moves single tokens further."""
    model = _native.Model(bytes(smollm))
    [text] = passages(model, 1, 100)
    alone, batched = (logprobs(model, text, own_kernels=True, rows=rows) for rows in (1, 32))
    assert alone == pytest.approx(batched, abs=0.6 if _native.kernel_set() == "neon" else 0.01)
