"""Native memory is large and the collector does not know it, so none may wait for a collection."""

import gc
import weakref

import pytest

from llama_actors import InvalidConstraint, _native
from tests.support.driving import open_tiny

pytestmark = pytest.mark.anyio


@pytest.fixture
def made(monkeypatch):
    """The contexts and weights that are still alive, with the collector off."""
    alive = weakref.WeakSet()
    initialize = _native.Context.__init__

    def record(context, model, *arguments):
        initialize(context, model, *arguments)
        alive.update([model, context])

    monkeypatch.setattr(_native.Context, "__init__", record)
    gc.disable()
    yield alive
    gc.enable()


async def test_closing_a_model_frees_its_context_and_weights_at_once(dense, tmp_path, made):
    async with open_tiny(dense, cache_dir=tmp_path, speculation="auto") as model:
        await model.generate("Hello", choices=["yes", "no"])
        with pytest.raises(InvalidConstraint):
            await model.generate("Hello", grammar="start: <|no such token|>")
        await (await model.session("alice")).send("Hello", max_tokens=4)
        assert len(made) == 2
    assert not made


async def test_closing_a_dedicated_session_frees_its_context_at_once(dense, made):
    async with open_tiny(dense) as model:
        session = await model.session("alice", dedicated=True)
        await session.send("Hello", max_tokens=4)
        assert len(made) == 3
        await session.close()
        assert len(made) == 2
