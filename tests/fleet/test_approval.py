"""Calls that wait for a decision, and tools that never run twice."""

import anyio
import pytest

from llama_actors import ActorStopped, InvalidOutput, Message, SessionConflict, Tool, ToolCall, open_model
from llama_actors.sessions.journal import Journals
from llama_actors.sessions.ledger import OUTCOME_UNKNOWN
from llama_actors.testing import Script
from tests.support.driving import gather, outcome, until

pytestmark = pytest.mark.anyio

ASK = {"name": "ask"}


class Shop:
    def __init__(self):
        self.runs = []
        self.hangs = False

    async def lookup(self):
        self.runs.append("lookup")
        return "found"

    async def refund(self):
        self.runs.append("refund")
        if self.hangs:
            await anyio.sleep_forever()
        return "refunded"

    @property
    def tools(self):
        return [self.lookup, Tool(self.refund, needs_approval=True), ASK]


def calling(*names, **options):
    """It calls these, and then repeats their results."""

    def reply(prompt):
        if prompt.messages[-1].role != "tool":
            return Message("assistant", tool_calls=tuple(map(ToolCall, names)))
        return " | ".join(message.content for message in prompt.messages if message.role == "tool")

    return Script(reply, **options)


def approving(chat):
    return {call.id: True for call in chat.pending_calls}


async def test_an_approval_outlives_the_process_and_results_keep_the_calls_order(worker):
    shop = Shop()
    async with worker(calling("refund", "lookup", "ask")) as model:
        reply = await (chat := await model.session("alice")).send("hi", tools=shop.tools)
        assert (reply.finish_reason, reply.pending_calls, shop.runs) == (
            "tool_calls",
            chat.pending_calls,
            ["lookup"],
        )
    async with worker(calling()) as model:
        refund, ask = (chat := await model.session("alice")).pending_calls
        reply = await chat.resume({refund.id: True, ask.id: "blue"}, tools=shop.tools)
    assert (reply.text, shop.runs, chat.pending_calls) == (
        "refunded | found | blue",
        ["lookup", "refund"],
        (),
    )


async def test_a_declined_call_is_not_run(worker):
    async with worker(calling("refund")) as model:
        await (chat := await model.session("alice")).send("hi", tools=(shop := Shop()).tools)
        assert "declined" in (await chat.resume({chat.pending_calls[0].id: False})).text
    assert shop.runs == []


async def test_approving_twice_anywhere_runs_once_and_gives_one_reply(worker, sql):
    shop = Shop()
    async with worker(calling("refund")) as one, worker(calling()) as other:
        await (first := await one.session("alice")).send("hi", tools=shop.tools)
        decisions = approving(second := await other.session("alice"))
        replies = await gather(*(chat.resume(decisions, tools=shop.tools) for chat in (first, second) * 2))
        replies.append(await second.resume(decisions, tools=shop.tools))
        with pytest.raises(ValueError, match="answered already"):
            await first.resume(dict.fromkeys(decisions, False))
    assert (replies, shop.runs, len(first.turns)) == (replies[:1] * 5, ["refund"], 2)
    assert "refunded" not in str(sql("SELECT * FROM tool_runs"))


async def test_an_approval_that_was_rewound_does_not_run_its_call_again(worker):
    async with worker(calling("refund")) as model:
        await (chat := await model.session("alice")).send("hi", tools=(shop := Shop()).tools)
        await chat.resume(decisions := approving(chat), tools=shop.tools)
        await chat.rewind()
        assert "outcome is unknown" in (await chat.resume(decisions, tools=shop.tools)).text
    assert shop.runs == ["refund"]


async def test_a_resume_that_failed_in_a_later_round_repeats_none_of_that_rounds_calls(worker):
    async def broken():
        raise OSError("the printer is on fire")

    script = Script([ToolCall("refund"), ToolCall("lookup"), ToolCall("broken"), "Sorry."])
    async with worker(script) as model:
        await (chat := await model.session("alice")).send("hi", tools=(shop := Shop()).tools)
        decisions, tools = approving(chat), [*shop.tools, broken]
        with pytest.raises(OSError, match="on fire"):
            await chat.resume(decisions, tools=tools)
        assert (await chat.resume(decisions, tools=tools)).text == "Sorry."
    results = [message.content for message in chat.history if message.role == "tool"]
    assert (shop.runs, results) == (["refund", "lookup"], ["refunded", "found", OUTCOME_UNKNOWN])


@pytest.mark.parametrize("is_started", [False, True])
async def test_a_turn_in_place_of_a_resume_that_broke_off_has_the_result(worker, sql, is_started):
    async with worker(Script([ToolCall("refund"), "long", "Yes."]), journal_seconds=0.1) as model:
        await (chat := await model.session("alice")).send("hi", tools=(shop := Shop()).tools)
        with pytest.raises(InvalidOutput):
            await chat.resume(approving(chat), tools=shop.tools, regex="[a-z]+", max_tokens=2)
        for _ in range(1 + is_started):
            await ((await chat.start("Hello?", id="t")).result() if is_started else chat.send("Hello?"))
            await until(lambda: not sql("SELECT * FROM journals"))
    assert [message.content for message in chat.history[2:]] == ["refunded", "Hello?", "Yes."]


async def test_no_tool_starts_once_a_cancel_has_returned_anywhere(worker, monkeypatch):
    monkeypatch.setattr(Journals, "keep_following", lambda self: anyio.sleep_forever())
    shop, script = Shop(), calling("lookup")
    async with worker(script) as one, worker(calling()) as other:
        script.stall()
        turn = await (await one.session("alice")).start("hi", id="t", tools=shop.tools)
        await until(lambda: script.prompts)
        await (await (await other.session("alice")).turn("t")).cancel()
        script.resume()
        assert ((await turn.result()).finish_reason, shop.runs) == ("cancelled", [])


@pytest.mark.parametrize(("decision", "idempotent"), [(True, False), (False, False), (True, True)])
async def test_a_resume_that_failed_after_its_tool_ran_uses_that_result_next_time(
    worker, decision, idempotent
):
    tools = [Tool((shop := Shop()).refund, needs_approval=True, idempotent=idempotent)]
    async with worker(calling("refund")) as model:
        await (chat := await model.session("alice")).send("hi", tools=tools)
        with pytest.raises(InvalidOutput):
            await chat.resume(approving(chat), tools=tools, regex="[a-z]+", max_tokens=2)
        reply = await chat.resume({chat.pending_calls[0].id: decision}, tools=tools)
    assert (reply.text, shop.runs) == ("refunded", ["refund"])


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("needs_approval", [False, True])
async def test_a_call_that_was_interrupted_is_run_again_only_if_idempotent(
    worker, idempotent, needs_approval
):
    async def take(chat):
        reply = await (await chat.start("hi", id="t", tools=tools)).result()
        return await chat.resume({reply.pending_calls[0].id: True}, tools=tools) if needs_approval else reply

    shop = Shop()
    shop.hangs = True
    tools = [shop.lookup, Tool(shop.refund, idempotent=idempotent, needs_approval=needs_approval)]
    async with anyio.create_task_group() as group, worker(calling("lookup", "refund")) as model:
        group.start_soon(outcome, take(await model.session("alice")))
        await until(lambda: len(shop.runs) == 2)
    shop.hangs = False
    async with worker(calling()) as model:
        found, refunded = (await take(await model.session("alice"))).text.split(" | ")
    assert (found, sorted(shop.runs)) == ("found", ["lookup", *["refund"] * (1 + idempotent)])
    assert refunded == "refunded" if idempotent else "outcome is unknown" in refunded


async def test_a_turn_handed_over_after_its_tools_does_not_run_them_again(worker):
    shop = Shop()
    async with worker(calling("lookup", tokens_per_second=100)) as model:
        events = (turn := await (await model.session("alice")).start("hi", id="t", tools=shop.tools)).events()
        seen = [await anext(events), await anext(events)]
        await model.drain(0)
    async with worker(calling()) as model:
        turn = await (await model.session("alice")).turn("t", tools=shop.tools)
        *events, done = [event async for event in turn.events()]
    assert (events[:2], done.reply.tool_calls, done.reply.text) == (seen, (seen[0],), "found")
    assert shop.runs == ["lookup"]


async def test_a_worker_that_lost_its_lease_starts_no_tool(worker, sql):
    shop, script = Shop(), calling("lookup")
    async with worker(script) as model:
        script.stall()
        turn = await (await model.session("alice")).start("hi", tools=shop.tools)
        await until(lambda: script.prompts)
        sql("DELETE FROM leases")
        script.resume()
        assert isinstance(await outcome(turn.result()), SessionConflict)
    assert shop.runs == []


async def test_a_worker_that_lost_its_lease_in_a_tool_stores_no_result(worker, sql):
    async def lookup():
        sql("DELETE FROM leases")
        return "found"

    async with worker(calling("lookup")) as model:
        turn = await (await model.session("alice")).start("hi", tools=[lookup])
        assert isinstance(await outcome(turn.result()), SessionConflict)
    assert sql("SELECT result FROM tool_runs") == [(None,)]


async def test_bad_decisions_are_refused_and_change_nothing():
    async with open_model(calling("refund", "ask")) as model:
        await (chat := await model.session("alice")).send("hi", tools=(shop := Shop()).tools)
        refund, ask = (call.id for call in chat.pending_calls)
        for decisions, error, cause in [
            ({refund: True}, ValueError, "each pending call"),
            ({refund: True, ask: "", "other": True}, ValueError, "each pending call"),
            ({refund: True, ask: True}, ValueError, "no function for 'ask'"),
            ({refund: 1, ask: ""}, TypeError, "decisions"),
            ({refund: None, ask: ""}, TypeError, "decisions"),
        ]:
            with pytest.raises(error, match=cause):
                await chat.resume(decisions, tools=shop.tools)
        with pytest.raises(ValueError, match="pending calls"):
            await chat.append(Message("assistant", "A colleague has joined."))
        assert (len(chat.pending_calls), shop.runs, await chat.unfinished_turns()) == (2, [], [])
        await chat.close()
        with pytest.raises(ActorStopped):
            await chat.resume({refund: False, ask: ""})


async def test_without_a_session_the_reply_has_the_calls_that_are_left():
    async with open_model(calling("refund", "unknown", "lookup")) as model:
        reply = await model.generate("hi", tools=(shop := Shop()).tools)
    assert ([call.name for call in reply.pending_calls], shop.runs) == (["refund"], ["lookup"])
    assert "no tool called 'unknown'" in reply.messages[1].content


@pytest.mark.parametrize("make", [lambda: Tool({"name": "f"}), lambda: Tool(print, needs_approval="no")])
def test_a_tool_takes_a_function_and_booleans(make):
    with pytest.raises(TypeError):
        make()
