import pytest

from llama_actors import _native
from llama_actors.llama.hardware import gpus_among


@pytest.fixture(scope="module")
def anyio_backend():
    """All that differs from a CPU happens in the host, which has no event loop."""
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def gpus():
    found = gpus_among(_native.devices())
    if not found:
        backends = ", ".join(sorted({device.backend for device in _native.devices()}))
        pytest.exit(
            f"this build of llama.cpp finds no GPU, only: {backends}. Build for yours, as in "
            "`make test-gpu CMAKE_ARGS=-DGGML_CUDA=ON`. Mesa's software driver is used only with "
            "GGML_VK_VISIBLE_DEVICES=0.",
            returncode=pytest.ExitCode.TESTS_FAILED,
        )
    return found
