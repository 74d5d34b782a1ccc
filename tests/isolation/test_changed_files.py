"""A model never goes on with other files than those that it opened."""

import os
import shutil
import signal
import traceback

import pytest

from llama_actors import MTP, ActorStopped, LoadError
from tests.support import tiny
from tests.support.driving import GREEDY, assert_same, open_tiny

pytestmark = pytest.mark.anyio

OPTIONS = GREEDY | {"max_tokens": 4}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def causes(caught):
    return "".join(traceback.format_exception(caught.value))


async def test_a_restart_refuses_other_weights_of_the_same_size(tmp_path):
    path, other = (tiny.write_dense(tmp_path / f"{seed}.gguf", seed) for seed in (1, 2))
    assert path.stat().st_size == other.stat().st_size
    with pytest.raises((ActorStopped, LoadError)) as caught:  # noqa: PT012 (the failure may also end the block)
        async with open_tiny(path, isolation="process", max_restarts=1) as model:
            other.replace(path)
            os.kill(model.stats().pid, signal.SIGKILL)
            await model.generate("Hello", **OPTIONS)
    assert f"LoadError: {path} has changed since the model was opened: its content differs" in causes(caught)


async def test_a_restart_refuses_a_file_that_was_truncated_under_the_worker(tmp_path):
    path = tiny.write_dense(tmp_path / "model.gguf")
    size = path.stat().st_size
    with pytest.raises((ActorStopped, LoadError)) as caught:  # noqa: PT012
        async with open_tiny(path, isolation="process", max_restarts=1) as model:
            os.truncate(path, 1000)
            await model.generate("Hello", **OPTIONS)
    assert f"it had {size:,} bytes and now has 1,000" in causes(caught)


async def test_a_restart_accepts_the_same_bytes_copied_into_place(dense, tmp_path):
    path = shutil.copy(dense, tmp_path / "model.gguf")
    async with open_tiny(path, isolation="process") as model:
        expected = await model.generate("Hello", **OPTIONS)
        shutil.copy(dense, tmp_path / "copy.gguf").replace(path)
        os.kill(model.stats().pid, signal.SIGKILL)
        assert_same(await model.generate("Hello", **OPTIONS), expected)


@pytest.mark.parametrize("changed", ["weights", "adapter", "head"])
async def test_a_dedicated_context_refuses_a_changed_file_and_the_model_goes_on(dense, tmp_path, changed):
    def write(name, seed):
        if changed == "head":
            return tiny.write_hybrid(tmp_path / name, seed, trunk=False)
        return (tiny.write_adapter if changed == "adapter" else tiny.write_dense)(tmp_path / name, seed)

    path = write("file.gguf", 1)
    source, options = {
        "weights": (path, {}),
        "adapter": (dense, {"adapters": [path]}),
        "head": (tiny.write_hybrid(tmp_path / "trunk.gguf"), {"speculation": MTP(head=path)}),
    }[changed]
    async with open_tiny(source, **options) as model:
        write("other.gguf", 2).replace(path)
        with pytest.raises(LoadError, match=r"file\.gguf has changed"):
            await model.session("alice", dedicated=True)
        assert (await model.generate("Hello", **OPTIONS)).finish_reason == "length"


async def test_a_running_model_follows_a_grammar_without_looking_at_its_file(dense, tmp_path):
    path = shutil.copy(dense, tmp_path / "model.gguf")
    async with open_tiny(path) as model:
        path.unlink()
        assert (await model.generate("Hello", regex="ab")).text == "ab"
