import pytest

from llama_actors.engine.protocol import CacheAbilities, Cancel, Forget
from llama_actors.engine.scheduler import MOST_OVERTAKES
from tests.support.bench import Bench


def prompt(mark, length):
    return [100 + mark] * length


def test_higher_priority_goes_first_and_equals_go_in_order():
    bench = Bench(slots=1)
    for request, priority in enumerate([0, -1, 5, 0, 5]):
        bench.submit(request, prompt(request, 3), priority=priority)
    bench.finish()
    assert bench.ended == [2, 4, 0, 3, 1]


def test_a_flood_of_urgent_requests_does_not_starve_a_waiting_one():
    bench = Bench(slots=1)
    bench.submit(0, prompt(0, 3))
    for request in range(1, 200):
        bench.submit(request, prompt(request, 3), priority=1)
    bench.finish()
    assert bench.ended.index(0) == MOST_OVERTAKES


def test_a_short_prompt_is_not_stuck_behind_a_long_one():
    bench = Bench()
    bench.submit(0, prompt(0, 2000))
    bench.step(3)
    bench.submit(1, prompt(1, 10))
    bench.step()
    assert bench.text(1) == "a"


def test_short_prompts_do_not_starve_a_long_one():
    bench = Bench(slots=4)
    bench.submit(0, prompt(0, 640), max_tokens=1)
    for request in range(1, 300):
        bench.submit(request, prompt(request, 64), max_tokens=1)
    bench.finish()
    assert bench.ended.index(0) < 60


def test_a_running_stream_gets_a_token_in_every_step_beside_a_long_prompt():
    bench = Bench()
    bench.submit(0, prompt(0, 3), max_tokens=100)
    bench.step()
    bench.submit(1, prompt(1, 1500))
    bench.step(20)
    assert bench.text(0) == "a" * 21


def test_a_waiting_request_that_is_cancelled_is_never_evaluated():
    bench = Bench(slots=1)
    bench.submit(0, prompt(0, 5), max_tokens=10)
    bench.submit(1, prompt(1, 5))
    bench.step(2)
    bench.engine.handle([Cancel(0, 1)])
    bench.finish()
    assert (bench.started, bench.ended, bench.text(0)) == ([0], [1, 0], "a" * 10)


@pytest.mark.parametrize(
    ("rewindable", "bystander", "interrupted"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
def test_a_step_is_interrupted_only_when_it_holds_nothing_but_cancelled_prefill(
    rewindable, bystander, interrupted
):
    def cancel_inside_the_step(name):
        bench.engine.notice_cancel(0)

    bench = Bench(cache=CacheAbilities(rewinds=rewindable), script={"fault": cancel_inside_the_step})
    bench.submit(0, prompt(0, 500))
    if bystander:
        bench.submit(1, prompt(1, 5))
    bench.step()
    assert bench.backend.interrupted == interrupted


def test_under_pressure_the_least_urgent_request_pauses_and_nothing_is_computed_twice():
    bench = Bench(slots=3, context_size=400, cache_size=600, ram_cache_bytes=10**6)
    for request, priority in enumerate([1, 0, 1]):
        bench.submit(request, prompt(request, 10), max_tokens=280, priority=priority)
    bench.finish()
    assert {request for report in bench.reports for request in report.paused} == {1}
    assert sum(bench.batch_rows) == 3 * (10 + 279)
    assert [bench.text(request) for request in range(3)] == ["a" * 280] * 3


@pytest.mark.parametrize("rewindable", [True, False])
@pytest.mark.parametrize("common", [300, 4 * 64 + 20])
def test_requests_that_arrive_together_compute_their_common_prefix_once(rewindable, common):
    bench = Bench(slots=4, cache=CacheAbilities(rewinds=rewindable), ram_cache_bytes=10**6)
    for request in range(8):
        bench.submit(request, prompt(99, common) + prompt(request, 10), max_tokens=1)
    bench.finish()
    assert sum(bench.batch_rows) == common + 8 * 10
    assert bench.cache.gauges.kv_bytes <= common + 4 * 10


def test_no_request_waits_for_one_of_another_scope_since_the_wait_would_give_its_prompt_away():
    bench = Bench()
    bench.submit(0, prompt(99, 2000), scope="one")
    bench.step()
    bench.submit(1, prompt(99, 300), scope="another")
    bench.step()
    assert bench.started == [0, 1]


def test_followers_carry_on_when_their_leader_is_cancelled():
    bench = Bench(slots=3)
    for request in range(3):
        bench.submit(request, prompt(99, 300) + prompt(request, 10), max_tokens=1)
    bench.step(2)
    bench.engine.handle([Cancel(0, 0)])
    bench.finish()
    assert (bench.ended, sum(bench.batch_rows)) == ([0, 1, 2], 300 + 2 * 10)


def test_a_prefix_restored_from_ram_shares_cells_with_its_twin_in_a_slot():
    bench = Bench(ram_cache_bytes=10**6)
    for request, owner in enumerate("abca"):
        bench.submit(request, prompt(99, 300) + prompt(ord(owner), 50 + request), max_tokens=1, owner=owner)
        bench.finish()
    assert (bench.batch_rows[-1], bench.cache.gauges.kv_bytes) == (3, 300 + 52 + 53)


@pytest.mark.parametrize(("on_cpu", "rows"), [(True, 5), (False, 25)])
def test_on_a_cpu_even_a_short_turn_is_worth_restoring_behind_a_long_system_prompt(on_cpu, rows):
    bench = Bench(slots=1, on_cpu=on_cpu, ram_cache_bytes=10**6)
    for request, (owner, length) in enumerate([("a", 20), ("b", 20), ("a", 25)]):
        bench.submit(request, prompt(999, 600) + prompt(ord(owner), length), max_tokens=1, owner=owner)
        bench.finish()
    assert bench.batch_rows[-1] == rows


def take_turns(bench, owners, turn):
    for owner in owners:
        tokens = prompt(999, 600) + prompt(ord(owner), 100 * turn)
        bench.submit(len(bench.ended), tokens, max_tokens=1, owner=owner)
        bench.finish()


def test_chats_beyond_the_slots_stay_in_the_kv_cache_while_there_are_idle_slots():
    bench = Bench(slots=2, idle_slots=4, ram_cache_bytes=10**6)
    for turn in (1, 2, 3):
        take_turns(bench, "abcdef", turn)
    assert (bench.backend.saved, sum(bench.batch_rows)) == ([], 600 + 6 * 300)


def test_idle_slots_add_nothing_to_a_step():
    bench = Bench(slots=2, idle_slots=4)
    for request in range(6):
        bench.submit(request, prompt(request, 3))
    bench.finish()
    assert max(map(len, bench.backend.batches)) == 2


def test_ram_keeps_a_shared_prefix_once_and_each_turn_saves_only_its_own_tokens():
    bench = Bench(slots=2, ram_cache_bytes=10**6)
    for turn in (1, 2):
        take_turns(bench, "abcde", turn)
    assert bench.backend.saved == [(0, 600), *[(600, 700)] * 5, *[(700, 800)] * 3]
    assert bench.backend.restored == [(600, 700)] * 5
    assert sum(bench.batch_rows) == 600 + 5 * 200


def test_a_shared_prefix_leaves_ram_with_the_last_session_that_holds_it():
    bench = Bench(slots=2, ram_cache_bytes=10**6)
    take_turns(bench, "abcd", 1)
    sizes = [bench.cache.gauges.ram_bytes]
    for owner in "ab":
        bench.engine.handle([Forget(0, owner)])
        sizes.append(bench.cache.gauges.ram_bytes)
    prefix_bytes = len(bench.backend.save(0, 0, 600))
    assert (sizes[1] - (sizes[0] - sizes[1]), sizes[2]) == (prefix_bytes, 0)
