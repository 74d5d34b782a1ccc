"""Every decision about restarts, with no I/O and no clock."""

from dataclasses import dataclass
from typing import Literal, get_args

Restart = Literal["permanent", "transient", "temporary"]
"""When a child is restarted: always, unless it returned normally, or never."""
Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
"""Who is restarted with a child: nobody, every sibling, or the siblings started after it."""

# Slow failures never fill a sliding window, so starts that fail in a row are also counted on their
# own: against `max_restarts`, and against this when the budget is generous.
MOST_FAILED_STARTS = 10


def check_choice(name: str, value: str, choices: object) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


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
        if not max_restarts >= 0:
            raise ValueError(f"max_restarts must be 0 or more, not {max_restarts!r}")
        if not period > 0:
            raise ValueError(f"period must be more than 0 seconds, not {period!r}")
        self.max_restarts = max_restarts
        self.period = period
        self._window: list[tuple[float, History]] = []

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
        # A child that got as far as starting will probably do so again, and its callers are waiting: the
        # delay only keeps it from spinning. One that cannot start needs time for the world to change.
        if started:
            return _backoff_seconds(history.streak - 1, shortest=0.001, longest=0.02)
        if history.failed_starts >= min(self.max_restarts, MOST_FAILED_STARTS):
            return None
        return _backoff_seconds(history.failed_starts, shortest=0.05, longest=1.0)

    def renew(self) -> None:
        self._window.clear()

    def _expire(self, now: float) -> None:
        while self._window and now - self._window[0][0] > self.period:
            del self._window[0]

    def _refund(self, history: History, restarts: int) -> None:
        own = [position for position, (_, spender) in enumerate(self._window) if spender is history]
        for position in reversed(own[-restarts:]):
            del self._window[position]
        history.streak = max(history.streak - restarts, 0)


def _backoff_seconds(failures: int, *, shortest: float, longest: float) -> float:
    return min(shortest * 2.0 ** min(failures - 1, 32), longest) if failures > 0 else 0.0
