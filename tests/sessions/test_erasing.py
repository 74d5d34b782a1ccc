"""Text that is deleted, rewound or replaced is in no file and in no cache."""

import anyio
import pytest

from llama_actors.engine.cache.index import pack
from llama_actors.sessions.store import Store
from tests.support.driving import GREEDY, assert_same, fresh, open_tiny, until
from tests.support.tiny import words

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

SECRET = "The-combination-is-7-3-9."
OPTIONS = GREEDY | {"max_tokens": 4}


async def delete(model, chat):
    await chat.delete()


async def close_and_delete(model, chat):
    await chat.close()
    await model.delete_session(chat.name)


async def rewind(model, chat):
    await chat.rewind(2)


def holders(folder, tokens):
    """The files that have the secret, as text or as tokens."""
    forms = [SECRET.encode(), pack(tokens[2:-2]).tobytes()]
    files = [path for path in folder.rglob("*") if path.is_file()]
    return sorted({path.suffix for path in files if any(form in path.read_bytes() for form in forms)})


@pytest.fixture
def files(tmp_path):
    return {"store": tmp_path / "chats.db", "cache_dir": tmp_path / "cache"}


@pytest.mark.parametrize("erase", [delete, close_and_delete, rewind])
@pytest.mark.parametrize(
    ("kind", "session", "options"),
    [
        ("dense", {}, {}),
        ("dense", {"dedicated": True}, {}),
        ("hybrid", {}, {"replicas": 2, "isolation": "thread"}),
    ],
)
async def test_a_secret_is_gone_at_once_and_closing_does_not_write_it_again(
    request, tmp_path, files, erase, kind, session, options
):
    path = request.getfixturevalue(kind)
    async with open_tiny(path, **files, **options) as model:
        tokens, chat = await model.tokenize(SECRET), await model.session("alice", **session)
        for message in (words(70), SECRET):
            await chat.send(message, **OPTIONS)
    assert holders(tmp_path, tokens) == [".db", ".kv"]

    async with open_tiny(path, **files, **options) as model:
        await (chat := await model.session("alice", **session)).send("Remember it.", **OPTIONS)
        await erase(model, chat)
        assert holders(tmp_path, tokens) == []
    assert holders(tmp_path, tokens) == []


@pytest.mark.parametrize("dedicated", [False, True])
async def test_so_is_one_whose_deletion_is_under_way_as_the_model_closes(
    dense, tmp_path, files, monkeypatch, dedicated
):
    async def wait_for_closing(*arguments):
        began.set()
        await until(lambda: model.tree().state != "running")
        return await really_delete(*arguments)

    began, really_delete = anyio.Event(), Store.delete
    monkeypatch.setattr(Store, "delete", wait_for_closing)
    async with anyio.create_task_group() as group, open_tiny(dense, **files) as model:
        tokens, chat = await model.tokenize(SECRET), await model.session("alice", dedicated=dedicated)
        await chat.send(SECRET, **OPTIONS)
        group.start_soon(chat.delete)
        await began.wait()
    assert holders(tmp_path, tokens) == []


async def test_so_is_a_system_prompt_that_was_replaced(dense, tmp_path, files):
    async with open_tiny(dense, **files) as model:
        tokens = await model.tokenize(SECRET)
        await (await model.session("alice", system=SECRET)).send(words(70), **OPTIONS)
        await model.session("alice", system="Nothing to hide.")
    assert holders(tmp_path, tokens) == []


@pytest.mark.parametrize("turn", [{}, {"tools": [{"name": "lookup"}], "tool_choice": "none"}])
async def test_a_rewind_keeps_the_cache_of_the_turns_before_it_and_of_no_others(dense, turn):
    async with open_tiny(dense) as model:
        chat = await model.session("alice")
        first, told = [await chat.send(message, **OPTIONS, **turn) for message in (words(70), SECRET * 4)]
        await chat.rewind()
        again = await chat.send(SECRET * 4, **OPTIONS, **turn)
    assert first.usage.prompt_tokens <= again.usage.cached_tokens < told.usage.prompt_tokens - len(SECRET) * 3
    assert_same(again, await fresh(dense, chat.history[:-1], **OPTIONS, **turn))
