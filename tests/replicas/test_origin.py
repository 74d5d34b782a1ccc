"""How a node that does not share the application's disk finds the model."""

import shutil

import pytest

from llama_actors import LoadError
from llama_actors.hosting.files import find_files
from llama_actors.llama.weights import check_files
from llama_actors.model.options import parse_model_options
from tests.sources.checkpoints import save_llama
from tests.speculation.drafters import write_eagle3

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


async def opened(source):
    return await find_files(parse_model_options(source, {}).hosting, lambda progress: None)


def on_a_node(files):
    """What a Ray actor does before it loads."""
    weights = files.origin.find(files.weights)
    check_files(weights)
    return weights.parts


async def test_a_node_without_the_applications_file_makes_its_own_from_the_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMA_ACTORS_CACHE", str(tmp_path / "application"))
    save_llama(tmp_path / "checkpoint")
    files = await opened("checkpoint")

    monkeypatch.chdir("/")
    monkeypatch.setenv("LLAMA_ACTORS_CACHE", str(tmp_path / "node"))
    assert on_a_node(files) == files.weights.parts
    shutil.rmtree(tmp_path / "application")
    assert on_a_node(files)[0].startswith(bytes(tmp_path / "node"))


async def test_a_missing_or_different_file_is_refused(dense, tmp_path):
    files = await opened(path := shutil.copy(dense, tmp_path / "model.gguf"))
    path.write_bytes(dense.read_bytes() + b"more")
    with pytest.raises(LoadError, match=r"it had [\d,]+ bytes and now has"):
        on_a_node(files)
    path.unlink()
    with pytest.raises(LoadError, match=r"model\.gguf does not exist"):
        on_a_node(files)


async def test_a_node_does_without_a_head_that_only_the_application_found(dense, tmp_path):
    head = write_eagle3(tmp_path / "eagle3-tiny.gguf")
    files = await opened(shutil.copy(dense, tmp_path / "tiny.gguf"))
    assert files.weights.drafter_parts == (bytes(head),)
    head.unlink()
    assert on_a_node(files) == files.origin.find(files.weights).files
