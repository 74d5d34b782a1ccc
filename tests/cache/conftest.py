from dataclasses import dataclass
from pathlib import Path

import pytest

from llama_actors import MTP
from tests.support.driving import open_tiny


@dataclass
class Kind:
    path: Path
    rewindable: bool
    speculation: object

    def open(self, **options):
        return open_tiny(self.path, speculation=self.speculation, **options)


@pytest.fixture
def anyio_backend():
    """What these tests check happens on the decode thread, so one event loop will do."""
    return "asyncio"


@pytest.fixture(params=["dense", "sliding_window", "hybrid", "hybrid with MTP"])
def kind(request):
    name, _, drafter = request.param.partition(" with ")
    return Kind(request.getfixturevalue(name), name == "dense", MTP() if drafter else "off")
