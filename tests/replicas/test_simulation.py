"""A model whose hosts answer late, crash and return, in a seeded order."""

import random
from collections import deque
from contextlib import asynccontextmanager
from itertools import count

import anyio
import pytest
from anyio.lowlevel import checkpoint

from llama_actors import ActorCrashed, open_model
from llama_actors.engine.protocol import (
    SHARED,
    Cancel,
    Close,
    Closed,
    Gauges,
    Limits,
    Open,
    Opened,
    Output,
    Report,
    Submit,
)
from llama_actors.hosting.actor import SCRIPTS
from llama_actors.hosting.link import HostLost, Link
from llama_actors.testing import Script
from llama_actors.validation import absolute
from tests.support.driving import drain, outcome, until

pytestmark = pytest.mark.anyio

SLOTS, LENGTH = 2, 5
ANSWER = "01234"
POISON = "poison"
LIMITS = Limits(context_size=1 << 14, slots=SLOTS, cache_size=1 << 14, batch_size=64)


class Host(Link):
    """Writes its position as each token's text. Commands and events both travel slowly."""

    pid, can_be_killed = 0, False

    def __init__(self, world):
        self.commands, self.events, self.arrived = deque(), deque(), deque()
        self.jobs, self.running = {}, set()
        self.dead = False
        self._world, self._changed = world, anyio.Event()
        world.hosts.append(self)

    async def open(self):
        if self._world.may_start:
            await self._world.may_start.wait()

    def send(self, command):
        if isinstance(command, Open):
            self._arrive(Opened(command.engine, LIMITS))
        elif isinstance(command, Close):
            self._arrive(Closed(command.engine))
        else:
            self.commands.append(command)

    async def receive(self):
        while not self.arrived:
            await self._changed.wait()
            self._changed = anyio.Event()
        if isinstance(event := self.arrived.popleft(), HostLost):
            raise event
        return [event]

    async def close(self, *, kill):
        if self in self._world.hosts:
            self._world.hosts.remove(self)

    def lose(self, cause):
        self._world.hosts.remove(self)
        self._arrive(HostLost(cause))

    def advance(self):
        if self.events:
            self._arrive(self.events.popleft())
        elif self.dead:
            self.lose("poison")
        else:
            self.dead = not self._step()

    def _arrive(self, event):
        self.arrived.append(event)
        self._changed.set()

    def _step(self):
        """Return false if it crashes."""
        while self.commands:
            match command := self.commands.popleft():
                case Submit():
                    assert not any(command.request in host.jobs for host in self._world.hosts)
                    self.jobs[command.request] = [command, len(command.generated)]
                case Cancel(request=number) if number in self.jobs:
                    self._report(outputs=[self._finish(Output(number, text="!", ending="cancelled"))])
        new = [number for number in self.jobs if number not in self.running][: SLOTS - len(self.running)]
        self.running.update(new)
        self._report(admitted=new, started=[(number, 0) for number in new])
        if any(self.jobs[number][0].scope == POISON for number in self.running):
            return False
        self._report(outputs=[self._write(number) for number in sorted(self.running)])
        return True

    def _write(self, number):
        job = self.jobs[number]
        job[1] += 1
        output = Output(
            number, [(1, 0.0, [])], str(job[1] - 1), ending="length" if job[1] == LENGTH else None
        )
        return self._finish(output) if output.ending else output

    def _finish(self, output):
        del self.jobs[output.request]
        self.running.discard(output.request)
        return output

    def _report(self, **news):
        if any(news.values()):
            self.events.append(Report(SHARED, Gauges(), **news))


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.hosts, self.streams, self.endings, self.poisoned = [], [], {}, set()
        self.may_start = None
        self._seeds = count()

    def __call__(self, spec, isolation):
        return Host(self)

    @asynccontextmanager
    async def opened(self, **options):
        SCRIPTS[absolute(script := Script(""))] = self
        async with open_model(script, **options) as self.model, anyio.create_task_group() as self._group:
            yield self.model
            with anyio.fail_after(120):
                while len(self.endings) < len(self.streams):
                    await self.advance()

    def submit(self, start, *, poison=False):
        seed = next(self._seeds)
        stream = start("hi", seed=seed, cache_scope=POISON if poison else "")
        self.streams.append(stream)
        self.poisoned.update([stream] * poison)
        self._group.start_soon(self._read, stream, seed)
        return stream

    async def advance(self):
        if self.hosts:
            self.random.choice(self.hosts).advance()
        for _ in range(self.random.randint(1, 3)):
            await checkpoint()
        if not any(host.commands or host.events or host.jobs for host in self.hosts):
            await anyio.sleep(0.0005)  # A loop that spins keeps the GIL from the threads that make prompts.

    async def _read(self, stream, seed):
        self.endings[stream] = await outcome(drain(stream))
        held = [command.sampling.seed for host in self.hosts for command, _ in host.jobs.values()]
        assert seed not in held, "it ended while an engine still had it"


@pytest.mark.parametrize(("anyio_backend", "seeds"), [("asyncio", range(15)), ("trio", range(15, 30))])
async def test_every_request_ends_once_with_all_of_its_text_and_only_poison_fails(seeds):
    for seed in seeds:
        world, cancelled = World(seed), set()
        choose = world.random.choice
        async with world.opened(replicas=world.random.randint(1, 4), max_restarts=1000) as model:
            chats = [await model.session(name, dedicated=name in "cd") for name in "abcd"]
            starts = [model.stream_complete] * 4 + [chat.stream for chat in chats]
            for _ in range(600):
                luck = world.random.random()
                if luck < 0.1:
                    world.submit(choose(starts), poison=world.random.random() < 0.05)
                elif luck < 0.12 and world.streams:
                    cancelled.add(stream := choose(world.streams))
                    stream.cancel()
                elif luck < 0.125 and world.hosts:
                    choose(world.hosts).lose("chance")
                await world.advance()

        for stream, ending in world.endings.items():
            if isinstance(ending, Exception):
                assert isinstance(ending, ActorCrashed), seed
                assert stream in world.poisoned or "chance" in str(ending), seed
            elif stream in cancelled:
                assert ANSWER.startswith(ending[1].text.removesuffix("!")), seed
            else:
                assert ("".join(ending[0]), ending[1].text) == (ANSWER, ANSWER), seed
                assert stream not in world.poisoned, seed
        stats = model.stats()
        assert {(each.active, each.queued) for each in (stats, *stats.replicas)} == {(0, 0)}


@pytest.mark.parametrize("steps_between", [0, 3, 7])
async def test_a_flood_of_poison_is_refunded_before_any_replica_has_spent_its_budget(steps_between):
    for seed in range(3):
        world = World(seed)
        async with world.opened(replicas=2, max_restarts=3) as model:
            for _ in range(30):
                await world.submit(model.stream_complete, poison=True).accepted()
                for _ in range(steps_between):
                    await world.advance()
            while len(world.endings) < 30:
                await world.advance()
            assert len(model.tree().children) == 2, seed
        assert {type(ending) for ending in world.endings.values()} == {ActorCrashed}


@pytest.mark.parametrize("cancels", [False, True])
async def test_a_request_that_is_moving_to_an_idle_replica_arrives_whole_or_can_be_cancelled(cancels):
    world = World(0)
    async with world.opened(replicas=2) as model:
        crowded, doomed = world.hosts
        world.may_start = anyio.Event()
        doomed.lose("chance")
        await until(lambda: not all(replica.serving for replica in model.stats().replicas))
        await (oldest := world.submit(model.stream_complete)).accepted()
        for _ in range(SLOTS):
            await world.submit(model.stream_complete).accepted()
        world.may_start.set()
        await until(lambda: any(isinstance(command, Cancel) for command in crowded.commands))
        if cancels:
            oldest.cancel()
    reply = world.endings[oldest][1]
    assert (reply.finish_reason, reply.text) == (("cancelled", "!") if cancels else ("length", ANSWER))
