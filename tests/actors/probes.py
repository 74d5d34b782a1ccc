"""A child that does as the test says, and writes down what happens to it."""

from contextlib import asynccontextmanager

import anyio

from llama_actors.actors import Child


class Boom(Exception):
    pass


async def until(condition):
    """Wait for something that must come true. The limit only turns a hang into a failure."""
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.001)


async def settle():
    """Let everything that is not waiting for a timer run as far as it can."""
    for _ in range(50):
        await anyio.lowlevel.checkpoint()


class Probe(Child):
    """Its own spec and its own handle."""

    def __init__(self, name="probe", journal=None, *, budget=None):
        self.name = name
        self.handle = self
        self.budget = budget
        self.journal = [] if journal is None else journal
        self.numbers = []
        self.reasons = []
        self.ready = False
        self.start_error = None
        self.start_gate = None
        self.stop_gate = None
        self._order = None

    def build(self):
        return self

    def note(self, event):
        self.journal.append(f"{event} {self.name}")

    async def run(self, incarnation):
        self.numbers.append(incarnation.number)
        self.incarnation = incarnation
        self._ordered = anyio.Event()
        if self.start_gate is not None:
            await self.start_gate.wait()
        if self.start_error is not None:
            raise self.start_error
        await anyio.lowlevel.checkpoint()
        self.note("start")
        self.ready = True
        incarnation.started()
        try:
            await self._ordered.wait()
            error, refund = self._order
            incarnation.refund(refund)
            if error is not None:
                raise error
        finally:
            self.ready = False
            with anyio.CancelScope(shield=True):
                self.note("stopping")
                await (anyio.lowlevel.checkpoint() if self.stop_gate is None else self.stop_gate.wait())
                self.note("stop")

    def closed(self, reason):
        self.reasons.append(reason)

    def end(self, error=None, *, refund=0):
        assert self.ready
        self.ready = False
        self._order = (error, refund)
        self._ordered.set()

    async def crash(self, error=None, *, refund=0):
        """Crash, and wait for the outcome: a new run that is ready, or the end."""
        self.end(error or Boom(), refund=refund)
        await until(lambda: self.ready or self.reasons)


class LivingProbe(Probe):
    """Also writes down its lifespan, which holds a task group."""

    enter_gate = None
    enter_error = None

    @asynccontextmanager
    async def lifespan(self):
        async with anyio.create_task_group() as self.group:
            if self.enter_gate is not None:
                await self.enter_gate.wait()
            if self.enter_error is None:
                self.note("enter")
                yield
                await anyio.lowlevel.checkpoint()
                self.note("leave")
        if self.enter_error is not None:
            raise self.enter_error

    def closed(self, reason):
        super().closed(reason)
        self.note("closed")


def family(names="abc", kind=Probe):
    journal = []
    return journal, *(kind(name, journal) for name in names)


def only(journal, *events):
    return [entry for entry in journal if entry.split()[0] in events]
