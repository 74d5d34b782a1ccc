import logging

import anyio
import pytest

from llama_actors.actors import ChildStatus, open_supervisor
from llama_actors.errors import ActorStopped, TooManyRestarts
from tests.actors.probes import Boom, Probe, family, only, settle, until

pytestmark = pytest.mark.anyio

RESTART_OF_B = {
    "one_for_one": ["stop b", "start b"],
    "rest_for_one": ["stop b", "stop c", "start b", "start c"],
    "one_for_all": ["stop b", "stop c", "stop a", "start a", "start b", "start c"],
}


async def start_all(supervisor, *probes):
    for probe in probes:
        await supervisor.start(probe)


@pytest.mark.parametrize("strategy", RESTART_OF_B)
@pytest.mark.parametrize(
    ("restart", "exit", "restarted"),
    [
        ("permanent", "return", True),
        ("permanent", "crash", True),
        ("permanent", "stop", False),
        ("transient", "return", False),
        ("transient", "crash", True),
        ("transient", "stop", False),
        ("temporary", "return", False),
        ("temporary", "crash", False),
        ("temporary", "stop", False),
    ],
)
async def test_the_restart_type_decides_whether_and_the_strategy_who(strategy, restart, exit, restarted):
    journal, a, b, c = family()
    error = Boom() if exit == "crash" else None
    # The tightest budget: a group restart counts once, and an exit without a restart is free.
    async with open_supervisor(strategy, max_restarts=int(restarted)) as supervisor:
        await supervisor.start(a)
        await supervisor.start(b, restart=restart)
        await supervisor.start(c)
        journal.clear()

        if exit == "stop":
            await supervisor.stop(b)
        else:
            b.end(error)
        expected = RESTART_OF_B[strategy] if restarted else ["stop b"]
        await until(lambda: expected[-1] in journal)
        await settle()

        assert only(journal, "start", "stop") == expected
        assert [reason.__cause__ for reason in b.reasons] == ([] if restarted else [error])
        assert supervisor.children == tuple(
            ChildStatus(name, "running", expected.count(f"start {name}"))
            for name in ("abc" if restarted else "ac")
        )
    assert [len(probe.reasons) for probe in (a, b, c)] == [1, 1, 1]


@pytest.mark.parametrize("strategy", ["one_for_all", "rest_for_one"])
async def test_a_group_restart_brings_back_transient_siblings_but_not_temporary_ones(strategy):
    _, a, b, c = family()
    async with open_supervisor(strategy) as supervisor:
        await supervisor.start(a)
        await supervisor.start(b, restart="temporary")
        await supervisor.start(c, restart="transient")
        await a.crash()
        await until(lambda: c.numbers == [0, 1])
        assert [child.name for child in supervisor.children] == ["a", "c"]
        assert len(b.reasons) == 1


async def test_siblings_that_fall_together_cost_one_restart():
    _, a, b = family("ab")
    async with open_supervisor("one_for_all", max_restarts=1) as supervisor:
        await start_all(supervisor, a, b)
        a.end(Boom())
        b.end(Boom())
        await until(lambda: a.ready and b.ready)
        assert a.numbers == b.numbers == [0, 1]


async def test_a_crash_during_a_slow_group_restart_begins_it_again():
    journal, a, b, c = family()
    async with open_supervisor("rest_for_one") as supervisor:
        await start_all(supervisor, a, b, c)
        b.start_gate = anyio.Event()
        b.end(Boom())
        await until(lambda: b.numbers == [0, 1])
        assert [child.state for child in supervisor.children] == ["running", "restarting", "restarting"]
        journal.clear()
        await a.crash()
        await until(lambda: b.numbers == [0, 1, 2])
        b.start_gate.set()
        await until(lambda: c.ready)
        assert only(journal, "start") == ["start a", "start b", "start c"]


async def test_a_group_restart_interrupts_a_first_start_without_failing_it():
    _, a, b = family("ab")
    b.start_gate = anyio.Event()
    async with open_supervisor("rest_for_one") as supervisor:
        await supervisor.start(a)
        async with anyio.create_task_group() as group:
            start = group.create_task(supervisor.start(b))
            await until(lambda: b.numbers)
            await a.crash()
            await until(lambda: b.numbers == [0, 1])
            b.start_gate.set()
        assert start.return_value is b


async def test_slow_starts_and_restarts_hold_up_neither_a_sibling_nor_shutdown():
    _, a, b, c = family()
    c.start_gate = anyio.Event()

    async def start_c(supervisor):
        with pytest.raises(ActorStopped):
            await supervisor.start(c)

    async with anyio.create_task_group() as group, open_supervisor() as supervisor:
        await start_all(supervisor, a, b)
        group.start_soon(start_c, supervisor)
        b.start_gate = anyio.Event()
        b.end(Boom())
        await until(lambda: b.numbers == [0, 1] and c.numbers)
        await a.crash()
        assert [child.state for child in supervisor.children] == ["running", "restarting", "starting"]


async def test_giving_up_fails_all_handles_at_once_and_lets_the_block_finish():
    journal, a, b, c = family()
    last, reached = Boom(), []

    async def application():
        async with open_supervisor(max_restarts=1) as supervisor:
            await start_all(supervisor, a, b, c)
            await a.crash()
            c.stop_gate = anyio.Event()
            journal.clear()
            await b.crash(last)
            assert [probe.reasons[0].__cause__.__cause__ for probe in (a, b, c)] == [last] * 3
            assert a.ready
            c.stop_gate.set()
            await until(lambda: not supervisor.children)
            with pytest.raises(ActorStopped) as refusal:
                await supervisor.start(Probe())
            reached.append(refusal.value.__cause__)

    with pytest.raises(TooManyRestarts) as caught:
        await application()
    assert reached == [caught.value]
    assert caught.value.__cause__ is last
    assert only(journal, "stop") == ["stop b", "stop c", "stop a"]
    assert [len(probe.reasons) for probe in (a, b, c)] == [1, 1, 1]


@pytest.mark.parametrize("strategy", RESTART_OF_B)
async def test_a_failed_restart_counts_again(strategy):
    probe = Probe()

    async def application():
        async with open_supervisor(strategy, max_restarts=2) as supervisor:
            await supervisor.start(probe)
            probe.start_error = OSError("gone")
            await probe.crash()

    with pytest.raises(TooManyRestarts) as caught:
        await application()
    assert caught.value.__cause__ is probe.start_error
    assert probe.numbers == [0, 1, 2]


async def test_the_blocks_own_exception_wins_over_giving_up():
    async def application():
        async with open_supervisor(max_restarts=0) as supervisor:
            probe = await supervisor.start(Probe())
            await probe.crash()
            raise KeyError

    with pytest.raises(KeyError):
        await application()


async def test_a_refund_covers_the_crash_under_way_and_earlier_ones():
    async with open_supervisor(max_restarts=2) as supervisor:
        probe = await supervisor.start(Probe())
        for refund in [0, 0, 3, 0, 0, 1]:
            await probe.crash(refund=refund)
        assert supervisor.children == (ChildStatus("probe", "running", 6),)


async def test_restarts_left_counts_the_budget_that_the_child_spends():
    async with open_supervisor(max_restarts=5) as supervisor:
        a, b, own = [await supervisor.start(probe) for probe in (Probe(), Probe(), Probe(budget=(1, 60)))]
        await a.crash()
        await b.crash(refund=1)
        assert [probe.incarnation.restarts_left for probe in (a, b, own)] == [4, 4, 1]
        await own.crash()
        assert [probe.incarnation.restarts_left for probe in (a, b, own)] == [4, 4, 0]
        await own.crash()
        assert isinstance(own.reasons[0].__cause__, TooManyRestarts)


@pytest.mark.parametrize("strategy", RESTART_OF_B)
async def test_a_child_with_its_own_budget_is_given_up_alone(strategy):
    async with open_supervisor(strategy, max_restarts=0) as supervisor:
        fragile = await supervisor.start(Probe("fragile", budget=(2, 60)))
        sibling = await supervisor.start(Probe("sibling"))
        for _ in range(3):
            await fragile.crash()
        await until(lambda: len(supervisor.children) == 1 and sibling.ready)
        assert fragile.numbers == [0, 1, 2]
        assert isinstance(fragile.reasons[0].__cause__, TooManyRestarts)
        assert not sibling.reasons


async def test_crashes_restarts_and_giving_up_are_logged(caplog):
    with caplog.at_level(logging.WARNING, "llama_actors"):
        async with open_supervisor() as supervisor:
            probe = await supervisor.start(Probe(budget=(1, 60)), name="renamed")
            await probe.crash()
            await probe.crash()
    events = ["child crashed", "restarting child", "child crashed", "gave up on child"]
    for event, message in zip(events, caplog.messages, strict=True):
        assert event in message
        assert "renamed" in message
