"""Supervises the replicas behind one handle."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Self, TypeAlias

from llama_actors.actors import Child, ChildStatus, Incarnation, Supervisor, open_supervisor
from llama_actors.actors.failures import caused_by
from llama_actors.actors.tasks import Signal, open_bare_task_group
from llama_actors.errors import ActorCrashed, ActorStopped

Run: TypeAlias = Callable[[Incarnation], Awaitable[None]]


class Crew:
    """Each replica restarts alone, on a budget of its own. Only the loss of the last is the actor's crash."""

    def __init__(self, runs: Sequence[Run], budget: tuple[int, float]) -> None:
        self._runs = runs
        self._budget = budget
        self._supervisor: Supervisor | None = None

    def statuses(self) -> tuple[ChildStatus, ...]:
        return self._supervisor.children if self._supervisor else ()

    async def run(self, incarnation: Incarnation) -> None:
        if len(self._runs) == 1:
            return await self._runs[0](incarnation)

        changed = Signal()
        members = [_Member(number, run, self._budget, changed) for number, run in enumerate(self._runs)]
        async with open_supervisor() as self._supervisor:
            await self._supervisor.start(members[0])  # It settles the sizes that the others must have.
            await _start_together(self._supervisor, members[1:])
            incarnation.started()
            while not all(member.reason for member in members):
                await changed.wait()
        raise caused_by(members[0].reason, ActorCrashed("every replica has been given up"))


class _Member(Child[None]):
    handle = None

    def __init__(self, number: int, run: Run, budget: tuple[int, float], changed: Signal) -> None:
        self.name = f"replica-{number}"
        self.budget = budget
        self.reason: ActorStopped | None = None
        self._run = run
        self._changed = changed

    def build(self) -> Self:
        return self

    async def run(self, incarnation: Incarnation) -> None:
        await self._run(incarnation)

    def closed(self, reason: ActorStopped) -> None:
        self.reason = reason
        self._changed.notify()


async def _start_together(supervisor: Supervisor, members: Sequence[_Member]) -> None:
    """Raise only the first failure, since replicas tend to fail alike."""
    failures: list[Exception] = []

    async def start(member: _Member) -> None:
        try:
            await supervisor.start(member)
        except Exception as failure:
            failures.append(failure)
            group.cancel_scope.cancel()

    async with open_bare_task_group() as group:
        for member in members:
            group.start_soon(start, member)
    if failures:
        raise failures[0]
