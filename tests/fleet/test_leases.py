"""Any worker can take any turn."""

import pytest

from llama_actors import ActorStopped, SessionConflict
from llama_actors.sessions.store import Store
from llama_actors.testing import Script
from tests.support.driving import drain, gather, outcome, until

pytestmark = pytest.mark.anyio


def contents(chat):
    return [message.content for message in chat.history]


def counting():
    return Script(lambda prompt: str(len(prompt.messages)))


async def test_each_turn_is_answered_from_the_latest_history(worker):
    async with worker(counting()) as one, worker(counting()) as other:
        first, second = await one.session("alice"), await other.session("alice")
        for chat in (first, second, first):
            await chat.send("hi")
        assert contents(first)[1::2] == ["1", "3", "5"]
        await second.rewind(2)
        await second.append("aside")
        assert (await first.send("hi")).text == "4"
        assert (await other.session("alice")).turns == first.turns


async def test_turns_sent_at_once_from_three_workers_each_see_all_before_them(worker):
    async with worker(counting()) as a, worker(counting()) as b, worker(counting()) as c:
        chats = await gather(*(model.session("alice") for model in (a, b, c)))
        await gather(*(chat.send("hi") for chat in chats * 4))
        assert contents(await a.session("alice"))[1::2] == [str(count) for count in range(1, 24, 2)]


async def test_a_worker_that_waits_goes_before_the_holders_next_turn(worker, sql):
    script = Script("answer")
    async with worker(script, lease_seconds=0.5) as one, worker(counting()) as other:
        first, second = await one.session("alice"), await other.session("alice")
        script.stall()
        async with first.stream("1") as running, first.stream("3") as behind:
            await running.accepted()
            async with second.stream("2") as waiting:
                await until(lambda: len(sql("SELECT * FROM leases")) == 2)
                script.resume()
                await gather(*map(drain, (running, behind, waiting)))
        assert contents(first)[::2] == ["1", "2", "3"]
    assert sql("SELECT * FROM leases") == []


async def test_a_lease_is_renewed_for_as_long_as_its_turn_takes(worker, sql):
    script = Script("answer")
    async with worker(script, lease_seconds=0.5) as model:
        script.stall()
        async with (await model.session("alice")).stream("hi") as stream:
            await stream.accepted()
            [(first,)] = sql("SELECT expires FROM leases")
            await until(lambda: sql("SELECT expires FROM leases")[0][0] > first + 500_000)
            script.resume()


async def test_a_cancelled_wait_gives_up_its_place(worker, sql):
    script = Script("answer")
    async with worker(script) as one, worker(counting()) as other:
        script.stall()
        async with (await one.session("alice")).stream("held") as held:
            await held.accepted()
            async with (await other.session("alice")).stream("withdrawn") as waiting:
                await until(lambda: len(sql("SELECT * FROM leases")) == 2)
                waiting.cancel()
                assert (await drain(waiting))[1].finish_reason == "cancelled"
            assert len(sql("SELECT * FROM leases")) == 1
            script.resume()


async def test_a_worker_that_was_passed_over_writes_nothing(worker, monkeypatch):
    async def frozen(self, held):
        return {lease.token for lease in held}

    monkeypatch.setattr(Store, "renew", frozen)
    script = Script("stale")
    async with worker(script, lease_seconds=0.5) as one, worker(Script("fresh")) as other:
        first = await one.session("alice")
        script.stall()
        async with first.stream("slow") as slow:
            await slow.accepted()
            await (await other.session("alice")).send("quick")
            script.resume()
            error = await outcome(drain(slow))
        assert (type(error), error.reply.text) == (SessionConflict, "stale")
        assert contents(first) == ["quick", "fresh"]
        await first.send("again")
        assert len((await other.session("alice")).history) == 4


async def test_a_turn_stops_as_soon_as_its_lease_is_found_to_be_lost(worker, sql):
    async with worker(Script("x" * 10_000, tokens_per_second=20), lease_seconds=0.5) as model:
        chat = await model.session("alice")
        async with chat.stream("hi") as stream:
            await anext(stream)
            sql("DELETE FROM leases")
            with pytest.raises(SessionConflict):
                await drain(stream)


@pytest.mark.parametrize("is_mid_turn", [False, True])
async def test_a_deleted_session_never_comes_back(worker, is_mid_turn):
    script = Script("answer")
    async with worker(script) as one, worker(counting()) as other:
        await (chat := await one.session("alice", system="Secret.")).send("hi")
        if is_mid_turn:
            script.stall()
            async with chat.stream("again") as stream:
                await stream.accepted()
                assert await other.delete_session("alice")
                script.resume()
                with pytest.raises(SessionConflict):
                    await drain(stream)
        else:
            assert await other.delete_session("alice")
        for use in (
            lambda: chat.start("hi"),
            lambda: chat.send("hi"),
            lambda: chat.append("hi"),
            chat.rewind,
        ):
            with pytest.raises(ActorStopped, match="deleted"):
                await use()
        assert await other.list_sessions() == []
        assert (await one.session("alice")).history == []


async def test_a_name_that_another_worker_used_again_leads_to_the_new_session(worker):
    async with worker(counting()) as one, worker(counting()) as other:
        await (old := await one.session("alice", cache_scope="old")).send("old")
        await other.delete_session("alice")
        await (await other.session("alice")).send("new")
        assert contents(await one.session("alice")) == ["new", "1"]
        assert isinstance(await outcome(old.send("hi")), ActorStopped)


async def test_text_that_another_worker_erased_leaves_this_ones_cache(worker):
    async with worker(counting()) as one, worker(counting()) as other:
        await (chat := await one.session("alice")).send("secret " * 30)
        await (await other.session("alice")).rewind()
        assert (await chat.send("secret " * 30)).usage.cached_tokens < 20
