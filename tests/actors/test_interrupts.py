"""Endings that take the whole event loop, so each test runs its own."""

import asyncio
import signal

import anyio
import pytest

from llama_actors.actors import SupervisorSpec, open_supervisor
from tests.actors.probes import family, only, until


@pytest.fixture
def default_interrupt_handler():
    """Background jobs start with SIGINT ignored, and event loops then leave it so."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def run_alone(application, backend):
    """`anyio.run` leaves no current loop behind, which would upset the plugins' own."""
    if backend == "trio":
        return anyio.run(application, backend="trio")
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(application())


@pytest.mark.usefixtures("default_interrupt_handler")
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_ctrl_c_stops_children_in_order_and_is_a_bare_keyboard_interrupt(backend):
    journal, a, b = family("ab")

    async def application():
        async with open_supervisor() as supervisor:
            await supervisor.start(a)
            await supervisor.start(b)
            signal.raise_signal(signal.SIGINT)
            await anyio.sleep_forever()

    with pytest.raises(KeyboardInterrupt):
        run_alone(application, backend)
    assert only(journal, "stop") == ["stop b", "stop a"]


def test_ctrl_c_that_trio_raises_inside_a_grandchild_is_bare_too():
    _, a, b = family("ab")

    async def application():
        async with open_supervisor() as supervisor:
            await supervisor.start(a)
            await supervisor.start(SupervisorSpec([b]))
            b.end(KeyboardInterrupt())
            await anyio.sleep_forever()

    with pytest.raises(KeyboardInterrupt):
        run_alone(application, "trio")
    assert (len(a.reasons), len(b.reasons), b.numbers) == (1, 1, [0])


def test_asyncio_can_close_its_loop_over_a_forgotten_supervisor():
    _, a, b, c = family()
    tasks = []

    async def forgotten():
        async with open_supervisor("one_for_all") as supervisor:
            await supervisor.start(a)
            await supervisor.start(SupervisorSpec([b, c]))
            await anyio.sleep_forever()

    async def application():
        tasks.append(asyncio.create_task(forgotten()))
        await until(lambda: c.ready)

    run_alone(application, "asyncio")
    assert tasks[0].cancelled()
    assert [len(probe.reasons) for probe in (a, b, c)] == [1, 1, 1]
