"""A request runs in a task of the model's."""

import asyncio
import gc
import threading
from contextvars import ContextVar

import anyio
import pytest
import structlog

from llama_actors import ActorCrashed, Done, Message, Overloaded, ToolCall, open_model
from llama_actors.generation.request import Request
from llama_actors.generation.router import Ticket
from llama_actors.sessions.store import Store
from llama_actors.testing import Script
from tests.support.driving import drain, gather, outcome, read, until, until_idle

pytestmark = pytest.mark.anyio

user = ContextVar("user")


def calling(name):
    """A script that calls this tool, and answers with its result."""
    return Script(
        lambda prompt: last.content if (last := prompt.messages[-1]).role == "tool" else ToolCall(name)
    )


async def test_a_tool_gets_a_copy_of_its_own_callers_context_variables():
    async def whoami() -> str:
        name = user.get()
        user.set("changed")
        return name

    async def ask(name, method):
        user.set(name)
        return (await method("Who am I?", tools=[whoami])).text, user.get()

    async with open_model(calling("whoami")) as model:
        chat = await model.session("shared")
        answers = await gather(ask("a", chat.send), ask("b", chat.send), ask("c", model.generate))
    assert answers == [("a", "a"), ("b", "b"), ("c", "c")]


async def test_a_requests_log_lines_have_its_callers_fields():
    async def ask(name):
        structlog.contextvars.bind_contextvars(user=name)
        await chat.send("hi")

    try:
        async with open_model(Script("ok")) as model:
            chat = await model.session("shared")
            with structlog.testing.capture_logs() as events:
                structlog.get_config()["processors"].insert(0, structlog.contextvars.merge_contextvars)
                await gather(ask("a"), ask("b"))
    finally:
        structlog.reset_defaults()
    assert sorted(event["user"] for event in events if event["event"] == "request ended") == ["a", "b"]


async def test_a_streams_tool_starts_only_when_the_next_event_is_awaited():
    async def work() -> str:
        ran.append(True)
        return "done"

    ran = []
    async with open_model(calling("work")) as model, model.stream("go", tools=[work]) as stream:
        assert isinstance(await anext(stream), ToolCall)
        await until_idle(model)
        await anyio.wait_all_tasks_blocked()
        assert not ran
        assert await read(stream, 4) == "done"


async def test_a_timeout_on_the_read_that_runs_a_tool_cancels_the_request():
    async def hang() -> str:
        timeout.cancel()
        await anyio.sleep_forever()

    async with open_model(calling("hang")) as model, model.stream("go", tools=[hang]) as stream:
        await anext(stream)
        with anyio.CancelScope() as timeout:
            await anext(stream)
        done = await anext(stream)
    assert (type(done), done.reply.finish_reason) == (Done, "cancelled")


async def test_a_turn_that_is_kept_after_a_cancel_has_its_answered_calls_and_the_text_that_was_read():
    async def work() -> str:
        return "a result"

    async with open_model(calling("work")) as model:
        chat = await model.session("alice", on_cancel="keep")
        async with chat.stream("go", tools=[work]) as stream:
            await anext(stream)
            text = await read(stream, 3)
            stream.cancel()
            await drain(stream)
    # The cancel loses if the turn was already being written.
    assert [message.content for message in chat.history[:3]] == ["go", "", "a result"]
    assert chat.history[3].content in (text, "a result")


async def test_a_stream_that_is_dropped_on_another_thread_is_cancelled():
    script = Script("never written")
    script.stall()
    async with open_model(script) as model:
        chat = await model.session("alice")
        held = [await chat.stream("running").__aenter__(), await chat.stream("dropped").__aenter__()]
        (dropping := threading.Thread(target=held.pop)).start()
        dropping.join()
        await until(lambda: model.tree().children[0].mailbox == 0)
        script.resume()
        await drain(held[0])
    assert [message.content for message in chat.history] == ["running", "never written"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_native_cancel_cannot_cut_a_commit_or_a_rewind_in_half(monkeypatch):
    async def cancel_then_revise(*arguments, **keywords):
        task.cancel()
        return await revise(*arguments, **keywords)

    async with open_model(Script("ok")) as model:
        chat, revise, lengths = await model.session("alice"), Store.revise, []
        for change in (lambda: chat.send("hi"), chat.rewind):
            with monkeypatch.context() as patch:
                patch.setattr(Store, "revise", cancel_then_revise)
                await asyncio.wait([task := asyncio.create_task(change())])
                await (twin := await chat.fork("twin")).delete()
            lengths.append((task.cancelled(), len(chat.history), len(twin.history)))
    assert lengths == [(True, 2, 2), (True, 0, 0)]


async def test_a_dedicated_session_runs_while_the_shared_queue_is_full_and_takes_no_place_in_it():
    script = Script("answer")
    async with open_model(script, slots=1, max_queue=0) as model:
        first, second = [await model.session(name, dedicated=True) for name in "ab"]
        script.stall()
        async with first.stream("hi") as before:
            await before.accepted()
            async with model.stream("takes the one place") as shared, second.stream("hi") as after:
                await after.accepted()
                assert isinstance(await outcome(model.generate("one too many")), Overloaded)
                script.resume()
                results = await gather(*map(drain, (before, shared, after)))
    assert [reply.text for _, reply in results] == ["answer"] * 3


async def test_nothing_is_kept_of_a_request_however_it_ended():
    def count():
        gc.collect()
        return sum(type(each) in (Request, Ticket) for each in gc.get_objects())

    async def use():
        chat = await model.session("alice")
        for start in (model.stream, chat.stream):
            await drain(start("hi"))
            await outcome(drain(start("too long " * 100)))
            await start("dropped").__aenter__()
            async with start("left") as stream:
                await read(stream, 1)
        script.crash(times=3)
        await outcome(model.generate("hi"))
        await chat.rewind(0)

    script, earlier = Script("answer"), count()
    async with open_model(script, context_size=200, replicas=2) as model:
        await use()
        await until(lambda: count() <= earlier)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_overflow_policy_that_leaks_a_cancellation_fails_its_turn_alone():
    async def leaky(messages, overflow):
        raise asyncio.CancelledError

    async with open_model(Script("ok"), context_size=100) as model:
        chat = await model.session("alice", messages=[Message("user", "long " * 50)], on_overflow=leaky)
        assert isinstance(await outcome(chat.send("hi")), ActorCrashed)
        assert (await model.generate("hi")).text == "ok"


async def test_a_turn_can_follow_at_once_on_a_stream_with_tools_that_was_dropped():
    def unused() -> None: ...

    async with open_model(Script("answer")) as model:
        chat = await model.session("alice")
        async for _ in chat.stream("go", tools=[unused]):
            break
        assert (await chat.send("next")).text == "answer"


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_cancelled_caller_goes_on_only_after_its_tool_has_cleaned_up(streaming):
    async def hang() -> str:
        try:
            scope.cancel()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.01)
            order.append("tool")

    order = []
    async with open_model(calling("hang")) as model:
        with anyio.CancelScope() as scope:
            await (
                drain(model.stream("go", tools=[hang])) if streaming else model.generate("go", tools=[hang])
            )
        order.append("caller")
    assert order == ["tool", "caller"]
