import pytest
from typer.testing import CliRunner

from llama_actors.cli import app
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


@pytest.fixture
def embed(encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *arguments, name="in.txt"):
        (tmp_path / name).write_text(content)
        return CliRunner().invoke(app, ["embed", str(encoder), name, *arguments], catch_exceptions=False)

    return run
