import pytest

from tests.embeddings.conftest import bench, encoder
from tests.replicas import nodes
from tests.replicas.brake import BrakedSpec

__all__ = ["bench", "encoder"]


@pytest.fixture(scope="session")
def cluster():
    """Its GPU exists only in Ray's books."""
    with nodes.running() as running:
        running.add(num_cpus=2, num_gpus=1)
        running.add(num_cpus=2)
        yield running


@pytest.fixture(scope="module")
def braked():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llama_actors.model.actor.ModelHostSpec", BrakedSpec)
        yield
