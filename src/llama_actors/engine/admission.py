"""Decides which jobs hold a slot."""

import heapq
from collections import OrderedDict
from collections.abc import Callable

from llama_actors.engine.cache.prefixes import PrefixCache
from llama_actors.engine.job import Job
from llama_actors.engine.tokens import common_length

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
        self._heap: list[tuple[int, int]] = []  # May also hold the keys of jobs that have left.
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def add(self, job: Job) -> None:
        self._by_age[job.urgency] = job
        heapq.heappush(self._heap, job.urgency)

    def first(self) -> Job:
        if self._overtakes >= MOST_OVERTAKES:
            return self._oldest()
        while self._heap[0] not in self._by_age:
            heapq.heappop(self._heap)
        return self._by_age[self._heap[0]]

    def admit(self, job: Job) -> None:
        self._overtakes = 0 if job is self._oldest() else self._overtakes + 1
        self.remove(job)

    def remove(self, job: Job) -> None:
        self._by_age.pop(job.urgency, None)  # A job whose grammar is compiling has not joined yet.
        if len(self._heap) > 2 * len(self._by_age):
            self._heap = sorted(self._by_age)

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
        self._waiting = WaitingLine()

    def add(self, job: Job) -> None:
        self._waiting.add(job)

    def remove(self, job: Job) -> None:
        if job in self.admitted:
            self.admitted.remove(job)
            self._cache.release(job.claim)
        else:
            self._waiting.remove(job)

    def seat(self) -> list[Job]:
        """Admit and seat as many jobs as there is room for, and return those newly seated."""
        seated = [job for job in self.admitted if not job.claim.slot and self._seat(job)]
        while self._waiting and len(self.admitted) < self._slots:
            job = self._waiting.first()
            job.load_tokens()
            job.leader = self._elect_leader(job, self.admitted)
            if self.admitted and not self._fits(job):
                break
            self._waiting.admit(job)
            self.admitted.append(job)
            self._on_admit(job.request.request)
            if self._seat(job):
                seated.append(job)
        return seated

    def pause_least_urgent(self) -> Job:
        seated = [job for job in self.admitted if job.claim.slot]
        if len(seated) < 2:
            raise RuntimeError("the KV cache has no room for even one request")
        job = max(seated, key=lambda job: job.urgency)
        self.admitted.remove(job)
        self._cache.release(job.claim, paused=True)
        job.was_paused = True
        self._waiting.add(job)
        return job

    def _fits(self, job: Job) -> bool:
        promised = sum(_cells_to_come(other) for other in self.admitted)
        needed = len(job.tokens) if job.was_paused else _cells_to_come(job)
        return promised + needed + min(job.allowance, _HEADROOM_TOKENS) <= self._cache.reclaimable_cells()

    def _elect_leader(self, job: Job, earlier: list[Job]) -> tuple[Job, int] | None:
        candidates = [
            (other, min(common_length(job.tokens, other.tokens), len(job.tokens) - 1))
            for other in earlier
            if other.request.scope == job.request.scope and other.request.priority >= job.request.priority
        ]
        return max(candidates, key=lambda candidate: candidate[1], default=None)

    def _seat(self, job: Job) -> bool:
        earlier = self.admitted[: self.admitted.index(job)]
        if job.leader and job.leader[0] not in earlier:
            job.leader = self._elect_leader(job, earlier)
        if job.leader:
            leader, shared = job.leader
            if leader.computed < shared and shared - self._cache.reusable(job.claim) >= _WORTH_WAITING_TOKENS:
                leader.claim.boundaries.add(shared)
                return False
        if not self._cache.seat(job.claim):
            return False
        job.leader = None
        job.start_sampling()
        return True


def _cells_to_come(job: Job) -> int:
    return job.remaining - (job.leader[1] if job.leader else 0)
