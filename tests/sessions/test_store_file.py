"""The store by itself, with no model: what is in its files, and what other processes do to them."""

import random
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest

from llama_actors import Message, StoreError, open_model
from llama_actors.sessions.store import open_store
from llama_actors.sessions.store import sqlite as store_module
from llama_actors.sessions.store.leases import Lease
from llama_actors.sessions.transcript import Change, Transcript, TurnInfo
from llama_actors.testing import Script

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "folder" / "chats.db"


async def test_deleting_by_id_spares_a_newer_session_of_that_name(path):
    async with open_store(str(path)) as one, open_store(str(path)) as other:
        old = await one.create("alice", Transcript())
        assert await other.delete("alice") == old.id
        new = await other.create("alice", Transcript())
        assert await one.delete("alice", old.id) is None
        assert await one.delete("alice", new.id) == new.id
        assert await one.delete("alice") is None


async def revise(store, transcript, *texts, system=None, drop=0):
    await store.acquire("", transcript, lease := Lease(transcript.id, transcript.id, 10))
    system, added = transcript.system if system is None else system, [said(text) for text in texts]
    transcript.apply(
        await store.revise(transcript, lease, Change(system, len(transcript.turns) - drop, added))
    )


def said(text):
    return TurnInfo((Message("user", text),))


def on_disk(path):
    """Read by another process, since closing a file here would release SQLite's locks on it."""
    return subprocess.check_output(["cat", *path.parent.iterdir()])


@contextmanager
def reader(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("BEGIN")
        connection.execute("SELECT * FROM turns").fetchall()
        yield


@pytest.fixture
def clock(monkeypatch):
    """The store's clock, which moves only when a test moves it."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=time.sleep)
    monkeypatch.setattr(store_module, "time", clock)
    return clock


def traced(store):
    statements = []
    store.database._connection.set_trace_callback(statements.append)
    return statements


@pytest.mark.parametrize("largest_rewrite", [0, store_module.LARGEST_REWRITE_BYTES])
@pytest.mark.parametrize("repeats", [1, 100_000])
async def test_erased_text_is_in_no_file_when_the_call_returns(path, repeats, largest_rewrite, monkeypatch):
    monkeypatch.setattr(store_module, "LARGEST_REWRITE_BYTES", largest_rewrite)
    async with open_store(str(path)) as store, open_store(str(path)):
        chat = await store.create("<name>", Transcript("<system>" * repeats))
        await revise(store, chat, "<kept>" * repeats, "<rewound>" * repeats)
        await revise(store, chat, drop=1)
        assert set(re.findall(rb"<[a-z]{4,}>", on_disk(path))) == {b"<name>", b"<system>", b"<kept>"}
        await revise(store, chat, system="")
        assert set(re.findall(rb"<[a-z]{4,}>", on_disk(path))) == {b"<name>", b"<kept>"}
        await store.delete("<name>")
        assert not re.findall(rb"<[a-z]{4,}>", on_disk(path))


async def test_no_copy_of_a_row_survives_in_the_unused_space_of_a_page(path, clock):
    """Deletions make SQLite move the rows that remain, and `secure_delete` misses some old copies."""
    chance = random.Random(0)
    async with open_store(str(path)) as store:
        chats = {f"<{number:03}>": None for number in range(60)}
        for name in chats:
            chats[name] = await store.create(name, Transcript(name * chance.choice([1, 10, 100])))
        for name in chance.choices(list(chats), k=600):
            await revise(store, chats[name], name * chance.choice([1, 4, 20, 60, 200]))
        for name in chance.sample(list(chats), len(chats)):
            clock.now += 60
            await store.delete(name)
            assert name.encode() not in on_disk(path)
            del chats[name]
            assert await store.names() == list(chats)


@pytest.mark.parametrize("ending", ["turn", "read", "close"])
@pytest.mark.parametrize(
    "erase",
    [
        lambda store, chat, number: store.delete(str(number)),
        lambda store, chat, number: revise(store, chat, drop=1),
        lambda store, chat, number: revise(store, chat, system=f"prompt {number}"),
    ],
    ids=["delete", "rewind", "system prompt"],
)
async def test_a_burst_of_erasures_shares_its_rewrites(path, clock, erase, ending):
    statements = []

    def trace(statement):
        statements.append(statement)
        clock.now += statement == "VACUUM"  # So a rewrite takes a second, and the next is due after 20.

    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(open_store(str(path)))
        chat = await store.create("alice", Transcript("first", [said("hi") for _ in range(10)]))
        for number in range(10):
            await store.create(str(number), Transcript())
        store.database._connection.set_trace_callback(trace)
        for number in range(10):
            await erase(store, chat, number)
            assert (statements.count("VACUUM"), path.with_name("chats.db-wal").stat().st_size) == (1, 0)

        statements.clear()
        clock.now = 19
        await revise(store, chat, "too soon")
        assert not [statement for statement in statements if re.search("VACUUM|checkpoint", statement)]
        if ending != "close":
            clock.now = 20
            await (revise(store, chat, "hello") if ending == "turn" else store.names())
            assert statements.count("VACUUM") == 1
    assert statements.count("VACUUM") == 1


async def test_each_lone_erasure_is_rewritten_at_once(path, clock):
    async with open_store(str(path)) as store:
        statements = traced(store)
        for count in range(1, 4):
            clock.now += 60
            await store.create("alice", Transcript())
            await store.delete("alice")
            assert statements.count("VACUUM") == count


async def test_ordinary_turns_and_deleting_nothing_do_no_erasing(path):
    async with open_store(str(path)) as store:
        statements = traced(store)
        chat = await store.create("alice", Transcript())
        await revise(store, chat, "one", system="new")
        await revise(store, chat, "two")
        await store.delete("bob")
        assert not [statement for statement in statements if re.search("VACUUM|checkpoint", statement)]


@pytest.mark.parametrize("ending", ["turn", "close"])
async def test_a_reader_only_postpones_erasing_and_is_waited_for_once(path, ending, monkeypatch, caplog):
    monkeypatch.setattr(store_module, "ERASE_PATIENCE_SECONDS", 0.05)
    async with open_store(str(path)), AsyncExitStack() as stack:
        store = await stack.enter_async_context(open_store(str(path)))
        chat = await store.create("alice", Transcript())
        await revise(store, chat, "secret one", "secret two")
        with reader(path):
            await revise(store, chat, drop=1)
            statements = traced(store)
            await revise(store, chat, drop=1)
            assert statements[-3:] == [
                "COMMIT",
                "PRAGMA busy_timeout = 0",
                "PRAGMA wal_checkpoint(TRUNCATE)",
            ]
        warnings = [record.name for record in caplog.records if "deleted text is still" in record.message]
        assert warnings == ["llama_actors.session"]
        await (revise(store, chat, "hello") if ending == "turn" else stack.aclose())
        assert b"secret" not in on_disk(path)


OPENER = """
import sys, anyio
from llama_actors.sessions.store import open_store
from llama_actors.sessions.transcript import Transcript

async def main():
    for path in sys.stdin:
        try:
            async with open_store(path.strip()) as store:
                await store.create(sys.argv[1], Transcript())
            print("opened", flush=True)
        except Exception as error:
            print(error, flush=True)

anyio.run(main)
"""


def test_processes_that_open_a_new_store_at_once_all_succeed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", OPENER, name], **pipes))
            for name in "abcd"
        ]
        for attempt in range(60):
            path = tmp_path / str(attempt) / "chats.db"
            for process in processes:
                print(path, file=process.stdin)
            assert [process.stdout.readline() for process in processes] == ["opened\n"] * 4
            with closing(sqlite3.connect(path)) as connection:
                assert sorted(connection.execute("SELECT name FROM sessions")) == list(zip("abcd"))


def replace(path):
    path.with_name("other").touch()
    path.with_name("other").replace(path)


@pytest.mark.parametrize(
    ("spoil", "survivor"),
    [
        (lambda path: shutil.rmtree(path.parent), None),
        (lambda path: path.unlink(), None),
        (replace, None),
        (lambda path: path.rename(path.with_name("moved.db")), "folder/moved.db"),
        (lambda path: path.parent.rename(path.parent.with_name("moved")), "moved/chats.db"),
        (lambda path: path.with_name("chats.db-wal").unlink(), "folder/chats.db"),
        (lambda path: path.with_name("chats.db-shm").unlink(), "folder/chats.db"),
    ],
)
@pytest.mark.parametrize("when", ["before a write", "during a write", "before closing"])
async def test_a_store_whose_files_are_gone_acknowledges_nothing(path, tmp_path, spoil, survivor, when):
    async with open_store(str(path)) as store:
        chat = await store.create("alice", Transcript())
        await revise(store, chat, "acknowledged")
        if when == "during a write":
            store.database._connection.set_trace_callback(lambda sql: sql == "COMMIT" and spoil(path))
        else:
            spoil(path)
        if when != "before closing":
            with pytest.raises(StoreError, match="deleted, moved or replaced"):
                await revise(store, chat, "refused")
            assert len(chat.turns) == 1
    if survivor:
        async with open_store(str(tmp_path / survivor)) as store:
            assert (await store.load("alice")).turns[0] == chat.turns[0]


async def test_a_store_that_was_deleted_does_no_harm_to_the_next_one_at_its_path(path):
    async with AsyncExitStack() as stack:
        old = await stack.enter_async_context(open_store(str(path)))
        for name in "abcdefgh":
            await old.create(name, Transcript())
        path.unlink()
        async with open_store(str(path)) as new:
            await new.create("bob", Transcript())
            with pytest.raises(StoreError, match="deleted, moved or replaced"):
                await old.names()
            await stack.aclose()
            await new.create("carol", Transcript())
    async with open_store(str(path)) as store:
        assert await store.names() == ["bob", "carol"]


async def test_a_store_may_be_reached_through_a_link_and_outlasts_a_change_of_folder(
    path, tmp_path, monkeypatch
):
    path.parent.mkdir()
    (tmp_path / "link.db").symlink_to(path)
    monkeypatch.chdir(tmp_path)
    async with open_store("link.db") as store:
        monkeypatch.chdir(path.parent)
        await store.create("alice", Transcript())
    async with open_store(str(path)) as store:
        assert await store.names() == ["alice"]


@pytest.mark.parametrize("content", [b"x", b"\n", b"\0", b"{}", b"SQLite format 3\0", bytes(4096)], ids=len)
async def test_a_small_file_is_refused_and_untouched(tmp_path, content):
    path = tmp_path / "notes"
    path.write_bytes(content)
    with pytest.raises(StoreError, match="not a session store"):
        async with open_store(str(path)):
            pass
    assert on_disk(path) == content


async def test_an_empty_file_is_a_new_store_and_a_folder_is_none(tmp_path):
    (tmp_path / "empty").touch()
    async with open_store(str(tmp_path / "empty")) as store:
        assert await store.create("alice", Transcript())
    with pytest.raises(StoreError, match="not a session store"):
        async with open_store(str(tmp_path)):
            pass


async def test_a_turn_is_refused_once_the_stores_folder_is_gone(path, tmp_path):
    async with open_model(Script("hello"), store=path, cache_dir=tmp_path / "cache") as model:
        chat = await model.session("alice")
        shutil.rmtree(path.parent)
        with pytest.raises(StoreError, match="deleted, moved or replaced") as caught:
            await chat.send("hi")
        assert (chat.history, caught.value.reply.text) == ([], "")
