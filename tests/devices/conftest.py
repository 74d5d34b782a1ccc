import pytest

from tests.devices.peers import Relay, Worker


@pytest.fixture(scope="module")
def anyio_backend():
    """Everything here that differs from a local model happens in the host, which has no event loop."""
    return "asyncio"


@pytest.fixture(scope="session")
def workers():
    first, second = Worker(), Worker()
    with first, second:
        yield first, second


@pytest.fixture
def servers(workers):
    return [worker.address for worker in workers]


@pytest.fixture
def relays(workers):
    with Relay(workers[0]) as first, Relay(workers[1]) as second:
        yield first, second
