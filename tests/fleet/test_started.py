"""Started turns. A worker that closes stands in for one that dies; `faults.py` kills real ones."""

import gc
import math
from contextvars import ContextVar
from dataclasses import dataclass

import anyio
import numpy as np
import pytest

from llama_actors import (
    ActorCrashed,
    ActorStopped,
    ContextOverflow,
    Done,
    Message,
    Overloaded,
    Reasoning,
    SessionConflict,
    Text,
    ToolCall,
    open_model,
)
from llama_actors.testing import Script
from tests.support.driving import GREEDY, assert_same, fresh, gather, open_tiny, outcome, until
from tests.support.gate import gate

pytestmark = pytest.mark.anyio


async def events_of(turn, after=0):
    return [event async for event in turn.events(after)]


async def first_events(turn, count):
    events = turn.events()
    return [await anext(events) for _ in range(count)]


async def hand_over(worker, script, tokens, events, **options):
    """Leave a turn called "t" unfinished after so many tokens. Return the events that were read."""
    async with worker(script) as model:
        script.stall(after_tokens=tokens)
        turn = await (await model.session("alice")).start("hi", id="t", **options)
        seen = await first_events(turn, events)
        async with anyio.create_task_group() as group:
            group.start_soon(model.drain, 0)
            await anyio.wait_all_tasks_blocked()
            script.resume()
        with pytest.raises(ActorStopped):
            await turn.result()
        return [*seen, *turn._journal.events[events:]]


async def test_it_runs_on_with_no_reader_and_no_handle(worker):
    async with worker(Script("answer")) as model:
        chat = await model.session("alice")
        await chat.start("hi", id="t")
        gc.collect()
        await until(lambda: chat.history)
        assert [(turn.id, turn.finish_reason, len(turn.messages)) for turn in chat.turns] == [
            ("t", "stop", 2)
        ]


async def test_every_reader_gets_the_same_events_from_any_point(worker):
    script = Script(Message("assistant", "Åre 🦙", reasoning="hm"), tokens_per_second=200)
    async with worker(script) as one, worker(Script([])) as other:
        turn = await (await one.session("alice")).start("hi", logprobs=2, logit_bias={0: -math.inf})
        await first_events(turn, 1)
        elsewhere = await (await other.session("alice")).turn(turn.id)
        here, there = await gather(events_of(turn), events_of(elsewhere))
        assert here == there
        assert {type(event) for event in here} == {Reasoning, Text, Done}
        assert here[-1].reply.text == "Åre 🦙"
        later = await (await other.session("alice")).turn(turn.id)
        for after in range(len(here) + 2):
            assert await events_of(later, after) == (here[after:] or here[-1:])


async def test_no_event_is_delivered_before_it_is_stored(worker, sql):
    async with worker(Script("abcdefgh", tokens_per_second=300)) as model:
        async for event in (await (await model.session("alice")).start("hi")).events():
            wanted = f'"text":{{"text":"{event.text}"' if isinstance(event, Text) else '"ended"'
            assert wanted in str(sql("SELECT batch FROM records"))


async def test_starting_twice_anywhere_takes_one_turn(worker):
    scripts = Script("answer", tokens_per_second=100), Script("answer", tokens_per_second=100)
    async with worker(scripts[0]) as one, worker(scripts[1]) as other:
        chats = [await one.session("alice"), await other.session("alice")] * 2
        turns = await gather(*(chat.start("hi", id="t") for chat in chats))
        replies = [await turn.result() for turn in turns]
        replies.append(await (await chats[1].start("hi", id="t", max_tokens=1)).result())
        assert replies == replies[:1] * 5
        with pytest.raises(ValueError, match="another message"):
            await chats[0].start("hello", id="t")
        with pytest.raises(KeyError):
            await chats[0].turn("unknown")
        with pytest.raises(KeyError):
            await (await one.session("bob")).turn("t")
        assert len((await one.session("alice")).turns) == 1
    assert len(scripts[0].prompts + scripts[1].prompts) == 1


async def test_started_turns_and_others_keep_their_order(worker):
    async with worker(Script("answer")) as model:
        chat = await model.session("alice")
        for number in range(5):
            await chat.start(str(number))
        await chat.send("5")
        assert [message.content for message in chat.history[::2]] == list("012345")


@pytest.mark.parametrize("again", [lambda chat: chat.turn("t"), lambda chat: chat.start("hi", id="t")])
async def test_another_worker_goes_on_from_the_last_token(worker, again):
    seen = await hand_over(worker, Script("a" * 400, tokens_per_second=500), 5, 5, max_tokens=300)
    async with worker(Script("b" * 400)) as model:
        chat = await model.session("alice")
        assert await chat.unfinished_turns() == ["t"]
        *events, done = await events_of(await again(chat))
        assert await chat.unfinished_turns() == []
    assert events[: len(seen)] == seen
    assert (
        done.reply.text
        == "".join(event.text for event in events)
        == "a" * len(seen) + "b" * (300 - len(seen))
    )
    assert (done.reply.usage.completion_tokens, chat.history[1].content) == (300, done.reply.text)


@pytest.mark.parametrize("tokens", [8, 18, 20, 21, 25, 27, 45])
async def test_text_that_was_held_back_is_neither_lost_nor_repeated(worker, tokens):
    """In the reasoning's closing tag, in a character, in what may be a stop string, and in a call."""
    reply = Message("assistant", "A🦙 STAY", reasoning="hm", tool_calls=(ToolCall("f", arguments={"x": 1}),))
    options = {"stop": "STOP", "tools": [{"name": "f", "parameters": {}}]}
    seen = await hand_over(worker, Script(reply, tokens_per_second=500), tokens, 1, **options)
    async with worker(Script(reply)) as model:
        *events, done = await events_of(await (await model.session("alice")).turn("t"))
    assert events[: len(seen)] == seen
    assert "".join(event.text for event in events if isinstance(event, Text)) == done.reply.text == "A🦙 STAY"
    assert (done.reply.reasoning, [call.arguments for call in done.reply.tool_calls]) == ("hm", [{"x": 1}])


async def test_a_real_model_goes_on_exactly_as_it_would_have(dense, store, tmp_path):
    files, options = {"store": store, "cache_dir": tmp_path / "cache"}, GREEDY | {"max_tokens": 200}
    async with open_tiny(dense, **files) as model:
        with gate(after=8) as held:
            turn = await (await model.session("alice")).start("hi", id="t", **options)
            await first_events(turn, 3)
            async with anyio.create_task_group() as group:
                group.start_soon(model.drain, 0)
                await anyio.wait_all_tasks_blocked()
                held.open()
    async with open_tiny(dense, **files) as model:
        reply = await (await (await model.session("alice")).turn("t")).result()
        assert 0 < model.stats().completion_tokens < 200
    assert_same(reply, await fresh(dense, "hi", **options))


@dataclass
class Point:
    x: int


async def test_a_turn_that_needs_code_waits_for_a_worker_that_has_it(worker):
    answer = '{"x": 1234567890123}'
    await hand_over(worker, Script(answer, tokens_per_second=100), 8, 1, type=Point)
    async with worker(Script(answer), lease_seconds=0.5) as model:
        chat = await model.session("alice")
        with pytest.raises(ActorStopped, match=r"no worker is running.*its type"):
            await (await chat.turn("t")).result()
        for _ in range(2):
            assert (await (await chat.turn("t", type=Point)).result()).value == Point(1234567890123)
        assert (await (await chat.turn("t")).result()).value is None


async def test_a_stored_constraint_gives_every_reader_the_value(worker):
    async with worker(Script("[1, 2]")) as model:
        chat = await model.session("alice")
        await (await chat.start("hi", id="t", json_schema={"type": "array"})).result()
        assert (await (await chat.turn("t")).result()).value == [1, 2]


async def test_another_model_does_not_go_on_from_tokens_that_it_cannot_read(worker, dense):
    await hand_over(worker, Script("a" * 400, tokens_per_second=500), 5, 1)
    async with worker(dense, lease_seconds=0.5) as model:
        with pytest.raises(ActorStopped, match="the model that began it"):
            await (await (await model.session("alice")).turn("t")).result()


async def test_an_unfinished_turn_holds_up_no_other_and_is_not_lost(worker):
    await hand_over(worker, Script("a" * 400, tokens_per_second=500), 5, 1)
    async with worker(Script("b" * 400)) as model:
        await (chat := await model.session("alice")).send("later", max_tokens=1)
        await (await chat.turn("t")).result()
        assert [message.content for message in chat.history[::2]] == ["later", "hi"]


@pytest.mark.parametrize("on_cancel", ["discard", "keep"])
@pytest.mark.parametrize("canceller", [0, 1])
async def test_any_worker_can_cancel(worker, on_cancel, canceller):
    async with worker(Script("x" * 10_000, tokens_per_second=50)) as one, worker(Script([])) as other:
        turns = [await (await one.session("alice")).start("hi", id="t", on_cancel=on_cancel)]
        await first_events(turns[0], 2)
        turns.append(await (await other.session("alice")).turn("t"))
        await turns[canceller].cancel()
        here, there = await gather(*map(events_of, turns))
        reply = here[-1].reply
        assert (here, reply.finish_reason, reply.text) == (there, "cancelled", "x" * (len(here) - 1))
        history = [message.content for message in (await other.session("alice")).history]
        assert history == (["hi", reply.text] if on_cancel == "keep" else [])
        await turns[canceller].cancel()


async def test_a_turn_that_waits_in_line_is_cancelled_at_once(worker):
    script = Script("answer")
    async with worker(script) as one, worker(Script([])) as other:
        script.stall()
        running, waiting = [await (await one.session("alice")).start("hi", id=name) for name in "ab"]
        await until(lambda: script.prompts)
        await (await (await other.session("alice")).turn("b")).cancel()
        assert (await waiting.result()).finish_reason == "cancelled"
        script.resume()
        assert (await running.result()).text == "answer"
    assert len(script.prompts) == 1


async def test_a_turn_with_no_worker_can_be_cancelled_by_one_that_could_not_run_it(worker):
    seen = await hand_over(
        worker, Script("a" * 400, tokens_per_second=500), 5, 5, tools=[find_order], on_cancel="keep"
    )
    async with worker(Script([])) as model:
        await (turn := await (chat := await model.session("alice")).turn("t")).cancel()
        assert (await turn.result()).text == chat.history[1].content == "a" * len(seen)


def find_order():
    raise LookupError("no such order")


@pytest.mark.parametrize(
    ("message", "here", "there"),
    [("long " * 200, ContextOverflow, ContextOverflow), ("hi", LookupError, ActorCrashed)],
    ids=["overflow", "tool"],
)
async def test_a_failure_is_the_turns_ending_for_everyone(worker, message, here, there):
    script = Script(ToolCall("find_order"))
    async with worker(script, context_size=900) as one, worker(Script([])) as other:
        options = {"id": "t", "tools": [find_order]}
        first = await outcome((await (await one.session("alice")).start(message, **options)).result())
        second = await outcome(events_of(await (await other.session("alice")).start(message, **options)))
        assert (type(first), type(second)) == (here, there)
        assert str(first) in str(second)
        assert (await one.session("alice")).history == []


async def test_a_turn_that_was_too_large_is_a_value_error_for_every_reader(worker):
    half = "word " * 1_000_000  # Each is within the limit, but the two together are not.
    async with worker(Script([])) as model:
        chat = await model.session("alice")
        for _ in range(2):
            with pytest.raises(ValueError, match="larger than the limit"):
                await (await chat.start(half, id="t", template_variables={"other": half})).result()


@pytest.mark.parametrize("is_started", [False, True])
async def test_subclasses_of_str_and_int_are_stored_as_their_values(worker, is_started):
    class Count(int): ...

    async def ask(**options):
        answer = await (chat.start if is_started else chat.send)(np.str_("hi"), **options)
        return (await answer.result() if is_started else answer).text

    async with worker(Script("hello world")) as model:
        chat = await model.session("alice")
        assert [await ask(stop=np.str_("wor")), await ask(max_tokens=Count(3))] == ["hello ", "hel"]
    async with worker(Script([])) as model:
        assert (await model.session("alice")).history[0].content == "hi"


async def test_a_turn_is_refused_for_load_before_it_is_stored_and_never_after(worker):
    await hand_over(worker, Script("a" * 400, tokens_per_second=500), 5, 1)
    script = Script("a" * 400)
    async with worker(script, slots=1, max_queue=0) as model:
        chat = await model.session("alice")
        script.stall()
        async with model.stream("takes the one place"):
            with pytest.raises(Overloaded):
                await chat.start("hi", id="refused")
            assert await chat.unfinished_turns() == ["t"]
            turn = await chat.turn("t")
            await until(lambda: len(script.prompts) == 2)
            script.resume()
            assert (await turn.result()).finish_reason == "stop"


async def test_a_reader_on_another_worker_neither_runs_a_turn_nor_waits_for_it(worker):
    script = Script("answer")
    async with worker(script, lease_seconds=1) as one, worker(Script([])) as other:
        script.stall()
        for name in "abc":
            await (await one.session("alice")).start(name, id=name)
        turn = await (chat := await other.session("alice")).turn("c")
        assert [info.name for info in await other.find_sessions(unfinished=True)] == ["alice"]
        await chat.close()
        await other.drain(math.inf)
        script.resume()
        assert (await turn.result()).text == "answer"
        assert [turn.id for turn in (await other.session("alice")).turns] == ["a", "b", "c"]
        assert await other.find_sessions(unfinished=True) == []


async def test_a_retry_that_came_too_early_takes_over_by_itself_with_its_callers_context(worker):
    async def whose():
        return user.get()

    def reply(prompt):
        return prompt.messages[-1].content if prompt.messages[-1].role == "tool" else ToolCall("whose")

    user = ContextVar("user")
    async with worker(Script(reply)) as other:
        async with worker(Script(reply, tokens_per_second=1)) as one:
            await (await one.session("alice")).start("hi", id="t", tools=[whose])
            user.set("alice")
            await (chat := await other.session("alice")).start("hi", id="t", tools=[whose])
            gc.collect()
        await until(lambda: chat.history)
        assert chat.history[-1].content == "alice"


async def test_a_worker_that_lost_its_lease_adds_nothing_to_the_journal(worker, sql):
    script = Script("a" * 20)
    async with worker(script) as one, worker(Script("b" * 20)) as other:
        script.stall(after_tokens=5)
        stale = await (await one.session("alice")).start("hi", id="t")
        await first_events(stale, 5)
        sql("DELETE FROM leases")
        script.resume()
        with pytest.raises(SessionConflict):
            await stale.result()
        assert (await (await (await other.session("alice")).turn("t")).result()).text == "a" * 5 + "b" * 15


async def test_after_its_journal_is_pruned_a_turn_is_still_not_taken_twice(worker, sql):
    script = Script(["12"])
    async with worker(script, journal_seconds=0.1) as model:
        chat, options = await model.session("alice"), {"id": "t", "type": int}
        await (await chat.start("hi", **options)).result()
        await until(lambda: not sql("SELECT * FROM journals") + sql("SELECT * FROM records"))
        [done] = await events_of(await chat.start("hi", **options))
        assert (done.reply.text, done.reply.value, done.reply.finish_reason) == ("12", 12, "stop")
        assert (await (await chat.turn("t")).result()).text == "12"
        with pytest.raises(ValueError, match="another message"):
            await chat.start("hello", id="t")


async def test_a_running_turn_is_never_pruned(worker):
    async with worker(Script("x" * 20, tokens_per_second=40), journal_seconds=0.1) as model:
        assert (await (await (await model.session("alice")).start("hi")).result()).text == "x" * 20


async def test_journals_go_with_their_turn_and_with_their_session(worker, sql):
    def everything():
        return str([sql(f"SELECT * FROM {table}") for table in ("journals", "records", "turns")])

    async with worker(Script(lambda prompt: prompt.messages[-1].content)) as model:
        chat = await model.session("alice")
        for word in ("kept", "secret"):
            await (await chat.start(word, id=word[0])).result()
        await chat.rewind()
        assert ("kept" in everything(), "secret" in everything()) == (True, False)
        with pytest.raises(ValueError, match="erased"):
            await chat.start("secret", id="s")
        with pytest.raises(KeyError):
            await chat.turn("s")
        await chat.delete()
        assert everything() == "[[], [], []]"


async def test_a_timeout_around_a_read_loses_no_event():
    script = Script("abc")
    async with open_model(script) as model:
        script.stall()
        events = (await (await model.session("alice")).start("hi")).events()
        with anyio.move_on_after(0.01):
            await anext(events)
        script.resume()
        assert "".join([event.text async for event in events if isinstance(event, Text)]) == "abc"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"id": ""}, ValueError),
        ({"id": "x" * 257}, ValueError),
        ({"id": "a\0"}, ValueError),
        ({"id": 7}, TypeError),
        ({"temperature": -1}, ValueError),
        ({"tools": "search"}, TypeError),
    ],
)
async def test_a_bad_start_stores_nothing(options, error):
    async with open_model(Script("answer")) as model:
        with pytest.raises(error):
            await (chat := await model.session("alice")).start("hi", **options)
        assert await chat.unfinished_turns() == []


async def test_draining_finishes_what_it_can_and_refuses_the_rest(worker):
    async def consult():
        await until(lambda: refused)
        return (await model.generate("nested")).text

    def reply(prompt):
        return ToolCall("consult") if prompt.messages[-1].content == "hi" else "answer"

    refused = []
    async with worker(Script(reply)) as model, anyio.create_task_group() as group:
        turn = await (chat := await model.session("alice")).start("hi", tools=[consult])
        group.start_soon(model.drain, 60)
        await anyio.wait_all_tasks_blocked()
        calls = (model.generate, model.complete, chat.send, chat.start, chat.edit)
        refused += [type(await outcome(call("new"))) for call in calls]
        assert refused == [ActorStopped] * 5
        assert (await (await chat.turn(turn.id)).result()).messages[1].content == "answer"


async def test_draining_fails_a_plain_turn_that_is_too_slow_and_frees_its_lease(worker, sql):
    async with worker(Script("x" * 10_000, tokens_per_second=50)) as model:
        chat = await model.session("alice")
        async with chat.stream("hi") as stream:
            await anext(stream)
            await model.drain(0.05)
            assert sql("SELECT * FROM leases") == []
            with pytest.raises(ActorStopped, match="drained"):
                [_ async for _ in stream]
