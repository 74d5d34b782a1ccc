"""A store, an export and a snapshot that version 0.1.0 wrote must open whole in every later version."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from llama_actors import Message, StoreError, ToolCall, open_model
from llama_actors.sessions.store import sqlite
from llama_actors.testing import Script
from tests.released.write_files import EXACT, GREEDY, ODD_NAMES, PIN, WINDOW_SIZE, digest, write_model
from tests.support.driving import assert_same
from tests.support.tiny import words

pytestmark = pytest.mark.anyio

RELEASE = Path(__file__).parent / "0.1.0"
CONTENTS = json.loads((RELEASE / "contents.json").read_text())
HISTORIES = {
    name: [
        Message(**message | {"tool_calls": tuple(ToolCall(**call) for call in message["tool_calls"])})
        for message in history
    ]
    for name, history in CONTENTS["histories"].items()
}


@pytest.fixture
def files(tmp_path):
    """The options that open a copy of them."""
    copy = shutil.copytree(RELEASE, tmp_path / "copy")
    return {"store": copy / "store.db", "cache_dir": copy / "snapshots"}


async def test_the_store_has_every_session_in_order_with_every_message(files):
    async with open_model(Script("Yes."), **files) as model:
        names = await model.list_sessions()
        assert names == list(HISTORIES)
        assert set(names) > set(ODD_NAMES)
        assert {name: (await model.session(name)).history for name in names} == HISTORIES


async def test_the_store_keeps_its_turns_apart_and_takes_new_ones(files):
    async with open_model(Script("No."), **files) as model:
        chat = await model.session("tools")
        await chat.rewind(2)
        assert chat.history == HISTORIES["forked and rewound"]
        await chat.send("Snow?")
    async with open_model(Script("No."), **files) as model:
        added = [Message("user", "Snow?"), Message("assistant", "No.")]
        assert (await model.session("tools")).history == HISTORIES["forked and rewound"] + added


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchall()


async def test_the_migration_keeps_times_and_gives_each_turn_an_id(files):
    query = "SELECT turns.created_at FROM turns JOIN sessions ON id = session WHERE name = 'tools'"
    times = [datetime.fromisoformat(text).replace(tzinfo=UTC) for (text,) in sql(files["store"], query)]
    async with open_model(Script("Yes."), **files) as model:
        turns, [info] = (await model.session("tools")).turns, await model.find_sessions(prefix="tools")
    assert ([turn.created for turn in turns], len({turn.id for turn in turns})) == (times, len(times))
    assert (info.turns, info.updated, info.metadata) == (len(times), times[-1], {})


async def test_a_migration_that_fails_at_its_last_step_changes_nothing(files, monkeypatch):
    before = [
        sql(files["store"], f"SELECT * FROM {table}") for table in ("sqlite_master", "sessions", "turns")
    ]
    monkeypatch.setitem(sqlite._UPGRADES, 1, (*sqlite._UPGRADES[1], "SELECT * FROM absent"))
    with pytest.raises(StoreError):
        async with open_model(Script("Yes."), **files):
            pass
    after = [
        sql(files["store"], f"SELECT * FROM {table}") for table in ("sqlite_master", "sessions", "turns")
    ]
    assert (after, sql(files["store"], "PRAGMA user_version")) == (before, [(1,)])


MIGRATOR = """
import sys, anyio
from llama_actors.sessions.store import open_store

async def main():
    for path in sys.stdin:
        async with open_store(path.strip()) as store:
            print(sum([len((await store.load(name)).messages()) for name in await store.names()]), flush=True)

anyio.run(main)
"""


def test_workers_that_start_at_once_migrate_it_once(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        workers = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", MIGRATOR], **pipes)) for _ in "abc"
        ]
        for attempt in range(20):
            path = shutil.copy(RELEASE / "store.db", tmp_path / f"{attempt}.db")
            for worker in workers:
                print(path, file=worker.stdin)
            assert {int(worker.stdout.readline()) for worker in workers} == {
                sum(map(len, HISTORIES.values()))
            }


async def test_a_trimmed_session_goes_on_with_the_window_that_it_had(files):
    async with open_model(Script("Yes."), context_size=WINDOW_SIZE, **files) as model:
        reply = await (await model.session("trimmed")).send("More?", max_tokens=8)
    assert reply.trimmed_messages == CONTENTS["trimmed_messages"] > 0


async def test_the_export_imports_under_its_own_name():
    async with open_model(Script("Yes.")) as model:
        chat = await model.import_session((RELEASE / "export.json").read_bytes())
        assert (chat.name, chat.history) == ("tools", HISTORIES["tools"])
        await chat.rewind(2)
        assert chat.history == HISTORIES["forked and rewound"]


async def cached_tokens_of_a_right_reply(path, files):
    question = Message("user", words(5, seed=1))
    async with open_model(path, **EXACT | files) as model:
        reply = await (await model.session("cached", cache_scope="tenant")).send(question, **GREEDY)
    async with open_model(path, **EXACT) as model:
        assert_same(reply, await model.generate([*HISTORIES["cached"], question], **GREEDY))
    return reply.usage.cached_tokens


async def test_the_snapshot_is_reused_and_gives_the_right_logprobs(files, tmp_path):
    """On any CPU. Another llama.cpp may lay its state out differently, and then it must be rebuilt."""
    path = write_model(tmp_path)
    assert digest(path) == CONTENTS["model_sha256"], "the snapshot needs the model that it was made with"
    allowed = {CONTENTS["snapshot_tokens"]}
    if PIN.read_text().strip() != CONTENTS["llama_cpp_pin"]:
        allowed.add(0)
    assert await cached_tokens_of_a_right_reply(path, files) in allowed


async def test_a_snapshot_whose_key_no_longer_matches_is_rebuilt(files, tmp_path):
    os.utime(path := write_model(tmp_path))
    assert await cached_tokens_of_a_right_reply(path, files) == 0


async def test_the_snapshot_is_erased_with_its_session(files, tmp_path):
    assert list(files["cache_dir"].glob("*.kv"))
    async with open_model(write_model(tmp_path), **EXACT | files) as model:
        assert await model.delete_session("cached")
    assert not list(files["cache_dir"].glob("*.kv"))
