"""How a node that does not share the application's disk finds the model."""

import os
import shutil

import pytest

from llama_actors import LoadError
from llama_actors.hosting.files import Origin
from llama_actors.sources import resolve
from tests.sources.checkpoints import save_llama


def test_a_node_without_the_applications_file_makes_its_own_from_the_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMA_ACTORS_CACHE", str(tmp_path / "application"))
    save_llama(tmp_path / "checkpoint")
    parts = (os.fsencode(resolve("checkpoint")),)
    origin = Origin.of("checkpoint", None, parts)

    monkeypatch.chdir("/")
    monkeypatch.setenv("LLAMA_ACTORS_CACHE", str(tmp_path / "node"))
    assert origin.find(parts) == parts
    shutil.rmtree(tmp_path / "application")
    assert origin.find(parts)[0].startswith(bytes(tmp_path / "node"))


def test_a_missing_or_different_file_is_refused(dense, tmp_path):
    parts = (bytes(path := shutil.copy(dense, tmp_path / "model.gguf")),)
    origin = Origin.of(path, None, parts)
    path.write_bytes(dense.read_bytes() + b"more")
    with pytest.raises(LoadError, match="differs from the application's copy"):
        origin.find(parts)
    path.unlink()
    with pytest.raises(LoadError, match=r"model\.gguf does not exist"):
        origin.find(parts)
