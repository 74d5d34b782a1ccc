"""Native cancellation, which cuts through anyio's shields."""

import asyncio

import anyio
import pytest

from llama_actors.actors import Actor, ActorSpec, Mailbox, open_supervisor
from llama_actors.errors import ActorCrashed
from tests.actors.probes import LivingProbe, Probe, family, only, settle, until

pytestmark = pytest.mark.asyncio


async def test_repeated_cancellation_still_stops_children_in_order():
    journal, a, b = family("ab", LivingProbe)
    b.stop_gate = anyio.Event()

    async def application():
        async with open_supervisor() as supervisor:
            await supervisor.start(a)
            await supervisor.start(b)
            await anyio.sleep_forever()

    task = asyncio.create_task(application())
    await until(lambda: b.ready)
    for _ in range(3):
        task.cancel()
        await settle()
    assert a.ready
    assert not task.done()
    b.stop_gate.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert only(journal, "stop", "leave") == ["stop b", "leave b", "stop a", "leave a"]


@pytest.mark.parametrize("turns", range(16))
async def test_cancelling_at_any_moment_leaves_nothing_behind(turns):
    probe, tasks = LivingProbe(), asyncio.all_tasks()

    async def application():
        async with open_supervisor() as supervisor:
            await supervisor.start(probe)
            await anyio.sleep_forever()

    task = asyncio.create_task(application())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert asyncio.all_tasks() == tasks
    assert len(only(probe.journal, "enter")) == len(only(probe.journal, "leave")) == len(probe.reasons)


async def test_a_timeout_on_start_stops_the_child():
    probe = Probe()
    probe.start_gate = anyio.Event()
    async with open_supervisor() as supervisor:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await supervisor.start(probe)
        assert len(probe.reasons) == 1
        await until(lambda: not supervisor.children)


async def test_cancelling_stop_only_ends_the_wait():
    async with open_supervisor() as supervisor:
        probe = await supervisor.start(Probe())
        probe.stop_gate = anyio.Event()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await supervisor.stop(probe)
        probe.stop_gate.set()
        await until(lambda: not supervisor.children)
        assert probe.journal[-1] == "stop probe"


async def test_a_leaked_cancellation_is_a_crash_of_that_child_alone():
    async with open_supervisor() as supervisor:
        sibling = await supervisor.start(Probe())
        probe = await supervisor.start(Probe())
        await probe.crash(asyncio.CancelledError())
        assert (probe.numbers, sibling.numbers, sibling.ready) == ([0, 1], [0], True)


async def test_a_cancellation_leaked_at_first_start_does_not_cancel_the_caller():
    probe = Probe()
    probe.start_error = asyncio.CancelledError()
    async with open_supervisor() as supervisor:
        with pytest.raises(RuntimeError, match="cancellation"):
            await supervisor.start(probe)


async def test_an_actor_whose_task_is_cancelled_fails_the_ask_and_comes_back():
    class Careless(Actor):
        async def receive(self, message):
            if message == "cancel":
                asyncio.current_task().cancel()
                await anyio.sleep_forever()
            return message

    async with open_supervisor() as supervisor:
        ref = await supervisor.start(ActorSpec(Careless))
        with pytest.raises(ActorCrashed):
            await ref.ask("cancel")
        assert await ref.ask("again") == "again"


async def test_a_getter_cancelled_after_its_wake_up_leaves_the_item_to_the_next():
    mailbox = Mailbox(1)
    first, second = asyncio.create_task(mailbox.get()), asyncio.create_task(mailbox.get())
    await settle()
    mailbox.put_nowait("item")
    first.cancel()
    assert await second == "item"
    assert first.cancelled()


async def test_a_putter_cancelled_after_its_wake_up_leaves_the_room_to_the_next():
    mailbox = Mailbox(1)
    mailbox.put_nowait(0)
    first, second = asyncio.create_task(mailbox.put(1)), asyncio.create_task(mailbox.put(2))
    await settle()
    await mailbox.get()
    first.cancel()
    await second
    assert mailbox.close() == [2]
