"""Seeded runs of the whole engine: first with faults, to check safety, then healed, to check progress."""

import random
from collections import Counter

import pytest

from llama_actors.engine.protocol import CacheAbilities, Cancel, Forget
from tests.support.bench import Bench
from tests.support.scripted import END, next_token, piece

FAULT_RATES = {"crash": 0.004, "full": 0.02, "state": 0.1, "draft": 0.3, "cancel in step": 0.05}


class Simulation:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        drafter = rng.choice([None, "prompt_lookup", "mtp"])
        self.limits = {
            "context_size": 200,
            "slots": rng.choice([1, 2, 5]),
            "idle_slots": rng.choice([0, 0, 3]),
            "cache_size": rng.choice([200, 330, 2000]),
            "batch_size": rng.choice([24, 64]),
            "ram_cache_bytes": rng.choice([0, 1500, 10**6]),
            "cache": CacheAbilities(
                rewinds=(rewinds := drafter != "mtp" and rng.random() < 0.6),
                shares=rewinds or rng.random() < 0.6,
                memory="recurrent" if rng.random() < 0.5 else "attention",
            ),
            "drafter": drafter,
            "draft_tokens": 3 if drafter else 0,
        }
        self.adaptive = rng.random() < 0.5
        self.stems = [rng.choices(range(1, 4), k=rng.randint(1, 110)) for _ in range(3)]
        self.requests, self.tokens, self.text, self.endings = {}, {}, {}, {}
        self.cancelled, self.cancels_due = set(), []
        self.seen = Counter()
        self.faulty = True
        self.restart()

    def restart(self):
        self.bench = Bench(script={"fault": self.fault}, budget=0.05, adaptive=self.adaptive, **self.limits)
        for number, request in self.requests.items():
            if number in self.cancelled:
                self.endings.setdefault(number, "cancelled")
            elif number not in self.endings:
                self.bench.submit(number, generated=tuple(self.tokens[number]), **request)

    def fault(self, name):
        if name == "full" and self.fault("cancel in step"):
            self.cancel()
        happens = self.faulty and self.random.random() < FAULT_RATES[name]
        self.seen[name] += happens
        return happens

    def submit(self):
        rng, number = self.random, len(self.requests)
        prompt = rng.choice(self.stems) + rng.choices(range(1, 4), k=rng.randint(0, 40))
        if number and rng.random() < 0.4:  # The next turn of an earlier conversation.
            earlier = rng.randrange(number)
            prompt = [*self.requests[earlier]["prompt"], *self.tokens[earlier], 2, 1][:190]
        self.requests[number] = request = {
            "prompt": prompt,
            "max_tokens": rng.randint(1, 200 - len(prompt)),
            "seed": rng.randrange(3),
            "priority": rng.choice([0, 0, 0, 1, -1]),
            "scope": rng.choice(["", "", "other"]),
            "owner": rng.choice([None, None, "alice", "bob"]),
            "stop": rng.choice([(), ("abéé",)]),
            "boundaries": (rng.randint(1, len(prompt)), len(prompt) - 1),
        }
        self.tokens[number], self.text[number] = [], ""
        self.bench.submit(number, **request)

    def cancel(self):
        if self.requests:
            number = self.random.choice(list(self.requests)[-8:])
            self.cancelled.add(number)
            self.bench.engine.notice_cancel(number)
            self.cancels_due.append(Cancel(0, number))

    def forget(self):
        self.bench.engine.handle([Forget(0, "bob", self.random.choice([[], *self.stems]))])

    def step(self):
        try:
            due, self.cancels_due = self.cancels_due, []
            self.bench.engine.handle(due)
            busy = self.bench.engine.step()
        except RuntimeError:
            if not self.faulty:
                raise
            self.collect()
            self.restart()
            return True
        self.collect()
        backend, cache = self.bench.backend, self.bench.cache
        assert cache.gauges.kv_bytes == backend.cells_used
        assert cache.gauges.ram_bytes <= self.limits["ram_cache_bytes"]
        return busy or bool(self.cancels_due)

    def collect(self):
        for report in self.bench.reports:
            self.seen.update(
                paused=len(report.paused), reused=sum(cached > 0 for _, cached in report.started)
            )
            assert not {number for number, _ in report.started} & self.endings.keys()
            for output in report.outputs:
                assert output.request not in self.endings, "something followed an ending"
                self.tokens[output.request] += [sample[0] for sample in output.samples]
                self.text[output.request] += output.text
                self.seen["accepted"] += output.accepted
                if output.ending:
                    self.endings[output.request] = output.ending
        self.bench.reports.clear()

    def run(self):
        actions = [self.submit, self.cancel, self.forget, self.step]
        for action in self.random.choices(actions, weights=[10, 2, 1, 87], k=400):
            action()
        self.faulty = False
        assert any(not self.step() for _ in range(20_000)), "the healed engine never went idle"
        return self


def undisturbed(prompt, max_tokens, seed, stop, **_):
    tokens, text = [], ""
    while len(tokens) < max_tokens:
        tokens.append(next_token(prompt + tokens, seed, len(tokens)))
        if tokens[-1] == END:
            return tokens, text, "stop"
        text += piece(tokens[-1]).decode()
        if stop and stop[0] in text:
            return tokens, text.partition(stop[0])[0], "stop"
    return tokens, text, "length"


@pytest.mark.parametrize("first_seed", range(0, 120, 20))
def test_every_request_ends_once_with_its_undisturbed_output(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 20):
        simulation = Simulation(seed).run()
        seen += simulation.seen
        assert simulation.endings.keys() == simulation.requests.keys(), seed
        for number, request in simulation.requests.items():
            tokens, text, ending = undisturbed(**request)
            got = simulation.tokens[number], simulation.text[number], simulation.endings[number]
            if got[2] == "cancelled":
                assert number in simulation.cancelled, seed
                assert got[0] == tokens[: len(got[0])], seed
            else:
                assert got == (tokens, text, ending), seed

        cache = simulation.bench.cache
        assert cache.make_room(simulation.limits["cache_size"]), "a slot was never released"
        assert simulation.bench.backend.cells_used == cache.gauges.kv_bytes == 0
    assert all(seen[event] for event in [*FAULT_RATES, "paused", "reused", "accepted"]), seen
