"""Supervisors, as applications see them."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import copy_context
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, cast

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from llama_actors.actors.child import Child, Handle, Incarnation, Spec
from llama_actors.actors.policy import (
    REACH,
    RESTARTED_AFTER,
    Budget,
    Record,
    Restart,
    Strategy,
    check_budget,
    check_restart,
    check_strategy,
)
from llama_actors.actors.slot import Slot, log
from llama_actors.actors.status import ChildStatus, State
from llama_actors.actors.tasks import Signal, open_bare_task_group, task_block
from llama_actors.errors import ActorStopped, TooManyRestarts, afresh, caused_by


class Keeper:
    """Owns the slots, and one task for all that must happen in order.

    A child that restarts alone does so in its own task, so it waits for nobody. For a group restart
    the slots are marked as held, and the keeper's task pauses and resumes whatever it finds marked.
    That pass keeps no state, so a further crash or a shutdown simply cancels it.
    """

    def __init__(self, strategy: Strategy, max_restarts: int, period: float) -> None:
        self.slots: dict[Slot, None] = {}  # In start order, with removal in constant time.
        self.by_handle: dict[int, Slot] = {}
        self.failure: TooManyRestarts | None = None
        self.escalate: Callable[[], None] | None = None
        """Set when there is a parent. Giving up is then its business, and closes nothing."""
        self.reason: ActorStopped | None = None
        self.status: Callable[[], ChildStatus] = self._root_status
        """Replaced when there is a parent, which knows this supervisor's name and restarts."""
        self._reach = REACH[strategy]
        self._budget = Budget(max_restarts, period)
        self._pass_scope: anyio.CancelScope | None = None
        self._settled = False
        self._changed = Signal()
        self._suspended = False
        self._ending = False

    @task_block
    async def running(self) -> AsyncIterator[None]:
        # Leaving a task group waits for its tasks through any number of native cancellations, which
        # no shield in this task could do. So the block only asks for the end.
        async with open_bare_task_group() as group:
            group.start_soon(self._serve, name="supervisor")
            try:
                await self._wait_settled()
                yield
            finally:
                self._end()

    def add(self, child: Child[Any], name: str, restart: Restart) -> Slot:
        slot = Slot(child, name, restart, self)
        slot.held = self._suspended
        slot.spawn(self._group, self._context)
        self.slots[slot] = None
        return slot

    def close(self, cause: BaseException | None = None) -> None:
        """Start nothing more. After a failure, fail every handle now."""
        self.reason = self.reason or caused_by(cause, ActorStopped("the supervisor has stopped"))
        for slot in list(self.slots):
            # In an orderly stop a child may still use earlier siblings, but must not be left waiting
            # for one whose restart will never come.
            if cause is not None or slot.held or not slot.in_run:
                slot.close(cause)

    async def suspend(self) -> None:
        """End every run, but keep the children and their handles for `resume`."""
        self._suspended = True
        self._hold(self.slots)
        await self._wait_settled()

    async def resume(self) -> None:
        """Run the children again, with their past forgiven."""
        self.failure = None
        self._budget = Budget(self._budget.max_restarts, self._budget.period)
        for slot in self.slots:
            slot.record, slot.budget = Record(), None
        self._suspended = False
        self._begin_pass()
        await self._wait_settled()

    def exited(self, slot: Slot, crash: Exception | None, *, started: bool, refund: int) -> None:
        if crash is not None:
            log.error("child crashed", child=slot.name, exc_info=crash)
        if self.reason:
            slot.close(crash)
        elif ("returned" if crash is None else "crashed") not in RESTARTED_AFTER[slot.restart]:
            slot.dismiss(crash)
        elif not slot.held:  # If it is, it fell with a group whose restart is already paid for.
            self._restart(slot, crash, started=started, refund=refund)

    def budget_of(self, slot: Slot) -> Budget:
        if slot.budget is None and slot.child.budget is not None:
            slot.budget = Budget(*slot.child.budget)  # Not sooner: most children never need it.
        return slot.budget or self._budget

    def finished(self, slot: Slot) -> None:
        del self.slots[slot]
        if self.by_handle.get(id(slot.handle)) is slot:
            del self.by_handle[id(slot.handle)]

    def _root_status(self) -> ChildStatus:
        state: State = "running" if self.reason is None else "stopping" if self.slots else "stopped"
        return ChildStatus("supervisor", state, 0, children=tuple(slot.status() for slot in self.slots))

    def _restart(self, slot: Slot, crash: Exception | None, *, started: bool, refund: int) -> None:
        budget = self.budget_of(slot)
        now = anyio.current_time()
        delay_seconds = budget.spend(slot.record, now, started=started, refund=refund)
        if delay_seconds is None:
            self._give_up(slot, budget, crash)
            return
        log.warning("restarting child", child=slot.name, restart=slot.runs, delay_seconds=delay_seconds)
        slot.not_before = now + delay_seconds
        if any(self._reach):
            self._hold(self._reach.around(slot, list(self.slots)))

    def _give_up(self, slot: Slot, budget: Budget, crash: Exception | None) -> None:
        limits = f"max_restarts={budget.max_restarts}, period={budget.period}"
        failure = caused_by(crash, TooManyRestarts(f"gave up restarting {slot.name} ({limits})"))
        if budget is slot.budget:
            log.error("gave up on child", child=slot.name)
            slot.dismiss(failure)
            return
        log.error("supervisor gave up", child=slot.name)
        self.failure = failure
        if self.escalate is None:
            self.close(failure)
            self._end()
        else:
            self._suspended = True
            self._hold(self.slots)
            self.escalate()

    def _hold(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            slot.held = True
        self._begin_pass()

    def _end(self) -> None:
        self.close()
        self._ending = True
        self._begin_pass()

    def _begin_pass(self) -> None:
        if self._pass_scope is not None:
            self._settled = False
            self._pass_scope.cancel()

    async def _wait_settled(self) -> None:
        while not self._settled:
            await self._changed.wait()

    async def _serve(self) -> None:
        # Children get these context variables, and not those of whichever request started them.
        self._context = copy_context()
        with anyio.CancelScope(shield=True):
            async with open_bare_task_group() as self._group:
                try:
                    while not self._ending:
                        with anyio.CancelScope() as self._pass_scope:
                            await self._restart_held()
                            self._settled = not self._pass_scope.cancel_called
                            self._changed.notify()
                            await anyio.sleep_forever()
                finally:
                    await self._stop_all()

    async def _restart_held(self) -> None:
        for slot in reversed([slot for slot in self.slots if slot.held]):
            if slot.has_started and "interrupted" not in RESTARTED_AFTER[slot.restart]:
                await slot.stop()
            else:
                await slot.pause()
        if not self._suspended:
            # One that a cancelled pass released may still be starting, and keeps its place in line.
            for slot in [slot for slot in self.slots if slot.held or (slot.has_started and not slot.ready)]:
                await slot.resume()

    async def _stop_all(self) -> None:
        self.close()
        try:
            with anyio.CancelScope(shield=True):
                for slot in reversed(list(self.slots)):
                    await slot.stop()
        finally:
            # Slots are left only if asyncio is cancelling every task as its loop closes.
            for slot in list(self.slots):
                slot.dismiss()
            self._pass_scope = None
            self._settled = True
            self._changed.notify()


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


@dataclass(frozen=True)
class Supervised:
    """A child of a `SupervisorSpec`, with the options that `Supervisor.start` takes."""

    spec: Spec[Any]
    _: KW_ONLY
    restart: Restart = "permanent"
    name: str | None = None

    def __post_init__(self) -> None:
        check_restart(self.restart)


@dataclass(frozen=True)
class SupervisorSpec:
    """A nested supervisor. Its handle is a `Supervisor`, whose `find` gives the children's handles.

    When it gives up, it crashes. If its parent restarts it, the children run again in order, those
    added since included, and their handles go on working.
    """

    children: Sequence[Spec[Any] | Supervised] = ()
    strategy: Strategy = "one_for_one"
    _: KW_ONLY
    max_restarts: int = 3
    period: float = 60

    def __post_init__(self) -> None:
        check_strategy(self.strategy)
        check_budget(self.max_restarts, self.period)

    def build(self) -> Child[Supervisor]:
        return _NestedSupervisor(self)


class _NestedSupervisor(Child[Supervisor]):
    """The children belong to the lifespan; a run only decides whether they are running."""

    name = "supervisor"

    def __init__(self, spec: SupervisorSpec) -> None:
        self._keeper = Keeper(spec.strategy, spec.max_restarts, spec.period)
        self._unstarted = deque(
            child if isinstance(child, Supervised) else Supervised(child) for child in spec.children
        )
        self.handle = Supervisor(self._keeper)

    def lifespan(self) -> AbstractAsyncContextManager[None]:
        return self._keeper.running()

    async def run(self, incarnation: Incarnation) -> None:
        self._keeper.status = incarnation.status
        try:
            with anyio.CancelScope() as until_given_up:
                self._keeper.escalate = until_given_up.cancel
                await self._keeper.resume()
                while self._unstarted:
                    child = self._unstarted[0]
                    await self.handle.start(child.spec, restart=child.restart, name=child.name)
                    self._unstarted.popleft()
                incarnation.started()
                await anyio.sleep_forever()
        finally:
            # Once closed, leave the children to the lifespan, which stops each whole in its turn.
            if self._keeper.reason is None:
                with anyio.CancelScope(shield=True):
                    await self._keeper.suspend()
        if self._keeper.failure is not None:
            raise self._keeper.failure

    def describe(self, status: ChildStatus) -> ChildStatus:
        return replace(status, children=self.handle.children)

    def closed(self, reason: ActorStopped) -> None:
        self._keeper.close(reason.__cause__)
