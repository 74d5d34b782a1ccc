import anyio
import pytest

from llama_actors.actors import Mailbox
from llama_actors.errors import ActorStopped, Overloaded
from tests.actors.probes import Boom, settle

pytestmark = pytest.mark.anyio


async def test_a_full_mailbox_refuses_or_waits_and_keeps_order():
    mailbox = Mailbox(2)
    mailbox.put_nowait(0)
    await mailbox.put(1)
    with pytest.raises(Overloaded):
        mailbox.put_nowait(None)
    async with anyio.create_task_group() as group:
        for item in (2, 3, 4):
            group.start_soon(mailbox.put, item)
            await settle()
        assert len(mailbox) == 2
        assert [await mailbox.get() for _ in range(5)] == [0, 1, 2, 3, 4]


async def test_put_nowait_does_not_overtake_a_waiting_put():
    mailbox = Mailbox(1)
    mailbox.put_nowait("first")
    async with anyio.create_task_group() as group:
        group.start_soon(mailbox.put, "second")
        await settle()
        mailbox.discard("first")
        with pytest.raises(Overloaded):
            mailbox.put_nowait("third")
    assert mailbox.close() == ["second"]


async def test_waiting_getters_are_served_in_order():
    mailbox, getters = Mailbox(3), []
    async with anyio.create_task_group() as group:
        for _ in range(3):
            getters.append(group.create_task(mailbox.get()))
            await settle()
        for item in range(3):
            mailbox.put_nowait(item)
    assert [getter.return_value for getter in getters] == [0, 1, 2]


async def test_closing_returns_what_was_left_and_fails_everyone():
    full, empty, reason = Mailbox(1), Mailbox(1), ActorStopped("over")
    reason.__cause__ = Boom()
    full.put_nowait("left")

    async def refused(call, *arguments):
        with pytest.raises(ActorStopped, match="over") as caught:
            await call(*arguments)
        assert caught.value.__cause__ is reason.__cause__

    async with anyio.create_task_group() as group:
        for _ in range(2):
            group.start_soon(refused, full.put, "late")
            group.start_soon(refused, empty.get)
        await settle()
        assert (full.close(reason), empty.close(reason), full.close()) == (["left"], [], [])
    await refused(full.get)
    with pytest.raises(ActorStopped):
        full.put_nowait("later")


async def test_a_cancelled_call_does_nothing_even_when_it_need_not_wait():
    mailbox = Mailbox(2)
    mailbox.put_nowait("kept")
    with anyio.move_on_after(0):
        await mailbox.get()
    with anyio.move_on_after(0):
        await mailbox.put("dropped")
    assert mailbox.close() == ["kept"]


def test_a_mailbox_needs_room_for_an_item():
    with pytest.raises(ValueError, match="1 or more"):
        Mailbox(0)
