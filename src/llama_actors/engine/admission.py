"""Decides which jobs hold a slot."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable

from llama_actors.engine.cache.index import common_length
from llama_actors.engine.cache.prefixes import PrefixCache
from llama_actors.engine.job import Job

MOST_OVERTAKES = 32
"""How many jobs in a row may go ahead of the one that has waited longest."""
_HEADROOM_TOKENS = 64
"""Room to grow that a job must find beyond its prompt, so that it is not paused as soon as it starts."""
_WORTH_WAITING_TOKENS = 8
"""A job waits for its leader only to save this many tokens, since waiting costs it a step."""


class WaitingLine:
    """Most urgent first, except that the oldest is not passed over for ever."""

    def __init__(self) -> None:
        self._by_age: OrderedDict[tuple[int, int], Job] = OrderedDict()
        self._urgencies: list[tuple[int, int]] = []  # In order.
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def add(self, job: Job) -> None:
        self._by_age[job.urgency] = job
        insort(self._urgencies, job.urgency)

    def first(self) -> Job:
        return self._oldest() if self._overtakes >= MOST_OVERTAKES else self._by_age[self._urgencies[0]]

    def admit(self, job: Job) -> None:
        self._overtakes = 0 if job is self._oldest() else self._overtakes + 1
        self.remove(job)

    def remove(self, job: Job) -> None:
        if self._by_age.pop(job.urgency, None):  # A job whose grammar is compiling has not joined yet.
            del self._urgencies[bisect_left(self._urgencies, job.urgency)]

    def _oldest(self) -> Job:
        return next(iter(self._by_age.values()))


class Admission:
    """A job is waiting, then admitted, then seated in a slot. Pausing sends it back to wait.

    Between admission and seating it waits for its prefix: from the disk, or from a leader that is
    computing the same tokens.
    """

    def __init__(self, slots: int, cache: PrefixCache, on_admit: Callable[[int], None]) -> None:
        self.admitted: list[Job] = []
        self._slots = slots
        self._cache = cache
        self._on_admit = on_admit
        self.waiting = WaitingLine()

    def remove(self, job: Job) -> None:
        if job in self.admitted:
            self.admitted.remove(job)
            self._cache.release(job)
        else:
            self.waiting.remove(job)

    def seat(self) -> None:
        """Admit and seat as many jobs as there is room for."""
        for job in self.admitted:
            if not job.slot:
                self._seat(job)
        while self.waiting and len(self.admitted) < self._slots:
            job = self.waiting.first()
            job.load_tokens()
            job.leader = self._elect_leader(job, self.admitted)
            if self.admitted and not self._fits(job):
                break
            self.waiting.admit(job)
            self.admitted.append(job)
            self._on_admit(job.request.request)
            self._seat(job)

    def pause_least_urgent(self) -> int:
        """Return the number of its request."""
        seated = [job for job in self.admitted if job.slot]
        if len(seated) < 2:
            raise RuntimeError("the KV cache has no room for even one request")
        job = max(seated, key=lambda job: job.urgency)
        self.admitted.remove(job)
        self._cache.release(job, paused=True)
        job.was_paused = True
        self.waiting.add(job)
        return job.request.request

    def _fits(self, job: Job) -> bool:
        promised = sum(_cells_to_come(other) for other in self.admitted)
        needed = len(job.tokens) if job.was_paused else _cells_to_come(job)
        return promised + needed + min(job.allowance, _HEADROOM_TOKENS) <= self._cache.reclaimable_cells()

    def _elect_leader(self, job: Job, earlier: list[Job]) -> tuple[Job, int] | None:
        candidates = [
            (other, min(common_length(job.tokens, other.tokens), len(job.tokens) - 1))
            for other in earlier
            if other.scope == job.scope and other.request.priority >= job.request.priority
        ]
        return max(candidates, key=lambda candidate: candidate[1], default=None)

    def _seat(self, job: Job) -> None:
        earlier = self.admitted[: self.admitted.index(job)]
        if job.leader and job.leader[0] not in earlier:
            job.leader = self._elect_leader(job, earlier)
        if job.leader:
            leader, shared = job.leader
            if leader.computed < shared and shared - self._cache.reusable(job) >= _WORTH_WAITING_TOKENS:
                leader.boundaries.add(shared)
                return
        if self._cache.seat(job):
            job.leader, job.announced = None, False
            job.start_sampling()


def _cells_to_come(job: Job) -> int:
    return job.remaining - (job.leader[1] if job.leader else 0)
