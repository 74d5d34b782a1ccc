"""The jobs that have no slot yet."""

import heapq
from collections import OrderedDict

from llama_actors.engine.job import Job

MOST_OVERTAKES = 32
"""How many jobs in a row may go ahead of the one that has waited longest."""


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
        del self._by_age[job.urgency]
        if len(self._heap) > 2 * len(self._by_age):
            self._heap = sorted(self._by_age)

    def _oldest(self) -> Job:
        return next(iter(self._by_age.values()))
