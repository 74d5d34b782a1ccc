import sqlite3
import stat
from contextlib import closing

import pytest

from llama_actors import StoreError
from llama_actors.sessions.store import sqlite as database
from tests.support.driving import drain, gather, open_tiny, outcome
from tests.support.tiny import words

pytestmark = pytest.mark.anyio


@pytest.fixture
def store(tmp_path):
    return tmp_path / "new folder" / "chats.db"


@pytest.fixture
def open_stored(dense, store, tmp_path):
    return lambda: open_tiny(dense, store=store, cache_dir=tmp_path / "cache")


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


async def test_a_turn_is_on_disk_before_done_is_delivered(open_stored, store):
    async with open_stored() as model:
        async with (await model.session("alice")).stream("hi", max_tokens=3) as stream:
            _, reply = await drain(stream)
            assert reply.text in sql(store, "SELECT messages FROM turns")[0][0]
        modes = {
            path.name: stat.S_IMODE(path.stat().st_mode) for path in [store.parent, *store.parent.iterdir()]
        }
    assert modes == {"new folder": 0o700, "chats.db": 0o600, "chats.db-wal": 0o600, "chats.db-shm": 0o600}


async def test_a_locked_store_fails_the_turn_and_loses_nothing(open_stored, store, monkeypatch):
    monkeypatch.setattr(database, "LOCK_PATIENCE_SECONDS", 0.05)
    async with open_stored() as model:
        chat = await model.session("alice")
        await chat.send("one", max_tokens=2)
        with closing(sqlite3.connect(store)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match="locked"):
                await chat.send("two", max_tokens=2)
        await chat.send("three", max_tokens=2)
        assert [message.content for message in chat.history[::2]] == ["one", "three"]


async def test_a_full_disk_fails_the_turn_and_loses_nothing(open_stored):
    async with open_stored() as model:
        chat = await model.session("alice")
        await chat.send("one", max_tokens=2)
        connection = model._sessions.home.store.database._connection
        connection.execute("PRAGMA max_page_count = 1")  # SQLite then fails just as it does on a full disk.
        with pytest.raises(StoreError, match="disk is full") as caught:
            await chat.send(words(1500), max_tokens=2)
        assert (len(chat.history), caught.value.reply.usage.completion_tokens) == (2, 2)
        connection.execute("PRAGMA max_page_count = 100000")
        await chat.send("three", max_tokens=2)
    async with open_stored() as model:
        assert (await model.session("alice")).history == chat.history


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: sql(path, "PRAGMA user_version = 3"), "upgrade"),
        (lambda path: sql(path, "PRAGMA application_id = 7"), "another program"),
        (lambda path: path.write_bytes(b"my notes " * 200), "not a session store"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 20480), "damaged"),
        (lambda path: sql(path, "UPDATE turns SET messages = '[{'"), "session 'alice'.*damaged"),
    ],
)
async def test_a_store_that_cannot_be_used_says_why_and_is_left_untouched(open_stored, store, spoil, message):
    async with open_stored() as model:
        await (await model.session("alice")).send("one", max_tokens=2)
    spoil(store)
    spoiled = store.read_bytes()
    with pytest.raises(StoreError, match=message):
        async with open_stored() as model:
            await model.session("alice")
    assert store.read_bytes() == spoiled


async def test_a_deleted_sessions_text_is_gone_from_the_file(open_stored, store):
    async with open_stored() as model:
        await (await model.session("alice")).send("my secret", max_tokens=2)
        await model.delete_session("alice")
    assert b"my secret" not in store.read_bytes()


async def test_turns_in_line_behind_a_locked_store_do_not_each_wait_in_full(open_stored, store, monkeypatch):
    monkeypatch.setattr(database, "LOCK_PATIENCE_SECONDS", 1)
    async with open_stored() as model:
        sessions = [await model.session(name) for name in "abcd"]
        statements = []
        model._sessions.home.store.database._connection.set_trace_callback(statements.append)
        with closing(sqlite3.connect(store)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            errors = await gather(*(outcome(chat.send("hi", max_tokens=1)) for chat in sessions))
    assert set(map(type, errors)) == {StoreError}
    assert statements.count("PRAGMA busy_timeout = 1000") < 4
