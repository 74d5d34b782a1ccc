"""What is to go wrong, and when. A test's thread sets it, and decode threads act on it."""

import math
import threading
from collections.abc import Callable

from llama_actors.errors import LoadError


class Faults:
    """Moments are counted in tokens, across all requests, so that they do not depend on the clock."""

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._changed = threading.Condition()
        self._tokens = 0
        self._stall_at = math.inf
        self._crashes_at: list[int] = []
        self._failing_loads = 0

    def crash(self, after_tokens: int, times: int) -> None:
        with self._changed:
            self._crashes_at = sorted(self._crashes_at + [self._tokens + after_tokens] * times)
            self._changed.notify_all()

    def stall(self, after_tokens: float) -> None:
        with self._changed:
            self._stall_at = self._tokens + after_tokens
            self._changed.notify_all()

    def fail_load(self, times: int) -> None:
        with self._changed:
            self._failing_loads = times

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def load(self) -> None:
        with self._changed:
            if self._failing_loads:
                self._failing_loads -= 1
                raise LoadError("the script failed this load")

    def step(self, tokens: int, interrupted: Callable[[], bool]) -> bool:
        """Take as long as a step that writes this many tokens should. Return false if it is interrupted."""
        with self._changed:
            self._changed.wait_for(interrupted, self._step_seconds if tokens else 0)
            self._changed.wait_for(
                lambda: interrupted() or self._crash_is_due() or self._tokens < self._stall_at
            )
            if interrupted():
                return False
            if self._crash_is_due():
                del self._crashes_at[0]
                raise RuntimeError("the script crashed this step")
            self._tokens += tokens
            return True

    def _crash_is_due(self) -> bool:
        return bool(self._crashes_at) and self._crashes_at[0] <= self._tokens
