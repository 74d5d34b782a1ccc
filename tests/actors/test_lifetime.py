import contextvars
import gc
import tracemalloc
import weakref
from contextlib import asynccontextmanager

import anyio
import pytest

from llama_actors.actors import Child, open_supervisor
from llama_actors.errors import ActorStopped
from tests.actors.probes import Boom, LivingProbe, Probe, family, only, settle, until

pytestmark = pytest.mark.anyio


class Idle(Child):
    def build(self):
        self.handle = self
        return self

    async def run(self, incarnation):
        incarnation.started()
        await anyio.sleep_forever()


@pytest.mark.parametrize("cancelled", [False, True])
async def test_children_stop_whole_and_one_at_a_time_in_reverse(cancelled):
    journal, *probes = family(kind=LivingProbe)
    with anyio.CancelScope() as scope:
        async with open_supervisor() as supervisor:
            for probe in probes:
                await supervisor.start(probe)
            journal.clear()
            if cancelled:
                scope.cancel()
                await anyio.sleep_forever()
    steps = ["closed", "stopping", "stop", "leave"]
    assert journal == [f"{step} {name}" for name in "cba" for step in steps]
    assert scope.cancelled_caught is cancelled


async def test_a_child_that_will_never_restart_is_closed_before_its_siblings_clean_up():
    _, a, b = family("ab")
    async with open_supervisor("rest_for_one") as supervisor:
        await supervisor.start(a)
        await supervisor.start(b)
        b.stop_gate = anyio.Event()
        a.closed = lambda reason: b.stop_gate.set()  # As if b were waiting on a's handle.
        a.end(Boom())
        await until(lambda: not b.ready)
    assert a.numbers == b.numbers == [0]


@pytest.mark.parametrize(
    "error", [ValueError(), KeyboardInterrupt(), ExceptionGroup("the application's", [Boom()])], ids=repr
)
async def test_the_blocks_own_exception_leaves_it_bare(error):
    probe, context = Probe(), OSError()

    async def application():
        async with open_supervisor() as supervisor:
            await supervisor.start(probe)
            error.__context__ = context
            raise error

    with pytest.raises(type(error)) as caught:
        await application()
    assert repr(caught.value) == repr(error)  # Not identity: any trio cancel scope may copy a group.
    assert caught.value.__context__ is context
    assert probe.journal[-1] == "stop probe"


async def test_cancellation_does_not_erase_the_blocks_exception():
    async def application():
        with anyio.CancelScope() as scope:
            async with open_supervisor() as supervisor:
                await supervisor.start(Probe())
                scope.cancel()
                raise Boom

    with pytest.raises(Boom):
        await application()


@pytest.mark.parametrize("stage", ["start_error", "enter_error"])
async def test_a_failed_first_start_is_raised_as_it_is_and_harms_nothing(stage):
    probe, error = LivingProbe(), Boom()
    setattr(probe, stage, error)
    async with open_supervisor("one_for_all", max_restarts=0) as supervisor:
        sibling = await supervisor.start(Probe("sibling"))
        with pytest.raises(Boom) as caught:
            await supervisor.start(probe)
        assert caught.value is error
        assert [reason.__cause__ for reason in probe.reasons] == [error]
        assert len(probe.numbers) <= 1
        assert [child.name for child in supervisor.children] == ["sibling"]
        assert sibling.numbers == [0]


async def test_returning_without_having_started_is_a_failed_start():
    class Mute(Idle):
        async def run(self, incarnation):
            pass

    async with open_supervisor() as supervisor:
        with pytest.raises(RuntimeError, match="without calling"):
            await supervisor.start(Mute())


@pytest.mark.parametrize("gate", ["start_gate", "enter_gate"])
async def test_cancelling_start_stops_the_child(gate):
    probe = LivingProbe()
    setattr(probe, gate, anyio.Event())
    async with open_supervisor() as supervisor:
        async with anyio.create_task_group() as group:
            group.start_soon(supervisor.start, probe)
            await settle()
            group.cancel_scope.cancel()
        await until(lambda: not supervisor.children)
    assert len(probe.reasons) == 1
    assert ("leave probe" in probe.journal) is (gate == "start_gate")


async def test_start_can_be_cancelled_while_the_child_shields_its_start_up():
    release = anyio.Event()

    class Stubborn(Idle):
        async def run(self, incarnation):
            with anyio.CancelScope(shield=True):
                scope.cancel()
                await release.wait()
            await super().run(incarnation)

    async with open_supervisor() as supervisor:
        with anyio.CancelScope() as scope:
            await supervisor.start(Stubborn())
        states = [child.state for child in supervisor.children]
        release.set()
    assert states == ["stopping"]


async def test_concurrent_starts_do_not_wait_for_each_other():
    probes, gate = [Probe() for _ in range(20)], anyio.Event()
    async with open_supervisor() as supervisor, anyio.create_task_group() as group:
        for probe in probes:
            probe.start_gate = gate
            group.start_soon(supervisor.start, probe)
        await until(lambda: all(probe.numbers for probe in probes))
        gate.set()
    assert all(probe.journal[0] == "start probe" for probe in probes)


async def test_the_lifespan_spans_restarts():
    async with open_supervisor() as supervisor:
        probe = await supervisor.start(LivingProbe("a"))
        await probe.crash()
        await supervisor.stop(probe)
        await supervisor.stop(probe)
        events = only(probe.journal, "enter", "start", "closed", "leave")
        assert events == ["enter a", "start a", "start a", "closed a", "leave a"]


async def test_a_supervisor_in_a_lifespan_outlives_its_owners_restarts():
    class Host(Probe):
        def lifespan(self):
            return hosting()

    @asynccontextmanager
    async def hosting():
        async with open_supervisor() as inner:
            await inner.start(guest)
            yield

    journal = []
    guest = Probe("guest", journal)
    async with open_supervisor() as supervisor:
        host = await supervisor.start(Host("host", journal))
        await host.crash()
    assert only(journal, "stop") == ["stop host", "stop host", "stop guest"]


async def test_a_lifespan_that_fails_midway_ends_only_its_child():
    async def fail():
        raise Boom

    async with open_supervisor(max_restarts=0) as supervisor:
        sibling = await supervisor.start(Probe())
        probe = await supervisor.start(LivingProbe())
        probe.group.start_soon(fail)
        await until(lambda: len(supervisor.children) == 1)
        assert len(probe.reasons) == 1
        assert sibling.ready


async def test_failures_while_stopping_do_not_keep_siblings_from_stopping():
    class Messy(Idle):
        async def run(self, incarnation):
            try:
                await super().run(incarnation)
            finally:
                raise Boom

        def closed(self, reason):
            raise Boom

    async with open_supervisor(max_restarts=0) as supervisor:
        probe = await supervisor.start(Probe())
        await supervisor.start(Messy())
    assert probe.journal[-1] == "stop probe"


async def test_children_see_the_supervisors_context_variables_and_not_the_callers():
    variable, seen = contextvars.ContextVar("variable"), []

    class Reader(Idle):
        async def run(self, incarnation):
            seen.append(variable.get())
            variable.set("child")
            await super().run(incarnation)

    variable.set("supervisor")
    async with open_supervisor() as supervisor:
        variable.set("caller")
        await supervisor.start(Reader())
        await supervisor.start(Reader())
    assert seen == ["supervisor", "supervisor"]


async def test_nothing_starts_after_the_block():
    async with open_supervisor() as supervisor:
        pass
    with pytest.raises(ActorStopped):
        await supervisor.start(Probe())


async def test_bad_arguments_are_refused():
    for arguments in [{"strategy": "all_for_one"}, {"max_restarts": -1}, {"period": 0}]:
        with pytest.raises(ValueError, match=next(iter(arguments))):
            await open_supervisor(**arguments).__aenter__()
    async with open_supervisor() as supervisor:
        with pytest.raises(ValueError, match="restart must"):
            await supervisor.start(Probe(), restart="always")
        with pytest.raises(ValueError, match="period"):
            await supervisor.start(Probe(budget=(1, 0)))


async def test_a_stopped_child_is_forgotten():
    async with open_supervisor() as supervisor:
        reference = weakref.ref(await supervisor.start(Idle()))
        await supervisor.stop(reference())
        await settle()
        gc.collect()
        assert reference() is None


async def test_an_idle_child_costs_one_task_and_under_8_kilobytes():
    children = [Idle() for _ in range(300)]
    async with open_supervisor() as supervisor:
        tasks = len(anyio.get_running_tasks())
        tracemalloc.start()
        try:
            for child in children:
                await supervisor.start(child)
            gc.collect()
            size_bytes, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert len(anyio.get_running_tasks()) - tasks == len(children)
    assert size_bytes / len(children) < 8000
