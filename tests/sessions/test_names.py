"""Opening, refusing and deleting never touch more than the session that was meant."""

import anyio
import pytest

from llama_actors import ActorStopped, LoadError, Message, Overloaded, StoreError, open_model
from llama_actors.sessions.store import Store
from llama_actors.testing import Script
from tests.support.driving import gather, open_tiny, outcome

pytestmark = pytest.mark.anyio

OTHER = [Message("user", "another history")]


@pytest.fixture
async def model():
    async with open_model(Script("answer"), max_dedicated_sessions=1) as model:
        yield model


@pytest.mark.parametrize("closed", [False, True])
async def test_an_old_handle_cannot_delete_a_new_session_of_its_name(model, closed):
    await (old := await model.session("alice")).delete()
    await old.delete()
    await (new := await model.session("alice")).send("mine")
    if closed:
        await new.close()
    for use in (old.delete, old.rewind, lambda: old.fork("twin"), lambda: old.send("hi")):
        with pytest.raises(ActorStopped):
            await use()
    await old.close()
    resumed = await model.session("alice")
    assert (len(resumed.history), resumed is new) == (2, not closed)


async def test_nor_one_that_another_process_made(tmp_path):
    script, store = Script("answer"), tmp_path / "chats.db"
    async with open_model(script, store=store) as ours, open_model(script, store=store) as theirs:
        old = await ours.session("alice")
        await theirs.delete_session("alice")
        await (await theirs.session("alice")).send("mine")
        with pytest.raises(ActorStopped):
            await old.delete()
        assert len((await ours.session("alice")).history) == 2


async def test_a_closed_handle_still_deletes_its_own_session(model):
    await (chat := await model.session("alice")).close()
    await chat.delete()
    assert await model.list_sessions() == []


async def test_deletes_and_openings_that_race_leave_a_usable_session(model):
    for _ in range(20):
        await model.session("alice")
        await gather(model.delete_session("alice"), model.session("alice"), model.delete_session("alice"))
        chat = await model.session("alice")
        assert ((await chat.send("hi")).text, len(chat.history)) == ("answer", 2)


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("refused", [{"messages": OTHER}, {"messages": OTHER, "dedicated": True}])
async def test_a_refused_opening_changes_nothing(model, closed, refused):
    await (chat := await model.session("alice", system="Old.")).send("hello " * 20)
    if closed:
        await chat.close()
    with pytest.raises(ValueError, match="another history"):
        await model.session("alice", system="New.", cache_scope="x", on_overflow="raise", **refused)
    assert len(model.tree().children) == (not closed)

    chat = await model.session("alice")
    assert (await chat.send("again")).usage.cached_tokens > 120
    assert chat.history[0].content == "Old."
    await model.session("bob", dedicated=True)


async def test_nor_does_one_that_is_refused_for_its_engine(model):
    await (chat := await model.session("alice", system="Old.")).send("hello " * 20)
    with pytest.raises(ValueError, match="close it first"):
        await model.session("alice", system="New.", cache_scope="x", dedicated=True)
    assert (await chat.send("again")).usage.cached_tokens > 120
    assert chat.history[0].content == "Old."


async def test_a_session_or_a_fork_that_cannot_have_its_engine_is_not_stored(dense, tmp_path):
    (adapter := tmp_path / "adapter.gguf").write_bytes(b"not an adapter")
    async with open_tiny(dense, max_dedicated_sessions=1) as model:
        assert isinstance(await outcome(model.session("a", dedicated=True, adapters=adapter)), LoadError)
        chat = await model.session("b", dedicated=True)
        assert isinstance(await outcome(chat.fork("c")), Overloaded)
        assert await model.list_sessions() == ["b"]


async def test_a_sessions_cache_scope_has_the_limit_of_a_requests(model):
    with pytest.raises(ValueError, match="limit"):
        await model.session("alice", cache_scope="x" * 100_000)
    assert await model.list_sessions() == []


@pytest.mark.parametrize("fails", [False, True])
async def test_opening_a_name_while_it_is_being_deleted_waits_for_the_outcome(model, monkeypatch, fails):
    async def open_then_delete(*arguments):
        group.start_soon(reopen)
        await anyio.wait_all_tasks_blocked()
        if fails:
            raise StoreError("the disk is full")
        return await delete(*arguments)

    async def reopen():
        opened.append(await model.session("alice"))

    await (old := await model.session("alice")).send("hi")
    delete, opened = Store.delete, []
    monkeypatch.setattr(Store, "delete", open_then_delete)
    async with anyio.create_task_group() as group:
        assert isinstance(await outcome(old.delete()), StoreError) == fails
    await opened[0].send("again")
    assert (opened[0] is old, len(opened[0].history)) == ((True, 4) if fails else (False, 2))
