import pytest

from tests.typed.walks import Walker


@pytest.fixture(scope="session")
def walker(smollm):
    return Walker(smollm)
