import pytest

from llama_actors.models import resolve
from tests.support import tiny


@pytest.fixture(scope="module", params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def smollm():
    """The real thing. It is downloaded and converted once, and the run fails if it cannot be."""
    return resolve("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tiny")


@pytest.fixture(scope="session")
def dense(tiny_folder):
    return tiny.write_dense(tiny_folder / "dense.gguf")


@pytest.fixture(scope="session")
def hybrid(tiny_folder):
    return tiny.write_hybrid(tiny_folder / "hybrid.gguf")


@pytest.fixture(scope="session")
def sliding_window(tiny_folder):
    return tiny.write_sliding_window(tiny_folder / "sliding-window.gguf")
