"""The whole engine, on simulated machines."""

import math
import random
from statistics import median, quantiles

import pytest

from llama_actors.engine.protocol import CacheAbilities
from tests.support.bench import Bench

BUDGET = 0.1
PROMPT = 6000
MACHINES = {
    "a small model on a CPU": lambda rows, cells: 0.012 + 0.0009 * rows + 3e-7 * cells,
    "a large model on a CPU": lambda rows, cells: 0.035 + 0.015 * rows + 1e-6 * cells,
    "a CPU whose attention is slow below a tile": lambda rows, cells: (
        0.035 + 0.015 * rows + (3e-6 if rows >= 64 else 12e-6) * cells
    ),
    "a GPU": lambda rows, cells: 0.01 + 0.0001 * rows + 5e-9 * cells,
    "a GPU over a slow network": lambda rows, cells: 0.09 + 0.0003 * rows + 1e-8 * cells,
    # For 32 rows or more, llama.cpp sends the CPU's weights to the GPU in each step.
    "a model partly on a GPU": lambda rows, cells: (
        0.5 + 0.0005 * rows + 1e-8 * cells if rows >= 32 else 0.06 + 0.012 * rows
    ),
}
SEEDS = range(5)


def bench_on(machine, seed=0, budget=BUDGET, **limits):
    """Each step's time is off by a tenth, and one in thirty takes twice as long."""
    rng = random.Random(seed)

    def cost(rows, cells):
        return MACHINES[machine](rows, cells) * rng.lognormvariate(0, 0.1) * (1 + (rng.random() < 1 / 30))

    sizes = {"batch_size": 512, "context_size": 16384, "cache_size": 32768, "on_cpu": "GPU" not in machine}
    return Bench(budget=budget, cost=cost, **sizes | limits)


def read(bench, length=PROMPT, request=1):
    """The steps until the prompt has been answered, as their times without the noise."""
    first = len(bench.step_seconds)
    bench.submit(request, [100 + request] * length, max_tokens=1)
    while request not in bench.ended:
        bench.step()
    return list(zip(bench.batch_rows, bench.backend.attended, strict=True))[first:]


def seconds(machine, steps):
    return [MACHINES[machine](*step) for step in steps]


def full_speed(machine):
    return sum(seconds(machine, read(bench_on(machine, budget=math.inf))))


@pytest.mark.parametrize("machine", MACHINES)
def test_a_prompt_with_the_engine_to_itself_is_read_at_nearly_full_speed(machine):
    taken = [sum(seconds(machine, read(bench_on(machine, seed)))) for seed in SEEDS]
    assert max(taken) / full_speed(machine) < (1.3 if "GPU" in machine else 1.03)


@pytest.mark.parametrize("machine", ["a small model on a CPU", "a large model on a CPU"])
def test_steps_that_cannot_be_interrupted_stay_short_and_lose_little(machine):
    for seed in SEEDS:
        taken = seconds(machine, read(bench_on(machine, seed, cache=CacheAbilities(rewinds=False))))
        assert sum(taken) / full_speed(machine) < 1.15
        assert median(taken) < 40 * MACHINES[machine](0, 0)


@pytest.mark.parametrize("machine", ["a small model on a CPU", "a GPU"])
def test_beside_a_stream_steps_keep_to_the_budget_at_any_depth(machine):
    for seed in SEEDS:
        bench = bench_on(machine, seed, batch_size=2048)
        bench.submit(0, [5], max_tokens=10_000)
        for request in (1, 2):  # The second is shallow again.
            taken = seconds(machine, read(bench, 12_000, request))
            assert 0.85 * BUDGET < median(taken) < 1.1 * BUDGET
            assert quantiles(taken, n=10)[-1] < 1.25 * BUDGET
            assert max(taken) < 2 * BUDGET


def test_beside_a_stream_a_large_fixed_cost_is_not_paid_for_a_few_rows():
    machine = "a model partly on a GPU"
    for seed in SEEDS:
        bench = bench_on(machine, seed)
        bench.submit(0, [5], max_tokens=10_000)
        assert sum(seconds(machine, read(bench))) / full_speed(machine) < 1.5


def test_the_first_prompt_after_a_long_one_is_paced_by_its_own_depth():
    bench = bench_on("a small model on a CPU", idle_slots=1)
    bench.submit(0, [5], max_tokens=10_000)
    deep, shallow = read(bench, 12_000), read(bench, request=2)
    assert shallow[0][0] > 2 * deep[-2][0]


@pytest.mark.parametrize(
    ("limits", "quiet_steps", "has_stream", "gives_way"),
    [
        ({}, 20, False, True),
        ({}, 0, False, False),
        ({}, 20, True, False),
        ({"on_cpu": False}, 10, False, False),
        ({"cache": CacheAbilities(rewinds=False)}, 20, False, False),
    ],
)
def test_a_newcomer_interrupts_only_a_step_that_grew_because_all_was_quiet(
    limits, quiet_steps, has_stream, gives_way
):
    def arrive_inside_the_step(name):
        bench.has_commands = arriving
        bench.engine.notice_command()

    script = {"choose": lambda *_: 1, "fault": arrive_inside_the_step}
    machine = "a large model on a CPU" if limits.get("on_cpu", True) else "a GPU"
    bench, arriving = bench_on(machine, script=script, slots=3, **limits), False
    if has_stream:
        bench.submit(0, [5], max_tokens=10_000)
    bench.submit(1, [101] * 16_000, max_tokens=1)
    bench.step(quiet_steps)
    arriving = True
    bench.step()
    assert len(bench.backend.batches) == quiet_steps + (not gives_way)

    bench.submit(2, [102] * 10, max_tokens=1)
    bench.step()  # Even with more commands waiting, this one runs, so the long prompt cannot starve.
    assert bench.ended == [2]
    assert bench.step_seconds[-1] < 2


def test_a_short_newcomer_does_not_make_a_deep_prompt_look_cheap():
    machine = "a small model on a CPU"
    bench = bench_on(machine, slots=3)
    bench.submit(0, [5], max_tokens=10_000)
    bench.submit(1, [101] * 16_000, max_tokens=1)
    while sum(bench.batch_rows) < 12_000:
        bench.step()
    [step] = read(bench, 20, request=2)
    assert step[0] > 21
    assert MACHINES[machine](*step) < 1.5 * BUDGET
