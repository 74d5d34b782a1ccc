import pytest

from tests.speculation import drafters
from tests.support.driving import sampled

SAMPLE = {"small model", "one head", "several heads", "assistant", "eagle3", "dflash"}
"""One pair for each kind of drafter. `make test-models` runs them all."""


@pytest.fixture
def anyio_backend():
    """What these tests check happens on the decode thread, so one event loop will do."""
    return "asyncio"


@pytest.fixture(scope="module", params=sampled(SAMPLE, drafters.NAMES))
def pair(request, tmp_path_factory):
    return drafters.write_pair(request.param, tmp_path_factory.mktemp("pair"))
