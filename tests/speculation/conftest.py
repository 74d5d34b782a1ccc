import pytest

from tests.speculation import drafters


@pytest.fixture
def anyio_backend():
    """What these tests check happens on the decode thread, so one event loop will do."""
    return "asyncio"


@pytest.fixture(scope="module", params=drafters.NAMES)
def pair(request, tmp_path_factory):
    return drafters.write_pair(request.param, tmp_path_factory.mktemp("pair"))
