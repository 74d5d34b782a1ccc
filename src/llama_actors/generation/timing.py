"""Where one request's time goes, and how that is distributed over all of a model's requests."""

import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass

from llama_actors.replies import PHASES, Timings

BOUNDS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Stopwatch:
    """A phase lasts until the next begins, so no time is left out."""

    def __init__(self) -> None:
        self.first_token_seconds: float | None = None
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._phase: str | None = None
        self._since = time.perf_counter()

    def begin(self, phase: str, at: float | None = None) -> None:
        """The first phase also takes the time before it. `at` is a moment in the current phase."""
        self._phase = self._phase or phase
        at = at or time.perf_counter()
        self._seconds[self._phase] += at - self._since
        self._phase, self._since = phase, at

    def begin_generation(self, at: float) -> None:
        self.begin("generation_seconds", at)
        self.first_token_seconds = self.first_token_seconds or sum(self._seconds.values())

    def add(self, earlier: Timings) -> None:
        for phase in PHASES:
            self._seconds[phase] += getattr(earlier, phase)

    def read(self) -> Timings:
        running = {self._phase: time.perf_counter() - self._since}
        return Timings(**{phase: self._seconds[phase] + running.get(phase, 0) for phase in PHASES})


@dataclass(frozen=True, slots=True)
class Histogram:
    """How long something took, over many requests."""

    counts: tuple[int, ...] = (0,) * (len(BOUNDS_SECONDS) + 1)
    """How many took up to each of `bounds_seconds` and longer than the one before, and then all the rest."""
    sum_seconds: float = 0
    bounds_seconds: tuple[float, ...] = BOUNDS_SECONDS


class Tally:
    """How a model's requests have ended, and how long they took."""

    def __init__(self) -> None:
        self.results = Counter[str]()
        self.latencies = dict.fromkeys((*PHASES, "first_token_seconds", "total_seconds"), Histogram())

    def add(self, result: str, timings: Timings, first_token_seconds: float | None) -> None:
        """A phase that a request never entered is not counted."""
        self.results[result] += 1
        for name, old in self.latencies.items():
            if seconds := first_token_seconds if name == "first_token_seconds" else getattr(timings, name):
                counts = list(old.counts)
                counts[bisect_left(BOUNDS_SECONDS, seconds)] += 1
                self.latencies[name] = Histogram(tuple(counts), old.sum_seconds + seconds)
