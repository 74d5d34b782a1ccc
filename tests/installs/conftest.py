import asyncio

import pytest

from tests.installs import commands, generate


@pytest.fixture(scope="session")
def pinned():
    return commands.compiled_llama()


@pytest.fixture(scope="session")
def expected_text(dense):
    text = asyncio.run(generate.complete(str(dense)))
    assert text
    return text
