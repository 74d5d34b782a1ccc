import pytest

from llama_actors.embeddings import actor
from tests.embeddings import faults
from tests.embeddings.encoders import write_encoder


@pytest.fixture(scope="session")
def encoder(tiny_folder):
    return write_encoder(tiny_folder / "encoder.gguf")


@pytest.fixture(scope="session")
def cross_encoder(tiny_folder):
    """It names no pooling, like older conversions."""
    return write_encoder(tiny_folder / "cross-encoder.gguf", classifier=True, pooling=None)


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(actor, "PoolHostSpec", faults.FaultySpec)
    monkeypatch.setattr(faults, "bench", faults.Bench())
    return faults.bench
