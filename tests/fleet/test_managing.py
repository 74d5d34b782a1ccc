"""Finding chats, changing them, and letting them sleep."""

import gc
import weakref
from datetime import UTC, datetime, timedelta

import pytest

from llama_actors import InvalidOutput, Message, Tool, ToolCall, blocking, open_model
from llama_actors.sessions import actor
from llama_actors.sessions import store as store_module
from llama_actors.testing import Script
from tests.support.driving import gather, until

pytestmark = pytest.mark.anyio

ODD_NAMES = [
    "../../escape",
    "a\0b",
    "a\0c",
    "a\1\1b",
    "a\1\2",
    "'; DROP TABLE turns; --",
    "A",
    "a",
    "é",
    "e\u0301",
]
ODD_NAMES += [" ", "%", "%s", "{now}", "?", "_", "007", "7", "a\U0010ffff\U0010ffffz", "x" * 1024]


def contents(chat):
    return [message.content for message in chat.history]


async def test_names_and_texts_are_data(worker):
    async with worker(Script("answer")) as model:
        for name in ODD_NAMES:
            await (await model.session(name, system=name, metadata={name: name})).send(name)
    async with worker(Script("answer")) as model:
        assert await model.list_sessions() == ODD_NAMES
        for name in ODD_NAMES:
            chat = await model.session(name)
            assert (contents(chat), chat.metadata) == ([name, name, "answer"], {name: name})
        for prefix in ("a", "a\0", "a\1", "%", "_", "e", "x" * 1024):
            found = [info.name for info in await model.find_sessions(prefix=prefix)]
            assert found == [name for name in reversed(ODD_NAMES) if name.startswith(prefix)]
        for bad in ("", "x" * 1025, "\ud800"):
            with pytest.raises(ValueError, match="name"):
                await model.session(bad)


@pytest.mark.parametrize("most_sorted", [2, 100])
async def test_pages_hold_each_session_once_and_the_last_to_change_first(
    worker, sql, monkeypatch, most_sorted
):
    monkeypatch.setattr(store_module, "_MOST_SORTED", most_sorted)
    async with worker(Script("answer")) as model:
        for number in range(7):
            await gather(model.session(f"alice/{number}"), model.session(f"alicia/{number}"))
        sql("UPDATE sessions SET updated = 5")
        await (await model.session("alice/2", metadata={"title": "Refund"})).send("hi")
        pages = [await model.find_sessions(prefix="alice/", limit=3)]
        while pages[-1]:
            last = pages[-1][-1]
            pages.append(
                await model.find_sessions("alice/", limit=3, after=last.cursor if pages[1:] else last)
            )
        assert ["".join(info.name[-1] for info in page) for page in pages] == ["265", "431", "0", ""]
        assert len(await model.find_sessions()) == 14
    info = pages[0][0]
    assert (info.metadata, info.turns) == ({"title": "Refund"}, 1)
    assert datetime.now(UTC) - timedelta(minutes=5) < info.created < info.updated <= datetime.now(UTC)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"limit": 0}, ValueError), ({"after": "1; --"}, ValueError), ({"prefix": None}, TypeError)],
)
async def test_a_bad_page_is_refused(options, error):
    async with open_model(Script("answer")) as model:
        with pytest.raises(error):
            await model.find_sessions(**options)


async def test_metadata_is_replaced_even_during_a_turn_and_is_copied_with_the_session(worker):
    script = Script("answer")
    async with worker(script) as one, worker(script) as other:
        script.stall()
        turn = await (await one.session("alice", metadata={"title": "Old", "pinned": True})).start("hi")
        await other.session("alice", metadata={"title": "New"})
        script.resume()
        await turn.result()
        chat = await one.session("alice")
        chat.metadata["title"] = "only a copy"
        copies = await chat.fork("twin"), await other.import_session(chat.export(), name="copy")
        assert [(each.metadata, each.turns) for each in copies] == [({"title": "New"}, chat.turns)] * 2


@pytest.mark.parametrize(
    "metadata", [[], {1: 2}, {"x": float("nan")}, {"x": {1}}, {"x": "\ud800"}, {"x": "y" * 70_000}]
)
async def test_bad_metadata_is_refused_and_makes_no_session(metadata):
    async with open_model(Script("answer")) as model:
        with pytest.raises((TypeError, ValueError), match="metadata"):
            await model.session("alice", metadata=metadata)
        assert await model.list_sessions() == []


async def test_regenerate_and_edit_replace_all_from_the_last_question_or_nothing(worker, sql):
    script = Script(["1", "2", "3", "4", "55555", "6"])
    async with worker(script) as model:
        chat = await model.session("alice", system="S")
        with pytest.raises(ValueError, match="no message from the user"):
            await chat.regenerate()
        await chat.send("one")
        await chat.send([Message("system", "aside"), Message("user", "two")])
        await chat.append([Message("assistant", "A colleague has joined.")])
        assert (len(chat.turns), len(script.prompts)) == (3, 2)
        await chat.regenerate()
        assert contents(chat) == ["S", "one", "1", "aside", "two", "3"]
        await chat.edit("three")
        turns = chat.turns
        with pytest.raises(InvalidOutput):
            await chat.edit("four", regex="5+", max_tokens=2)
        assert (contents(chat), chat.turns) == (["S", "one", "1", "aside", "three", "4"], turns)
        await chat.regenerate(context="Notes.")
    assert [prompt.messages[-1].content for prompt in script.prompts[2:]] == [
        "two",
        "three",
        "four",
        "Notes.\n\nthree",
    ]
    assert "two" not in str(sql("SELECT * FROM turns"))


async def test_an_idle_session_sleeps_and_its_handle_still_works(worker):
    async with worker(Script("answer"), session_idle_seconds=0.01) as model:
        await (dedicated := await model.session("bob", dedicated=True)).send("hi")
        chat = await model.session("alice")
        for count in range(3):
            await until(lambda: [child.name for child in model.tree().children] == ["bob"])
            assert (len(chat.history), await model.session("alice")) == (4 * count, chat)
            await gather(chat.send("hi"), chat.send("hi"))
        await until(lambda: len(model.tree().children) == 1)
        await gather(chat.delete(), dedicated.delete())
        assert (await model.list_sessions(), model.tree().children) == ([], ())


async def test_a_sleeping_session_with_no_handle_is_freed_but_keeps_its_options(worker, monkeypatch):
    monkeypatch.setattr(actor, "MOST_IDLE", 2)
    async with worker(Script("answer")) as model:
        await (chat := await model.session("alice", cache_scope="tenant")).send("hello " * 20)
        state = weakref.ref(chat._session)
        del chat
        for name in "abc":
            await model.session(name)
        await until(lambda: gc.collect() is None or state() is None)
        await until(lambda: [child.name for child in model.tree().children] == ["b", "c"])
        assert (await (await model.session("alice")).send("again")).usage.cached_tokens > 120


async def test_without_a_store_no_session_sleeps(monkeypatch):
    monkeypatch.setattr(actor, "MOST_IDLE", 0)
    async with open_model(Script("answer"), session_idle_seconds=0.01) as model:
        await (await model.session("alice")).send("hi")
        assert len(model.tree().children) == 1


def test_the_blocking_api_has_all_of_it(store, tmp_path):
    def refund():
        return "refunded"

    tools = [Tool(refund, needs_approval=True)]
    script = Script([ToolCall("refund"), "Done.", "Again.", "Edited."])
    with blocking.open_model(script, store=store, cache_dir=tmp_path) as model:
        chat = model.session("alice/7", metadata={"title": "Refund"})
        call, done = chat.start("Refund it.", id="t", tools=tools).events()
        assert (chat.turn("t").result(), chat.pending_calls, chat.unfinished_turns()) == (
            done.reply,
            (call,),
            [],
        )
        chat.turn("t").cancel()
        replies = chat.resume({call.id: True}, tools=tools), chat.regenerate(), chat.edit("Or not.")
        chat.append(Message("assistant", "Bye."))
        assert [reply.text for reply in replies] == ["Done.", "Again.", "Edited."]
        [info] = model.find_sessions(prefix="alice/")
        assert (info.turns, info.metadata) == (len(chat.turns), chat.metadata) == (2, {"title": "Refund"})
        model.drain(1)
