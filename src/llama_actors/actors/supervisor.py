"""Supervisors, as applications see them."""

from collections.abc import AsyncIterator
from typing import Any, cast

from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from llama_actors.actors.child import Handle, Spec
from llama_actors.actors.failures import afresh
from llama_actors.actors.keeper import Keeper
from llama_actors.actors.policy import Restart, Strategy, check_budget, check_restart, check_strategy
from llama_actors.actors.status import ChildStatus
from llama_actors.actors.tasks import task_block


class Supervisor:
    """Starts children, restarts them and stops them. Get one from `open_supervisor`."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper

    @property
    def children(self) -> tuple[ChildStatus, ...]:
        """The children, in the order they were started."""
        return tuple(slot.status() for slot in self._keeper.slots)

    def tree(self) -> ChildStatus:
        """A snapshot of this supervisor and of everything under it."""
        return self._keeper.status()

    async def start(
        self, spec: Spec[Handle], *, restart: Restart = "permanent", name: str | None = None
    ) -> Handle:
        """Start a child, and return its handle once it is ready.

        A failure to start is raised as it is, and is not retried. Cancelling the call stops the
        child, without waiting for its clean-up.
        """
        check_restart(restart)
        await checkpoint_if_cancelled()
        if self._keeper.reason is not None:
            raise afresh(self._keeper.reason)
        child = spec.build()
        if child.budget is not None:
            check_budget(*child.budget)

        slot = self._keeper.add(child, child.name if name is None else name, restart)
        try:
            await slot.wait_first_start()
        except BaseException:
            slot.dismiss()
            raise
        if slot in self._keeper.slots:
            self._keeper.by_handle[id(slot.handle)] = slot
        return cast(Handle, slot.handle)

    async def stop(self, handle: object) -> None:
        """Stop and remove one child, if it is still here. Cancelling the call only ends the wait."""
        slot = self._keeper.by_handle.get(id(handle))
        if slot is None:
            await checkpoint()
        else:
            await slot.stop()

    def find(self, name: str) -> Any:
        """Return the handle of the first started child with this name, or raise `KeyError`."""
        for slot in self._keeper.slots:
            if slot.name == name and slot.has_started:
                return slot.handle
        raise KeyError(name)


@task_block
async def open_supervisor(
    strategy: Strategy = "one_for_one", *, max_restarts: int = 3, period: float = 60
) -> AsyncIterator[Supervisor]:
    """Supervise children until the block ends, then stop them one at a time, last first.

    After more than `max_restarts` restarts in `period` seconds the supervisor gives up. It stops
    its children and fails their handles at once, but lets the block run on, and raises
    `TooManyRestarts` at its end, unless the block raises something of its own.
    """
    check_strategy(strategy)
    check_budget(max_restarts, period)
    keeper = Keeper(strategy, max_restarts, period)
    async with keeper.running():
        yield Supervisor(keeper)
    if keeper.failure is not None:
        raise keeper.failure
