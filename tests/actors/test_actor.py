import logging

import anyio
import pytest

from llama_actors.actors import Actor, ActorSpec, ChildStatus, open_supervisor
from llama_actors.errors import ActorCrashed, ActorStopped, Overloaded, TooManyRestarts
from tests.actors.probes import Boom, Probe, settle, until

pytestmark = pytest.mark.anyio


class Collector(Actor):
    """Answers with all that this instance has collected. Some messages are orders."""

    async def on_start(self):
        self.seen = []

    async def receive(self, message):
        match message:
            case anyio.Event():
                await message.wait()
            case "crash":
                raise Boom
            case "exit":
                self.exit()
            case _ if callable(message):
                return await message(self.ref)
            case _:
                self.seen.append(message)
        return list(self.seen)


async def occupy(ref):
    gate = anyio.Event()
    await ref.tell(gate)
    await settle()
    return gate


async def failure_of(call):
    with pytest.raises((ActorCrashed, ActorStopped)) as caught:
        await call
    return caught.value


async def test_messages_are_handled_in_order():
    async with open_supervisor() as supervisor:
        ref = await supervisor.start(ActorSpec(Collector))
        await ref.tell(1)
        ref.tell_nowait(2)
        assert await ref.ask(3) == [1, 2, 3]
        assert supervisor.children == (ChildStatus("Collector", "running", 0),)


async def test_a_crash_fails_its_own_message_and_a_fresh_actor_gets_the_rest():
    async with open_supervisor() as supervisor, anyio.create_task_group() as group:
        ref = await supervisor.start(ActorSpec(Collector))
        await ref.tell("forgotten")
        gate = await occupy(ref)
        crash = group.create_task(failure_of(ref.ask("crash")))
        await settle()
        await ref.tell("queued")
        gate.set()
        assert await ref.ask("after") == ["queued", "after"]
        assert supervisor.children[0].restarts == 1
    assert isinstance(crash.return_value, ActorCrashed)
    assert isinstance(crash.return_value.__cause__, Boom)


async def test_a_full_mailbox_pushes_back():
    async with open_supervisor() as supervisor, anyio.create_task_group() as group:
        ref = await supervisor.start(ActorSpec(Collector, mailbox_size=1))
        gate = await occupy(ref)
        ref.tell_nowait(1)
        with pytest.raises(Overloaded):
            ref.tell_nowait(None)
        group.start_soon(ref.tell, 2)
        await settle()
        gate.set()
        assert await ref.ask(3) == [1, 2, 3]


async def test_a_cancelled_ask_is_withdrawn_and_frees_its_room():
    async with open_supervisor() as supervisor:
        ref = await supervisor.start(ActorSpec(Collector, mailbox_size=1))
        gate = await occupy(ref)
        async with anyio.create_task_group() as group:
            group.start_soon(ref.ask, "withdrawn")
            await settle()
            group.cancel_scope.cancel()
        ref.tell_nowait(1)
        gate.set()
        assert await ref.ask(2) == [1, 2]


async def test_stopping_fails_the_current_the_queued_and_the_waiting():
    async with anyio.create_task_group() as group, open_supervisor() as supervisor:
        ref = await supervisor.start(ActorSpec(Collector, mailbox_size=1))
        asks = [group.create_task(failure_of(ref.ask(anyio.Event()))) for _ in range(3)]
        await settle()
    assert [type(ask.return_value) for ask in asks] == [ActorStopped] * 3
    with pytest.raises(ActorStopped):
        await ref.tell("late")


async def test_an_ask_that_a_group_restart_interrupts_is_failed():
    async with open_supervisor("one_for_all") as supervisor, anyio.create_task_group() as group:
        sibling = await supervisor.start(Probe())
        ref = await supervisor.start(ActorSpec(Collector))
        ask = group.create_task(failure_of(ref.ask(anyio.Event())))
        await settle()
        await sibling.crash()
        assert await ref.ask(1) == [1]
    assert isinstance(ask.return_value, ActorCrashed)


async def test_an_actor_that_was_given_up_says_why():
    failures = []

    async def application():
        async with open_supervisor(max_restarts=0) as supervisor:
            ref = await supervisor.start(ActorSpec(Collector))
            failures.extend([await failure_of(ref.ask("crash")), await failure_of(ref.ask(1))])

    with pytest.raises(TooManyRestarts) as caught:
        await application()
    assert [type(failure) for failure in failures] == [ActorCrashed, ActorStopped]
    assert failures[1].__cause__ is caught.value


async def test_an_actor_exits_normally_after_answering():
    async with open_supervisor(max_restarts=0) as supervisor:
        ref = await supervisor.start(ActorSpec(Collector), restart="transient")
        assert await ref.ask("exit") == []
        await until(lambda: not supervisor.children)
        assert (await failure_of(ref.ask(1))).__cause__ is None


async def test_asking_oneself_is_refused_even_from_a_subtask():
    async def ask_back(ref):
        with pytest.raises(RuntimeError, match="itself"):
            await ref.ask(1)

    async def ask_back_twice(ref):
        await ask_back(ref)
        async with anyio.create_task_group() as group:
            group.start_soon(ask_back, ref)
        return "refused"

    async with open_supervisor() as supervisor:
        ref = await supervisor.start(ActorSpec(Collector))
        assert await ref.ask(ask_back_twice) == "refused"


async def test_telling_oneself_works_until_it_would_deadlock():
    async def flood(ref):
        await ref.tell(1)
        with pytest.raises(Overloaded):
            await ref.tell(2)

    async with open_supervisor() as supervisor:
        ref = await supervisor.start(ActorSpec(Collector, mailbox_size=1))
        await ref.ask(flood)
        assert await ref.ask(3) == [1, 3]


async def test_on_stop_follows_every_run_and_can_use_an_earlier_sibling():
    answers = []

    class Polite(Collector):
        async def on_stop(self):
            answers.append(await earlier.ask("goodbye"))

    async with open_supervisor() as supervisor:
        earlier = await supervisor.start(ActorSpec(Collector))
        ref = await supervisor.start(ActorSpec(Polite))
        await ref.tell("crash")
        await ref.ask(1)
    assert answers == [["goodbye"], ["goodbye", "goodbye"]]


async def test_messages_are_never_logged(caplog):
    class Fragile(Actor):
        async def receive(self, message):
            raise Boom

    with caplog.at_level(logging.DEBUG, "llama_actors"):
        async with open_supervisor() as supervisor:
            ref = await supervisor.start(ActorSpec(Fragile), restart="temporary")
            await ref.tell("a secret")
            await until(lambda: not supervisor.children)
    assert "Boom" in caplog.text
    assert "secret" not in caplog.text
