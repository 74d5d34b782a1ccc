"""The dispatcher among replicas that answer late, crash and return, in a seeded order."""

import random
from collections import Counter, deque
from types import SimpleNamespace

import pytest

from llama_actors import ActorCrashed
from llama_actors.chat.prompts import Prompt
from llama_actors.engine.protocol import SHARED, Cancel, Gauges, Open, Output, Report, Sampling, Submit
from llama_actors.generation.call import Call
from llama_actors.generation.dispatcher import Dispatcher
from llama_actors.generation.engines import Engines
from llama_actors.generation.options import parse_options
from llama_actors.generation.request import Request
from llama_actors.generation.routing import ModelReplica
from llama_actors.hosting.replicas import Crash

SLOTS, POISON, LENGTH = 2, 13, 5
ANSWER = "01234"


class Host:
    """Writes its position as each token's text. Commands and events both travel slowly."""

    def __init__(self):
        self.commands, self.events = deque(), deque()
        self.send = self.commands.append
        self.jobs, self.running = {}, set()
        self.dead = False

    def step(self):
        """Return false if it crashes."""
        while self.commands:
            match command := self.commands.popleft():
                case Submit():
                    assert command.request not in self.jobs
                    self.jobs[command.request] = [command, len(command.generated)]
                case Cancel(request=number) if number in self.jobs:
                    self._report(outputs=[self._finish(Output(number, text="!", ending="cancelled"))])
                case Open():
                    self.events.append(command)
        new = [number for number in self.jobs if number not in self.running][: SLOTS - len(self.running)]
        self.running.update(new)
        self._report(admitted=new, started=[(number, 0) for number in new])
        if any(POISON in self.jobs[number][0].prompt for number in self.running):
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
        self.events.append(Report(SHARED, Gauges(), **news))


class World:
    def __init__(self, seed, replicas=None):
        self.random = random.Random(seed)
        self.replicas = [ModelReplica() for _ in range(replicas or self.random.randint(1, 4))]
        self.engines = Engines(self.replicas)
        self.dispatcher = Dispatcher(self.engines)
        self.dedicated = {self.engines.add(None): None for _ in range(2)}
        self.requests, self.endings = [], {}
        self.crashes = Counter()

    def submit_any(self):
        free = [number for number, user in self.dedicated.items() if user is None or user in self.endings]
        engine, owner = self.random.choice([SHARED] * 6 + free), self.random.choice([None, "alice", "bob"])
        self.submit(POISON if self.random.random() < 0.05 else 1, engine, owner)

    def submit(self, token, engine=SHARED, owner=None):
        prompt = Prompt([token, 2], ())
        request = Request(
            Call(streaming=False),
            prompt,
            SimpleNamespace(grammar=None, markers=(), parser=None),
            parse_options({}, Sampling(), 100),
            LENGTH,
            SimpleNamespace(end_tokens={2}),
            lambda ending: self.end(request, ending),
            engine,
            owner,
        )
        if engine:
            self.dedicated[engine] = request
        self.requests.append((request, POISON in prompt.tokens))
        self.dispatcher.submit(request)

    def end(self, request, ending):
        assert request not in self.endings
        assert not any(request.number in replica.link.jobs for replica in self.replicas if replica.link), (
            "it ended while an engine still had it"
        )
        self.endings[request] = ending

    def advance(self, replica):
        host = replica.link
        if host is None:
            replica.link = Host()
            self.dispatcher.attach(replica, SLOTS)
        elif host.events:
            event = host.events.popleft()
            self.engines.opened(event.engine) if isinstance(event, Open) else self.dispatcher.receive(
                replica, event
            )
        elif host.dead:
            self.lose(replica, "poison")
        else:
            host.dead = not host.step()

    def lose(self, replica, cause):
        if replica.link:
            replica.link = None
            self.crashes[replica] += 1
            self.dispatcher.detach(replica, Crash(replica, RuntimeError(cause)))


@pytest.mark.parametrize("seeds", [range(start, start + 40) for start in (0, 40)])
def test_every_request_ends_once_with_all_of_its_text_and_only_poison_fails(seeds):
    for seed in seeds:
        world = World(seed)
        choose = world.random.choice
        for _ in range(600):
            luck = world.random.random()
            if luck < 0.1:
                world.submit_any()
            elif luck < 0.12 and world.requests:
                choose(world.requests)[0].call.cancel()
            elif luck < 0.125:
                world.lose(choose(world.replicas), "chance")
            else:
                world.advance(choose(world.replicas))
        for _ in range(5000):
            if world.dispatcher.requests:
                world.advance(choose(world.replicas))

        assert (world.dispatcher.requests, world.dispatcher.cancelling) == ({}, set()), seed
        assert [replica.count_work() for replica in world.replicas] == [(0, 0)] * len(world.replicas)
        for request, poisoned in world.requests:
            ending = world.endings[request]
            if isinstance(ending, ActorCrashed):
                assert poisoned or "chance" in str(ending), seed
            elif request.call.cancelled:
                assert ANSWER.startswith(ending.text.removesuffix("!")), seed
            else:
                assert (ending.text, poisoned) == (ANSWER, False), seed


def test_a_flood_of_poison_is_refunded_before_any_replica_has_spent_the_default_budget():
    for seed in range(10):
        world = World(seed, replicas=2)
        for _ in range(30):
            world.submit(POISON)
        while world.dispatcher.requests:
            world.advance(replica := world.random.choice(world.replicas))
            assert world.crashes[replica] - replica.refunds < 5, seed


def test_a_suspect_gets_the_last_replica_once_a_request_that_was_moving_has_left_it():
    world = World(0, replicas=2)
    last, doomed = world.replicas
    world.advance(last)
    for _ in range(SLOTS + 1):
        world.submit(1)
    world.advance(doomed)  # Its free slots make the oldest request move.
    others = world.requests[1:]
    world.submit(POISON)
    world.requests[-1][0].strikes = 1
    for request, _ in others:
        request.call.cancel()
    last.link.commands.append(last.link.commands[SLOTS + 1])  # The mover's ending comes last.
    del last.link.commands[SLOTS + 1]
    while doomed.link:
        world.advance(doomed)
    for _ in range(20):
        world.advance(last)
    assert world.crashes[last] == 1
