import gc
import signal

import pytest
import structlog
from hypothesis import HealthCheck, settings

from llama_actors.sources import resolve
from tests.support import tiny

# Fixed seeds, and no verdict that depends on speed. --hypothesis-profile=search looks for new faults.
settings.register_profile(
    "suite", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("search", settings.get_profile("suite"), derandomize=False, max_examples=2000)
settings.load_profile("suite")


def pytest_collection_finish():
    """Every full garbage collection would otherwise walk all the tests and all that they import."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_works():
    """A shell's background job ignores SIGINT, and so would every program that a test starts."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    """`capture_logs` leaves structlog configured, and then every later test's events would be printed."""
    was_configured = structlog.is_configured()
    yield
    if not was_configured:
        structlog.reset_defaults()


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
