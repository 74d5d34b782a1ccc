"""Draft lengths, on a scripted backend whose step cost and acceptance the test chooses."""

import random
from itertools import count

import pytest

from tests.support.bench import Bench
from tests.support.scripted import next_token


def looping(tokens, seed, produced):
    return 10 + produced % 23


def erratic(tokens, seed, produced):
    return next_token(tokens, seed, produced) or 1


def drafts_per_step(choose, cost, *, streams=1, drafter="prompt_lookup", miss_rate=0):
    rng = random.Random(0)
    script = {"choose": choose, "fault": lambda name: name == "draft" and rng.random() < miss_rate}
    bench = Bench(
        script=script, cost=cost, adaptive=True, slots=8, batch_size=128, drafter=drafter, draft_tokens=8
    )
    for request in range(streams):
        bench.submit(request, [100 + request], max_tokens=900)
    bench.finish()
    late = bench.outputs[0][len(bench.outputs[0]) // 2 : -1]
    return sum(output.drafted for output in late) / len(late)


def memory_bound(rows, cells):
    return 0.01 + 0.001 * rows


def compute_bound(rows, cells):
    return 0.0001 + 0.005 * rows


@pytest.mark.parametrize("drafter", ["prompt_lookup", "mtp"])
def test_drafts_grow_to_the_limit_when_they_hit_and_are_cheap(drafter):
    assert drafts_per_step(looping, memory_bound, drafter=drafter) > 7.4


def test_nothing_is_drafted_past_the_last_token_since_the_context_may_end_there():
    bench = Bench(script={"choose": looping}, drafter="mtp", draft_tokens=8)
    bench.submit(0, [100], max_tokens=4)
    bench.finish()
    assert bench.batch_rows == [1 + 3]


def test_drafting_stops_when_the_head_misses():
    assert drafts_per_step(looping, memory_bound, drafter="mtp", miss_rate=1) < 0.05


def test_lookup_hardly_drafts_on_text_that_does_not_repeat():
    assert drafts_per_step(erratic, lambda rows, cells: 0.005 + 0.005 * rows) < 0.2


def test_drafting_stops_when_a_full_batch_leaves_no_arithmetic_to_spare():
    assert drafts_per_step(looping, compute_bound, streams=8, drafter="mtp", miss_rate=0.25) < 0.2


def test_one_slow_plain_step_does_not_make_drafts_seem_free():
    plain_steps = count()

    def cost(rows, cells):
        return compute_bound(rows, cells) * (100 if rows == 1 and next(plain_steps) < 2 else 1)

    assert drafts_per_step(looping, cost, drafter="mtp", miss_rate=0.5) < 0.2
