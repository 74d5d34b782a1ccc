import anyio
import pytest

from llama_actors.actors import ChildStatus, Supervised, SupervisorSpec, open_supervisor
from llama_actors.errors import TooManyRestarts
from tests.actors.probes import Boom, LivingProbe, Probe, family, only, until

pytestmark = pytest.mark.anyio


async def test_a_tree_starts_depth_first_and_stops_in_reverse():
    journal, a, b, c, d = family("abcd", LivingProbe)
    async with open_supervisor() as root:
        await root.start(SupervisorSpec([a, SupervisorSpec([b, c])]))
        await root.start(d)
        assert only(journal, "start") == [f"start {name}" for name in "abcd"]
        journal.clear()
    assert journal == [
        f"{step} {name}" for name in "dcba" for step in ["closed", "stopping", "stop", "leave"]
    ]


async def test_children_take_names_and_restart_types():
    _, a, b = family("ab")
    async with open_supervisor() as root:
        branch = await root.start(SupervisorSpec([a, Supervised(b, restart="temporary", name="once")]))
        assert (branch.find("a"), branch.find("once")) == (a, b)
        await b.crash()
        await until(lambda: len(branch.children) == 1)
        with pytest.raises(KeyError):
            branch.find("once")


@pytest.mark.parametrize("strategy", ["one_for_one", "one_for_all", "rest_for_one"])
async def test_giving_up_is_a_crash_that_the_childrens_handles_survive(strategy):
    journal, a, b, added = family(["a", "b", "added"])
    async with open_supervisor() as root:
        branch = await root.start(SupervisorSpec([a, b], strategy, max_restarts=1), name="branch")
        await branch.start(added)
        for restarts in (1, 2):
            await b.crash()
            await until(lambda: {child.state for child in branch.children} == {"running"})
            assert root.children == (ChildStatus("branch", "running", restarts - 1, 0, branch.children),)
            journal.clear()
            await b.crash()
            await until(lambda: "start added" in journal and root.children[0].state == "running")
            assert only(journal, "stop") == ["stop b", "stop added", "stop a"]
            assert only(journal, "start") == ["start a", "start b", "start added"]
        assert a.reasons == b.reasons == added.reasons == []


async def test_a_failure_climbs_to_the_root_with_its_causes():
    _, a, b = family("ab")
    error = Boom()

    async def application():
        async with open_supervisor(max_restarts=0) as root:
            await root.start(SupervisorSpec([a, b], max_restarts=0))
            await b.crash(error)

    with pytest.raises(TooManyRestarts) as caught:
        await application()
    assert caught.value.__cause__.__cause__ is error
    assert [reason.__cause__ for reason in a.reasons + b.reasons] == [caught.value] * 2


async def test_a_parents_group_restart_reaches_the_grandchildren():
    journal, a, b, c = family()
    async with open_supervisor("rest_for_one") as root:
        await root.start(a)
        await root.start(SupervisorSpec([b, c], max_restarts=0))
        journal.clear()
        await a.crash()
        await until(lambda: c.ready)
        assert only(journal, "start", "stop") == [
            *("stop a", "stop c", "stop b"),
            *("start a", "start b", "start c"),
        ]


async def test_a_childs_failed_first_start_fails_the_branch_and_stops_the_rest():
    journal, a, b, c = family()
    b.start_error = Boom()
    async with open_supervisor() as root:
        with pytest.raises(Boom):
            await root.start(SupervisorSpec([a, b, c]))
        assert only(journal, "start", "stop") == ["start a", "stop a"]
        assert root.children == ()


async def test_a_branch_whose_child_is_slow_to_restart_can_be_stopped():
    probe = Probe()
    async with open_supervisor() as root:
        branch = await root.start(SupervisorSpec([probe], max_restarts=0))
        probe.start_gate = anyio.Event()
        probe.end(Boom())
        await until(lambda: probe.numbers == [0, 1])
        await root.stop(branch)
        assert len(probe.reasons) == 1
        assert root.children == branch.children == ()
