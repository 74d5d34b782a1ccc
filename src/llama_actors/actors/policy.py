"""Every decision about restarts, with no I/O and no clock."""

from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

Restart = Literal["permanent", "transient", "temporary"]
"""When a child is restarted: always, unless it returned normally, or never."""
Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
"""Who is restarted with a child: nobody, every sibling, or the siblings started after it."""
Exit = Literal["returned", "crashed", "interrupted"]  # Interrupted: stopped for another's restart.


class Backoff(NamedTuple):
    """A delay that starts at nothing, and then doubles up to a limit."""

    shortest_seconds: float
    longest_seconds: float

    def seconds(self, failures: int) -> float:
        if failures < 1:
            return 0.0
        return min(self.shortest_seconds * 2.0 ** min(failures - 1, 32), self.longest_seconds)


RESTARTED_AFTER: dict[Restart, set[Exit]] = {
    "permanent": {"returned", "crashed", "interrupted"},
    "transient": {"crashed", "interrupted"},
    "temporary": set(),
}

# A child that got as far as starting will probably do so again, and its callers are waiting: the
# delay only keeps it from spinning. One that cannot start needs time for the world to change.
BACKOFF_AFTER_RUNNING = Backoff(0.001, 0.02)
BACKOFF_AFTER_FAILED_START = Backoff(0.05, 1.0)

# Slow failures never fill a sliding window, so starts that fail in a row are also counted on their
# own: against `max_restarts`, and against this when the budget is generous.
MOST_FAILED_STARTS = 10


def check_restart(restart: Restart) -> None:
    if restart not in RESTARTED_AFTER:
        raise ValueError(f"restart must be one of {', '.join(RESTARTED_AFTER)}, not {restart!r}")


def check_strategy(strategy: Strategy) -> None:
    if strategy not in get_args(Strategy):
        raise ValueError(f"strategy must be one of {', '.join(get_args(Strategy))}, not {strategy!r}")


def check_budget(max_restarts: int, period: float) -> None:
    if not max_restarts >= 0:
        raise ValueError(f"max_restarts must be 0 or more, not {max_restarts!r}")
    if not period > 0:
        raise ValueError(f"period must be more than 0 seconds, not {period!r}")


@dataclass(slots=True, eq=False)
class History:
    """One child's recent crashes."""

    streak: int = 0
    """Restarts that each came within a period of the one before."""
    failed_starts: int = 0
    last_exit: float = 0.0


class Budget:
    """At most `max_restarts` restarts in any `period` seconds."""

    def __init__(self, max_restarts: int, period: float) -> None:
        self.max_restarts = max_restarts
        self.period = period
        self._window: deque[tuple[float, History]] = deque()

    def left(self, now: float) -> int:
        self._expire(now)
        return max(self.max_restarts - len(self._window), 0)

    def spend(self, history: History, now: float, *, started: bool, refund: int = 0) -> float | None:
        """Count one restart. Return the seconds to wait before it, or `None` to give up."""
        self._expire(now)
        if now - history.last_exit > self.period:
            history.streak = 0

        self._window.append((now, history))
        history.last_exit = now
        history.streak += 1
        history.failed_starts = 0 if started else history.failed_starts + 1
        if refund:
            self._refund(history, refund)

        if len(self._window) > self.max_restarts:
            return None
        if started:
            return BACKOFF_AFTER_RUNNING.seconds(history.streak - 1)
        if history.failed_starts >= min(self.max_restarts, MOST_FAILED_STARTS):
            return None
        return BACKOFF_AFTER_FAILED_START.seconds(history.failed_starts)

    def _expire(self, now: float) -> None:
        while self._window and now - self._window[0][0] > self.period:
            self._window.popleft()

    def _refund(self, history: History, restarts: int) -> None:
        own = [position for position, (_, spender) in enumerate(self._window) if spender is history]
        for position in reversed(own[-restarts:]):
            del self._window[position]
        history.streak = max(history.streak - restarts, 0)
