from llama_actors.actors.policy import MOST_FAILED_STARTS, Budget, History


def allowed(budget, times, *, started=True):
    history = History()
    return [budget.spend(history, now, started=started) is not None for now in times]


def test_the_budget_is_gone_when_the_count_exceeds_max_restarts():
    assert allowed(Budget(2, 60), [0, 1, 2]) == [True, True, False]
    assert allowed(Budget(0, 60), [0]) == [False]


def test_the_window_slides():
    assert allowed(Budget(2, 10), [0, 6, 11, 17, 18]) == [True, True, True, True, False]


def test_slow_failed_starts_are_capped_though_they_never_fill_the_window():
    assert allowed(Budget(3, 1), [100, 200, 300], started=False) == [True, True, False]


def test_a_generous_budget_does_not_retry_a_failing_start_for_ever():
    verdicts = allowed(Budget(10**6, 1), range(MOST_FAILED_STARTS), started=False)
    assert verdicts.index(False) == MOST_FAILED_STARTS - 1


def test_a_successful_start_clears_the_failed_ones():
    budget, history = Budget(2, 1), History()
    for now, started in [(10, False), (20, True), (30, False)]:
        assert budget.spend(history, now, started=started) is not None


def test_the_first_restart_is_immediate_and_later_ones_stay_prompt():
    budget, history = Budget(5000, 60), History()
    delays = [budget.spend(history, 1, started=True) for _ in range(2000)]
    assert delays[0] == 0 < delays[1] < delays[2]
    assert max(delays) <= 0.02
    assert budget.spend(history, 100, started=True) == 0


def test_failed_starts_back_off_to_a_second():
    budget, history = Budget(100, 60), History()
    delays = [budget.spend(history, 1, started=False) for _ in range(7)]
    assert delays == [0.05, 0.1, 0.2, 0.4, 0.8, 1, 1]


def test_restarts_come_back_as_the_period_passes():
    budget = Budget(2, 60)
    budget.spend(History(), 0, started=True)
    budget.spend(History(), 30, started=True)
    assert [budget.left(now) for now in (60, 61, 91)] == [0, 1, 2]


def test_a_refund_never_gives_back_a_siblings_restarts():
    budget, first, second = Budget(2, 60), History(), History()
    budget.spend(first, 0, started=True)
    budget.spend(second, 1, started=True)
    assert budget.spend(second, 2, started=True, refund=99) == 0
    assert allowed(budget, [3, 4]) == [True, False]
