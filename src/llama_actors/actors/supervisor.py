"""Supervisors, which start children, restart them when they crash, and stop them in order.

The public API comes first. Behind each supervisor is one `_Coordinator`, which decides what follows a
child's exit, and for each child one `_Runner`, whose task carries that out. The restart budgets and
delays are in `policy.py`.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import copy_context
from dataclasses import KW_ONLY, dataclass, replace
from itertools import dropwhile
from typing import Any, cast

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from llama_actors.actors.child import Child, ChildStatus, Handle, Incarnation, Spec, State
from llama_actors.actors.policy import Budget, History, Restart, Strategy, check_choice
from llama_actors.actors.tasks import Signal, as_crash, open_bare_task_group, task_block
from llama_actors.errors import ActorStopped, TooManyRestarts, afresh, caused_by
from llama_actors.log import Logger

log = Logger("llama_actors.actors")


class Supervisor:
    """Starts children, restarts them and stops them. Get one from `open_supervisor`."""

    def __init__(self, coordinator: _Coordinator) -> None:
        self._coordinator = coordinator

    @property
    def children(self) -> tuple[ChildStatus, ...]:
        """The children, in the order they were started."""
        return tuple(runner.status() for runner in self._coordinator.runners)

    def tree(self) -> ChildStatus:
        """A snapshot of this supervisor and of everything under it."""
        return self._coordinator.status()

    async def start(
        self, spec: Spec[Handle], *, restart: Restart = "permanent", name: str | None = None
    ) -> Handle:
        """Start a child, and return its handle once it is ready. The handle survives restarts.

        A failure to start is raised as it is, and is not retried. Cancelling the call stops the
        child, without waiting for its clean-up.

        Args:
            spec: An `ActorSpec`, `ModelSpec`, `EmbedderSpec`, `SupervisorSpec` or your own `Spec`.
            restart: "permanent" always restarts the child, "transient" does unless it returned
                normally, and "temporary" never does.
            name: Its name in logs, in `tree` and for `find`.

        Raises:
            ActorStopped: The supervisor has stopped or given up.
        """
        check_choice("restart", restart, Restart)
        await checkpoint_if_cancelled()
        if self._coordinator.reason is not None:
            raise afresh(self._coordinator.reason)
        child = spec.build()
        runner = _Runner(child, child.name if name is None else name, restart, self._coordinator)
        self._coordinator.runners[runner] = None
        try:
            await runner.wait_first_start()
        except BaseException:
            runner.dismiss()
            raise
        if runner in self._coordinator.runners:
            self._coordinator.by_handle[id(runner.handle)] = runner
        return cast(Handle, runner.handle)

    async def stop(self, handle: object) -> None:
        """Stop and remove the child with this handle, if it is still here. Cancelling only ends the wait."""
        runner = self._coordinator.by_handle.get(id(handle))
        if runner is None:
            await checkpoint()
        else:
            await runner.stop()

    def find(self, name: str) -> Any:
        """Return the handle of the first started child with this name, or raise `KeyError`."""
        for runner in self._coordinator.runners:
            if runner.name == name and runner.has_started:
                return runner.handle
        raise KeyError(name)


@task_block
async def open_supervisor(
    strategy: Strategy = "one_for_one", *, max_restarts: int = 3, period: float = 60
) -> AsyncIterator[Supervisor]:
    """Supervise children until the block ends, then stop them one at a time, last first.

    Args:
        strategy: Who is restarted with a child that crashed: nobody ("one_for_one"), the children
            started after it ("rest_for_one"), or all of them ("one_for_all").
        max_restarts: After more restarts than this within `period`, the supervisor gives up. It stops
            its children and fails their handles at once, but lets the block run on.
        period: In seconds.

    Raises:
        TooManyRestarts: At the end of the block, if it gave up and the block raised nothing itself.

    Example:
        async with open_supervisor() as supervisor:
            model = await supervisor.start(ModelSpec("chat.gguf"))
            tally = await supervisor.start(ActorSpec(Tally), restart="transient")
    """
    coordinator = _Coordinator(SupervisorSpec((), strategy, max_restarts=max_restarts, period=period))
    async with coordinator.running():
        yield Supervisor(coordinator)
    if coordinator.failure is not None:
        raise coordinator.failure


@dataclass(frozen=True)
class Supervised:
    """A child of a `SupervisorSpec`, with the options that `Supervisor.start` takes."""

    spec: Spec[Any]
    _: KW_ONLY
    restart: Restart = "permanent"
    name: str | None = None

    def __post_init__(self) -> None:
        check_choice("restart", self.restart, Restart)


@dataclass(frozen=True)
class SupervisorSpec:
    """A nested supervisor. Its handle is a `Supervisor`, whose `find` gives the children's handles.

    When it gives up, it crashes. If its parent restarts it, the children run again in order, those
    added since included, and their handles go on working.

    Args:
        children: Started in order. Wrap a spec in `Supervised` to give it a name or a `restart`.
        strategy: As for `open_supervisor`, and so are `max_restarts` and `period`.

    Example:
        workers = await supervisor.start(SupervisorSpec([Supervised(ActorSpec(Tally), name="tally")]))
        await workers.find("tally").tell(1)
    """

    children: Sequence[Spec[Any] | Supervised] = ()
    strategy: Strategy = "one_for_one"
    _: KW_ONLY
    max_restarts: int = 3
    period: float = 60

    def __post_init__(self) -> None:
        check_choice("strategy", self.strategy, Strategy)
        Budget(self.max_restarts, self.period)  # It refuses bad numbers.

    def build(self) -> Child[Supervisor]:
        return _NestedSupervisor(self)


class _NestedSupervisor(Child[Supervisor]):
    """The children belong to the lifespan; a run only decides whether they are running."""

    name = "supervisor"

    def __init__(self, spec: SupervisorSpec) -> None:
        self._coordinator = _Coordinator(spec)
        self._unstarted = deque(
            child if isinstance(child, Supervised) else Supervised(child) for child in spec.children
        )
        self.handle = Supervisor(self._coordinator)

    def lifespan(self) -> AbstractAsyncContextManager[None]:
        return self._coordinator.running()

    async def run(self, incarnation: Incarnation) -> None:
        self._coordinator.status = incarnation.status
        try:
            with anyio.CancelScope() as until_given_up:
                self._coordinator.escalate = until_given_up.cancel
                await self._coordinator.resume()
                while self._unstarted:
                    child = self._unstarted[0]
                    await self.handle.start(child.spec, restart=child.restart, name=child.name)
                    self._unstarted.popleft()
                incarnation.started()
                await anyio.sleep_forever()
        finally:
            # Once closed, leave the children to the lifespan, which stops each completely, in order.
            if self._coordinator.reason is None:
                self._coordinator.suspend()
                with anyio.CancelScope(shield=True):
                    await self._coordinator.wait_settled()
        if self._coordinator.failure is not None:
            raise self._coordinator.failure

    def describe(self, status: ChildStatus) -> ChildStatus:
        return replace(status, children=self.handle.children)

    def closed(self, reason: ActorStopped) -> None:
        self._coordinator.close(reason.__cause__)


class _Coordinator:
    """A supervisor's state, and one task for the restarts and stops that must happen in order.

    A child that restarts alone does so in its own task, so it waits for nobody. For a group restart
    the runners are marked as held, and this task makes a pass that pauses and resumes those it finds
    marked. A pass keeps no state, so a further crash or a shutdown simply cancels it.
    """

    def __init__(self, spec: SupervisorSpec) -> None:
        self.runners: dict[_Runner, None] = {}  # In start order, with removal in constant time.
        self.by_handle: dict[int, _Runner] = {}
        self.failure: TooManyRestarts | None = None
        self.escalate: Callable[[], None] | None = None
        """Set when there is a parent. Giving up is then reported to it, and closes nothing here."""
        self.reason: ActorStopped | None = None
        self.status: Callable[[], ChildStatus] = self._root_status
        """Replaced when there is a parent, which knows this supervisor's name and restarts."""
        self.budget = Budget(spec.max_restarts, spec.period)
        self.suspended = False
        self._strategy = spec.strategy
        self._pass_scope: anyio.CancelScope | None = None
        self._settled = False
        self._changed = Signal()
        self._ending = False

    @task_block
    async def running(self) -> AsyncIterator[None]:
        # Leaving a task group waits for its tasks through any number of native cancellations, which
        # no shield in this task could do. So the block only asks for the end.
        async with open_bare_task_group() as group:
            group.start_soon(self._serve, name="supervisor")
            try:
                await self.wait_settled()
                yield
            finally:
                self._end()

    def close(self, cause: BaseException | None = None) -> None:
        """Start nothing more. After a failure, fail every handle now."""
        self.reason = self.reason or caused_by(cause, ActorStopped("the supervisor has stopped"))
        for runner in list(self.runners):
            # In an orderly stop a child may still use earlier siblings, but must not be left waiting
            # for one whose restart will never come.
            if cause is not None or runner.held or not runner.in_run:
                runner.close(cause)

    def suspend(self) -> None:
        """End every run, but keep the children and their handles for `resume`."""
        self.suspended = True
        self._hold(self.runners)

    async def resume(self) -> None:
        """Run the children again, with fresh restart budgets."""
        self.failure = None
        self.budget.renew()
        for runner in self.runners:
            runner.history = History()
            runner.budget.renew()
        self.suspended = False
        self._begin_pass()
        await self.wait_settled()

    def exited(self, runner: _Runner, crash: Exception | None, *, started: bool, refund: int) -> None:
        """A run ended by itself. Another follows, unless the runner is held or closed from here."""
        if crash is not None:
            log.error("child crashed", child=runner.name, exc_info=crash)
        if self.reason:
            runner.close(crash)
        elif runner.restart == "temporary" or (runner.restart == "transient" and crash is None):
            runner.dismiss(crash)
        elif not runner.held:  # If it is, it is part of a group restart that was counted already.
            self._restart(runner, crash, started=started, refund=refund)

    def _root_status(self) -> ChildStatus:
        state: State = "running" if self.reason is None else "stopping" if self.runners else "stopped"
        return ChildStatus("supervisor", state, 0, children=tuple(runner.status() for runner in self.runners))

    def _restart(self, runner: _Runner, crash: Exception | None, *, started: bool, refund: int) -> None:
        now = anyio.current_time()
        delay_seconds = runner.budget.spend(runner.history, now, started=started, refund=refund)
        if delay_seconds is None:
            self._give_up(runner, crash)
            return
        log.warning("restarting child", child=runner.name, restart=runner.runs, delay_seconds=delay_seconds)
        runner.not_before = now + delay_seconds
        if self._strategy == "one_for_all":
            self._hold(self.runners)
        elif self._strategy == "rest_for_one":
            self._hold(dropwhile(lambda earlier: earlier is not runner, self.runners))

    def _give_up(self, runner: _Runner, crash: Exception | None) -> None:
        limits = f"max_restarts={runner.budget.max_restarts}, period={runner.budget.period}"
        failure = caused_by(crash, TooManyRestarts(f"gave up restarting {runner.name} ({limits})"))
        if runner.budget is not self.budget:
            log.error("gave up on child", child=runner.name)
            runner.dismiss(failure)
            return
        log.error("supervisor gave up", child=runner.name)
        self.failure = failure
        if self.escalate is None:
            self.close(failure)
            self._end()
        else:
            self.suspend()
            self.escalate()

    def _hold(self, runners: Iterable[_Runner]) -> None:
        for runner in runners:
            runner.held = True
        self._begin_pass()

    def _end(self) -> None:
        self.close()
        self._ending = True
        self._begin_pass()

    def _begin_pass(self) -> None:
        if self._pass_scope is not None:
            self._settled = False
            self._pass_scope.cancel()

    async def wait_settled(self) -> None:
        while not self._settled:
            await self._changed.wait()

    async def _serve(self) -> None:
        # Children get these context variables, and not those of whichever request started them.
        self.context = copy_context()
        with anyio.CancelScope(shield=True):
            async with open_bare_task_group() as self.group:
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
        for runner in reversed([runner for runner in self.runners if runner.held]):
            if runner.has_started and runner.restart == "temporary":
                await runner.stop()
            else:
                await runner.pause()
        if not self.suspended:
            # One that a cancelled pass released may still be starting, and keeps its place in line.
            due = [each for each in self.runners if each.held or (each.has_started and not each.ready)]
            for runner in due:
                await runner.resume()

    async def _stop_all(self) -> None:
        self.close()
        try:
            with anyio.CancelScope(shield=True):
                for runner in reversed(list(self.runners)):
                    await runner.stop()
        finally:
            # Runners are left only if asyncio is cancelling every task as its loop closes.
            for runner in list(self.runners):
                runner.dismiss()
            self._pass_scope = None
            self._settled = True
            self._changed.notify()


class _Runner:
    """Runs a child again and again, whenever it is neither held nor closed.

    Other tasks only change its state, synchronously, and its own task acts on that. So they can be
    cancelled, even by `Task.cancel()`, without leaving anything half done.

    The end comes in two steps, so that a supervisor can fail all its handles at once and still stop
    its children in order: `close` tells the child, and `dismiss` ends the task.
    """

    def __init__(self, child: Child[Any], name: str, restart: Restart, coordinator: _Coordinator) -> None:
        self.child = child
        self.name = name
        self.restart = restart
        self.handle: Any = None
        self.history = History()
        self.budget = coordinator.budget if child.budget is None else Budget(*child.budget)
        self.runs = 0
        self.held = coordinator.suspended
        self.not_before = -math.inf
        self.has_started = False
        self.ready = False
        self.reason: ActorStopped | None = None
        self._coordinator = coordinator
        self._changed = Signal()
        self._run_scope: anyio.CancelScope | None = None
        self._incarnation: Incarnation | None = None
        self._start_failure: Exception | None = None
        self._dismissed = False
        self._finished = False
        self._task = coordinator.group.create_task(self._main(), name=name, context=coordinator.context)

    @property
    def in_run(self) -> bool:
        return self._run_scope is not None

    def status(self) -> ChildStatus:
        state: State = "starting"
        if self.reason is not None:
            state = "stopped" if self._finished else "stopping"
        elif self.has_started:
            state = "running" if self.ready and not self.held else "restarting"
        return self.child.describe(ChildStatus(self.name, state, restarts=max(self.runs - 1, 0)))

    async def wait_first_start(self) -> None:
        while not (self.has_started or self._finished):
            await self._changed.wait()
        if not self.has_started:
            assert self.reason is not None
            raise self._start_failure or afresh(self.reason)

    async def pause(self) -> None:
        """End the run of a held child."""
        if self._run_scope is not None:
            self._run_scope.cancel()
        while self.in_run:
            await self._changed.wait()

    async def resume(self) -> None:
        """Release a paused child, and wait until it is ready or never will be."""
        await checkpoint_if_cancelled()
        self.held = False
        self._changed.notify()
        while not (self.ready or self.reason):
            await self._changed.wait()

    def close(self, cause: BaseException | None = None) -> None:
        if self.reason is not None:
            return
        self.reason = caused_by(cause, ActorStopped(f"{self.name} has stopped"))
        self._changed.notify()
        try:
            self.child.closed(self.reason)
        except Exception as error:
            log.error("child failed to close", child=self.name, exc_info=error)

    def dismiss(self, cause: BaseException | None = None) -> None:
        self.close(cause)
        self._dismissed = True
        self._changed.notify()
        if self._run_scope is not None:
            self._run_scope.cancel()
        elif not self.runs:
            self._task.cancel()  # It may still be entering the lifespan.

    async def stop(self) -> None:
        self.dismiss()
        while not self._finished:
            await self._changed.wait()

    async def _main(self) -> None:
        try:
            # Entering the lifespan can be cancelled, and nothing after it. A scope cannot end while
            # the lifespan's own are open inside it, so this one stays, and becomes a shield.
            with anyio.CancelScope() as scope:
                async with self.child.lifespan():
                    scope.shield = True
                    try:
                        while await self._wait_until_due():
                            await self._run_once()
                    except BaseException as error:
                        self.close(error)
                        raise
        except BaseException as error:
            # Not even a cancellation may get past here, since it would take the siblings with it.
            if not (self._dismissed and isinstance(error, anyio.get_cancelled_exc_class())):
                crash = as_crash(error)
                if self.has_started or self._dismissed:
                    log.error("child's lifespan failed", child=self.name, exc_info=crash)
                else:
                    self._start_failure = crash
                self.close(crash)
        finally:
            self.close()
            self._finished = True
            self._changed.notify()
            del self._coordinator.runners[self]
            if self._coordinator.by_handle.get(id(self.handle)) is self:
                del self._coordinator.by_handle[id(self.handle)]

    async def _wait_until_due(self) -> bool:
        await checkpoint()  # A child that crashes without ever awaiting must not starve the loop.
        while not self._dismissed:
            due = math.inf if self.held or self.reason else self.not_before
            if due <= anyio.current_time():
                return True
            with anyio.CancelScope(deadline=due):
                await self._changed.wait()
        return False

    async def _run_once(self) -> None:
        incarnation = Incarnation(self.runs, self.status, self._started, self._restarts_left)
        self._incarnation = incarnation
        scope = self._run_scope = anyio.CancelScope()
        self.runs += 1
        crash = None
        try:
            with scope:
                await self.child.run(incarnation)
        except BaseException as error:
            if not isinstance(error, Exception):
                await checkpoint_if_cancelled()  # The lifespan's own scope may be unwinding.
            crash = as_crash(error)
        finally:
            started, self.ready = self.ready, False
            self._run_scope = self._incarnation = None
            self._changed.notify()

        if scope.cancel_called or self.reason:
            if crash is not None:
                log.error("child failed while stopping", child=self.name, exc_info=crash)
            return
        if crash is None and not started:
            crash = RuntimeError(f"{self.name} returned without calling incarnation.started()")
        if self.has_started:
            self._coordinator.exited(self, crash, started=started, refund=incarnation._refunded)
        else:
            self._start_failure = crash
            self.dismiss(crash)

    def _started(self, incarnation: Incarnation) -> None:
        if incarnation is not self._incarnation or self.reason:
            return
        if not self.has_started:
            self.handle = self.child.handle
        self.ready = self.has_started = True
        self._changed.notify()

    def _restarts_left(self) -> int:
        return self.budget.left(anyio.current_time())
