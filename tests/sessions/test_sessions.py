import json

import anyio
import pytest

from llama_actors import ActorCrashed, ActorStopped, Message, Overloaded
from llama_actors.sessions.store import Store
from tests.support import tiny
from tests.support.driving import (
    GREEDY,
    assert_same,
    before,
    drain,
    fresh,
    gather,
    open_tiny,
    outcome,
    read,
    until,
)
from tests.support.gate import gate
from tests.support.tiny import words

pytestmark = pytest.mark.anyio

OPTIONS = GREEDY | {"max_tokens": 6}


@pytest.fixture
async def model(dense):
    async with open_tiny(dense, max_dedicated_sessions=2) as model:
        yield model


def contents(session):
    return [message.content for message in session.history]


async def test_a_turn_sees_the_history_and_joins_it(model, dense):
    chat = await model.session("alice", system="Be brief.")
    first = await chat.send("one", **OPTIONS)
    async with chat.stream("two", **OPTIONS) as stream:
        pieces, second = await drain(stream)
    assert [message.role for message in chat.history] == ["system", "user", "assistant", "user", "assistant"]
    assert contents(chat) == ["Be brief.", "one", first.text, "two", "".join(pieces)]
    assert_same(second, await fresh(dense, chat.history[:-1], **OPTIONS))


async def test_the_same_name_gives_the_same_session(model):
    sessions = await gather(*(model.session("alice") for _ in range(10)))
    assert len(set(sessions)) == 1


async def test_turns_sent_at_once_run_in_order(model):
    chat = await model.session("alice")
    with gate():
        streams = [await chat.stream(str(number), **OPTIONS).__aenter__() for number in range(5)]
    await gather(*map(drain, streams))
    assert contents(chat)[::2] == list("01234")


async def test_closing_waits_for_turns_and_the_name_resumes(model):
    chat = await model.session("alice", system="Old.")
    async with chat.stream("one", **OPTIONS):
        await chat.close()
    with pytest.raises(ActorStopped):
        await chat.send("two")
    await chat.close()
    assert (await model.session("alice")).history == chat.history
    assert contents(await model.session("alice", system="New.")) == ["New.", *contents(chat)[1:]]
    assert len(chat.history) == 3


async def test_seeding_is_idempotent_and_never_overwrites(model):
    seed = [{"role": "system", "content": "S"}, Message("user", "u"), {"role": "assistant", "content": "a"}]
    chat = await model.session("alice", messages=seed)
    await chat.send("more", **OPTIONS)
    assert contents(await model.session("alice", messages=seed))[:4] == ["S", "u", "a", "more"]
    with pytest.raises(ValueError, match="another history"):
        await model.session("alice", messages=[Message("user", "different")])


async def test_a_fork_shares_the_past_and_not_the_future(model, dense):
    chat = await model.session("alice", system="S")
    await chat.send(words(50), **OPTIONS)
    twin = await chat.fork("twin")
    reply = await twin.send("left", **OPTIONS)
    assert (len(chat.history), len(twin.history)) == (3, 5)
    assert reply.usage.cached_tokens > 50
    assert_same(reply, await fresh(dense, twin.history[:-1], **OPTIONS))
    with pytest.raises(ValueError, match="already"):
        await chat.fork("twin")


async def test_rewinding_erases_whole_turns(model):
    chat = await model.session("alice", system="S")
    replies = [await chat.send(text, **OPTIONS) for text in "abc"]
    await chat.rewind(2)
    assert contents(chat) == ["S", "a", replies[0].text]
    assert_same(await chat.send("b", **OPTIONS), replies[1])
    with pytest.raises(ValueError, match="has 2"):
        await chat.rewind(3)


async def test_listing_and_deleting(model):
    for name in ("b", "a"):
        await (await model.session(name)).send("hi", **OPTIONS)
    assert await model.list_sessions() == ["b", "a"]
    await (await model.session("b")).delete()
    assert (await model.list_sessions(), await model.delete_session("b")) == (["a"], False)
    assert (await model.session("b")).history == []


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
async def test_an_export_imports_whole_however_it_was_saved(model, encoding):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"city": "Åre"}'}}
    messages = [
        {"role": "user", "content": "a\r\n\0🦙"},
        {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "rain", "tool_call_id": "1", "name": "f"},
        {"role": "assistant", "content": "Wet."},
    ]
    chat = await model.session("alice", system="S", messages=messages)
    exported = chat.export().replace("\n", "\r\n")
    copy = await model.import_session(exported.encode(encoding) if encoding else exported, name="copy")
    assert copy.history == chat.history
    assert copy.history[2].tool_calls[0].arguments == {"city": "Åre"}
    await copy.rewind()
    assert contents(copy) == ["S"]


@pytest.mark.parametrize(
    ("exported", "message"),
    [
        ("{", "not valid JSON"),
        (
            '[{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": NaN}}}]}]',
            "NaN",
        ),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("{}", "messages"),
        ('{"messages": []}', "no name"),
        (json.dumps({"name": "a", "version": 2, "messages": []}), "upgrade"),
        (json.dumps({"name": "taken", "messages": []}), "already"),
    ],
)
async def test_a_bad_import_says_why_and_stores_nothing(model, exported, message):
    await model.session("taken")
    with pytest.raises(ValueError, match=message):
        await model.import_session(exported)
    assert await model.list_sessions() == ["taken"]


async def test_a_cancelled_turn_leaves_no_trace_whether_running_or_queued(model, dense):
    chat = await model.session("alice")
    with gate(after=4) as held:
        async with chat.stream("running") as running, chat.stream("queued") as queued:
            await read(running, 3)
            queued.cancel()
            assert (await drain(queued))[1].finish_reason == "cancelled"
        held.open()
    assert_same(await chat.send("next", **OPTIONS), await fresh(dense, "next", **OPTIONS))
    assert contents(chat)[::2] == ["next"]


async def test_on_cancel_keep_records_exactly_what_was_read(model):
    chat = await model.session("alice", on_cancel="keep")
    with gate(after=20) as held:
        async with chat.stream("story") as stream:
            await held.reached()
            text = await read(stream, 3)
            stream.cancel()
            held.open()
            pieces, reply = await drain(stream)
    assert (pieces, reply.text, reply.finish_reason) == ([], text, "cancelled")
    assert contents(chat) == ["story", text]


async def test_a_cancel_that_comes_after_the_commit_began_loses(model, monkeypatch):
    revise = Store.revise

    async def cancel_then_revise(*arguments, **keywords):
        stream.cancel()
        return await revise(*arguments, **keywords)

    monkeypatch.setattr(Store, "revise", cancel_then_revise)
    chat = await model.session("alice")
    async with chat.stream("hi", **OPTIONS) as stream:
        _, reply = await drain(stream)
    assert (reply.finish_reason, contents(chat)) == ("length", ["hi", reply.text])


async def test_a_session_that_crashes_comes_back_with_its_history_and_troubles_nobody(model, monkeypatch):
    chat, neighbour = await model.session("alice"), await model.session("bob")
    first = await chat.send("one", **OPTIONS)
    async with neighbour.stream("long", max_tokens=300) as bystander:
        with monkeypatch.context() as patch:
            patch.setattr(Store, "revise", None)
            with pytest.raises(ActorCrashed):
                await chat.send("two", max_tokens=1)
        assert (await drain(bystander))[1].finish_reason == "length"
    await chat.send("three", **OPTIONS)
    assert (contents(chat)[:3], model.stats().restarts) == (["one", first.text, "three"], 0)


async def test_a_session_that_keeps_crashing_is_given_up_alone_and_can_be_opened_again(model, monkeypatch):
    chat, neighbour = await model.session("alice"), await model.session("bob")
    await chat.send("one", **OPTIONS)
    with monkeypatch.context() as patch:
        patch.setattr(Store, "revise", None)
        errors = [type(await outcome(chat.send("crash", max_tokens=1))) for _ in range(7)]
    assert errors == [ActorCrashed] * 6 + [ActorStopped]
    await neighbour.send("fine", **OPTIONS)
    assert len((await model.session("alice")).history) == 2


async def test_a_cancelled_open_leaves_the_name_usable(model):
    for delay in (0, 0.0001, 0.001):
        with anyio.move_on_after(delay):
            await model.session(f"alice {delay}", dedicated=True)
        chat = await model.session(f"alice {delay}", dedicated=True)
        await chat.send("hi", **OPTIONS)
        await chat.close()


@pytest.mark.parametrize("isolation", ["thread", "process"])
async def test_a_dedicated_session_has_its_own_context_and_adapters(dense, tmp_path, isolation):
    adapter = tiny.write_adapter(tmp_path / "adapter.gguf")
    async with open_tiny(dense, isolation=isolation) as model:
        plain = await model.session("plain", dedicated=True, threads=1)
        adapted = await model.session("adapted", dedicated=True, adapters=[adapter])
        replies = await gather(*(chat.send(words(9), max_tokens=30, **GREEDY) for chat in (plain, adapted)))
    assert_same(replies[0], await fresh(dense, words(9), max_tokens=30))
    assert replies[1].text != replies[0].text


async def test_a_dedicated_session_runs_while_the_shared_engine_is_stuck(model):
    chat = await model.session("alice", dedicated=True)
    with gate("start_sampling") as held:
        async with model.stream("stuck"):
            await held.reached()
            held._open = True  # Newcomers pass, and the thread that is waiting stays.
            assert (await chat.send("hi", **OPTIONS)).finish_reason == "length"


async def test_dedicated_sessions_have_a_limit(model):
    first, _ = [await model.session(name, dedicated=True) for name in "ab"]
    with pytest.raises(Overloaded, match="max_dedicated_sessions"):
        await model.session("c", dedicated=True)
    with pytest.raises(ValueError, match="close it first"):
        await model.session("a", dedicated=False)
    await first.close()
    await model.session("c", dedicated=True)


async def test_a_dedicated_engine_that_fails_is_rebuilt_without_the_model_noticing(model, dense):
    steps = iter(range(100))

    def fail_once(entries, masks):
        if next(steps) == 3:
            raise RuntimeError("the decode failed")

    chat = await model.session("alice", dedicated=True)
    with before("run", fail_once):
        reply = await chat.send("hi", **OPTIONS)
    assert_same(reply, await fresh(dense, "hi", **OPTIONS))
    await until(lambda: model.stats().active == 0)
    assert model.stats().restarts == 0
