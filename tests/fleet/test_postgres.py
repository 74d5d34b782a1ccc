"""What only a database across a network can do to us, and how its address is read."""

import logging
import os
import secrets
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import anyio
import psycopg
import pytest

from llama_actors import StoreError, open_model
from llama_actors.sessions.store import open_store
from llama_actors.sessions.store import postgres as postgres_module
from llama_actors.sessions.store.address import parse_address
from llama_actors.sessions.store.leases import Lease
from llama_actors.sessions.transcript import Transcript
from llama_actors.testing import Script
from tests.support.driving import gather, outcome, until
from tests.support.postgres import PASSWORD, Proxy, free_port

pytestmark = pytest.mark.anyio
on_postgres = pytest.mark.postgres


def opening(url, script=None, **options):
    return open_model(script or Script("answer"), store=url, **options)


async def refusal(url):
    """The error, and all that a log would show of it."""
    with pytest.raises((ValueError, StoreError)) as caught:
        async with opening(url):
            pass
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://app:{}@127.0.0.1/chats", "not a mysql:// URL"),
        ("sqlite:///chats.db", "not a sqlite:// URL"),
        ("postgresql+asyncpg://app:{}@127.0.0.1/chats", "not a postgresql+asyncpg:// URL"),
        ("jdbc:postgresql://127.0.0.1/chats?password={}", "not a jdbc:postgresql:// URL"),
        ("host=127.0.0.1 password={}", "as a URL"),
        ("postgresql://app:p@{}@127.0.0.1/chats", "%40"),
        ("postgresql://app:p/{}@127.0.0.1/chats", "%2F"),
        ("postgresql://app:{}/chats?host=127.0.0.1", "not valid"),
        ("postgresql://app:%zz{}@127.0.0.1/chats", "not valid"),
        ("postgresql://127.0.0.1/chats?password=p&{}", "not valid"),
        ("postgresql://app:{}@127.0.0.1:{}/chats", "Connection refused"),
        (" POSTGRES://app@127.0.0.1:{1}/chats?password={0}\n", "Connection refused"),
    ],
)
async def test_a_url_that_cannot_be_used_says_why_without_its_password(
    url, cause, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG)
    shown = await refusal(url.format(PASSWORD, free_port()))
    assert (cause in shown, PASSWORD in shown + caplog.text, list(tmp_path.iterdir())) == (True, False, [])


async def test_a_url_that_was_made_a_path_is_refused():
    assert "as a str" in await refusal(Path("postgresql://app@127.0.0.1/chats"))


async def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, postgres_module.__name__)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "postgres extra" in await refusal(f"postgresql://app@127.0.0.1:{free_port()}/chats")


@on_postgres
async def test_a_wrong_password_or_database_is_named_at_once(postgres):
    shown = await refusal(postgres.url("postgres").replace(PASSWORD, f"{PASSWORD}x"))
    assert ("password authentication failed" in shown, PASSWORD in shown) == (True, False)
    assert '"absent" does not exist' in await refusal(postgres.url("absent"))


@on_postgres
async def test_workers_make_the_tables_once_and_leave_the_applications_own_alone(postgres):
    async def open_and_send(name):
        async with opening(url) as model:
            await (await model.session(name)).send("hi")

    with psycopg.connect(url := postgres.new_database(), autocommit=True) as connection:
        connection.execute("CREATE TABLE sessions AS SELECT 'theirs' AS name")
        await gather(*map(open_and_send, "abcd"))
        assert connection.execute("SELECT * FROM sessions").fetchall() == [("theirs",)]
        assert connection.execute("SELECT count(*) FROM llama_actors.turns").fetchone() == (4,)
        assert connection.execute("SELECT * FROM llama_actors.receipts").fetchall() == []
        connection.execute("UPDATE llama_actors.schema_version SET version = 3")
    assert "upgrade llama_actors" in await refusal(url)


@on_postgres
async def test_a_role_needs_no_more_than_its_own_schema(postgres):
    role = f"role_{secrets.token_hex(4)}"
    with psycopg.connect(url := postgres.new_database(), autocommit=True) as connection:
        connection.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
        url = url.replace("//app", f"//{role}")
        assert "permission denied" in await refusal(url)
        connection.execute(f"CREATE SCHEMA llama_actors AUTHORIZATION {role}")
    async with opening(url) as model:
        assert (await (await model.session("alice")).send("hi")).text == "answer"


@on_postgres
@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_connection_that_drops_at_every_other_commit_loses_and_doubles_nothing(postgres, when):
    commits = iter(range(10**6))
    with Proxy(postgres, lambda data: b"COMMIT\0" in data and next(commits) % 2 and when) as proxy:
        async with opening(proxy.url(postgres.new_database())) as model:
            chat = await model.session("alice")
            await chat.send("one")
            assert (await (await chat.start("two")).result()).text == "answer"
            await chat.send("three")
            await chat.rewind()
            twin = await chat.fork("twin")
            assert [message.content for message in twin.history] == ["one", "answer", "two", "answer"]
            assert await model.delete_session("twin")
    assert proxy.cut_count > 10


@on_postgres
async def test_a_connection_that_drops_while_the_store_opens_is_made_again(postgres):
    cuts = iter(["before", "after"])
    with Proxy(postgres, lambda data: b"COMMIT\0" in data and next(cuts, None)) as proxy:
        async with opening(proxy.url(postgres.new_database())) as model:
            assert proxy.cut_count == 2
            assert (await (await model.session("alice")).send("hi")).text == "answer"


@on_postgres
async def test_a_turn_outlasts_a_crash_of_the_server(postgres, monkeypatch):
    monkeypatch.setattr(postgres_module, "RECONNECT_PATIENCE_SECONDS", 200)  # It recovers every test's data.
    script = Script("a" * 30)
    async with opening(postgres.new_database(), script) as model:
        script.stall(after_tokens=5)
        turn = await (chat := await model.session("alice")).start("hi")
        await anext(turn.events())
        await anyio.to_thread.run_sync(postgres.crash)
        script.resume()
        await anyio.to_thread.run_sync(postgres.start)
        assert (await turn.result()).text == chat.history[1].content == "a" * 30


@on_postgres
@pytest.mark.parametrize("ending", ["released", "expired"])
async def test_a_crash_of_the_server_cannot_bring_back_a_lease(postgres, ending):
    async with open_store(parse_address(postgres.new_database())) as store:
        transcript = await store.create("alice", Transcript())
        old, new = (
            Lease(transcript.id, "old", 60 if ending == "released" else 0),
            Lease(transcript.id, "new", 60),
        )
        await store.acquire("alice", transcript, old)
        await store.create("so that the old lease is on disk", Transcript())
        if ending == "released":
            await store.release(old)
        assert (await store.acquire("alice", transcript, new))[1]
        postgres.crash()
        postgres.start()
        assert await store.renew([old]) == set()


@on_postgres
async def test_a_long_outage_is_an_error_and_the_turn_goes_on_afterwards(postgres, monkeypatch, caplog):
    monkeypatch.setattr(postgres_module, "RECONNECT_PATIENCE_SECONDS", 0.2)
    script = Script("a" * 30)
    with Proxy(postgres, lambda data: None) as proxy:
        async with opening(proxy.url(postgres.new_database()), script, lease_seconds=1) as model:
            script.stall(after_tokens=5)
            turn = await (chat := await model.session("alice")).start("hi", id="t")
            await anext(turn.events())
            proxy.cuts = lambda data: "before"
            script.resume()
            errors = [await outcome(turn.result()), await outcome(chat.send("refused"))]
            proxy.cuts = lambda data: None
            assert (await (await chat.turn("t")).result()).text == "a" * 30
    assert (set(map(type, errors)), PASSWORD in f"{errors}{caplog.text}") == ({StoreError}, False)


@on_postgres
async def test_a_worker_that_freezes_inside_a_transaction_holds_up_its_session_only_for_a_lease(postgres):
    def freeze(transaction):
        transaction.run("SELECT 1 FROM sessions {lock}")
        frozen.append(True)
        thawed.wait(60)

    frozen, thawed, url = [], threading.Event(), postgres.new_database()
    async with (
        opening(url, lease_seconds=0.5) as one,
        opening(url) as other,
        anyio.create_task_group() as group,
    ):
        chat = await other.session("alice")
        group.start_soon(one._sessions.home.store.database.run, freeze, "lease")
        await until(lambda: frozen)
        assert (await chat.send("hi")).text == "answer"
        thawed.set()


@on_postgres
def test_the_command_line_takes_a_url_and_never_shows_its_password(postgres, tmp_path):
    def command(*arguments, stdin=""):
        environment = os.environ | {"LLAMA_ACTORS_STORE": url, "LLAMA_ACTORS_CACHE": str(tmp_path)}
        program = [sys.executable, "-m", "llama_actors.cli", *arguments]
        result = subprocess.run(program, input=stdin, env=environment, capture_output=True, text=True)
        return result.stdout + result.stderr

    url = postgres.new_database()
    assert (
        command("sessions", "import", "-", "--name", "a", stdin='[{"role": "user", "content": "hi"}]') == ""
    )
    assert command("sessions", "list") == "a\t1\thi\n"
    shown = command("sessions", "show", "b") + command("doctor") + command("sessions", "list", "--help")
    assert ("no session called 'b' in postgresql://app@127" in shown, PASSWORD in shown) == (True, False)
