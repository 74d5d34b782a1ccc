"""Opens a model on the GPU or on the CPU, checks where it really went, and compares the two's replies."""

import re
from contextlib import asynccontextmanager, contextmanager

import pytest
from structlog.testing import capture_logs

from llama_actors import _native
from llama_actors.llama.hardware import gpus_among
from tests.support.driving import open_tiny

SHORT = {"temperature": 0, "logprobs": 3, "max_tokens": 16}
TOLERANCE = 0.06
"""For a log-probability. A GPU sums in half precision and in another order."""


@contextmanager
def buffers_on_gpus():
    """Yield a dict that, after the block, has the MiB that llama.cpp logged for each kind of GPU buffer."""
    names, sizes = [gpu.name for gpu in gpus_among(_native.devices())], {}
    with capture_logs() as events:
        yield sizes
    log = "\n".join(event["line"] for event in events if event["event"] == "llama.cpp")
    latest = {
        (device, kind): float(size)
        for device, kind, size in re.findall(r"(\w+) +(\w+) buffer size = +([\d.]+) MiB", log)
    }
    assert latest, "llama.cpp's log no longer names its buffers"
    for (device, kind), size in latest.items():
        if size and device.removesuffix("_Mapped") in names:
            sizes[kind] = sizes.get(kind, 0) + size


@asynccontextmanager
async def on_gpu(opening):
    with buffers_on_gpus() as buffers:
        async with opening as opened:
            yield opened
    assert buffers.keys() >= {"model", "compute"}


@asynccontextmanager
async def on_cpu(opening):
    """With `gpu_layers=0` alone, llama.cpp may still send large batches to a GPU."""
    others = [device for device in _native.devices() if device.kind in ("cpu", "accelerator")]
    with buffers_on_gpus() as buffers, pytest.MonkeyPatch.context() as patch:
        patch.setattr(_native, "devices", lambda: others)
        async with opening as opened:
            yield opened
    assert not buffers


def open_small(path, **options):
    """With the default cache type, since that is the one that GPUs have kernels for."""
    return open_tiny(path, **{"kv_type": "f16", "context_size": 1024} | options)


async def cpu_reply(path, prompt, **options):
    async with on_cpu(open_tiny(path, **options)) as model:
        return await model.generate(prompt, **SHORT)


def assert_agrees(reply, expected, tolerance=TOLERANCE):
    """The texts may part at a near-tie, and nothing after that can be compared."""
    assert reply.logprobs
    for got, wanted in zip(reply.logprobs, expected.logprobs, strict=True):
        assert [each.logprob for each in got.alternatives] == pytest.approx(
            [each.logprob for each in wanted.alternatives], abs=tolerance
        )
        if got.token != wanted.token:
            assert wanted.alternatives[0].logprob - wanted.alternatives[1].logprob < tolerance
            return
