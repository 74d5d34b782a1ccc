"""One child's place in a supervisor, and the one task that runs all its incarnations."""

import math
from contextvars import Context
from typing import Any, Protocol

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from llama_actors.actors.child import Child, Incarnation
from llama_actors.actors.policy import Budget, Record, Restart
from llama_actors.actors.status import ChildStatus, State
from llama_actors.actors.tasks import Signal, as_crash
from llama_actors.errors import ActorStopped, afresh, caused_by
from llama_actors.log import Logger

log = Logger("llama_actors.actors")


class Owner(Protocol):
    def exited(self, slot: "Slot", crash: Exception | None, *, started: bool, refund: int) -> None:
        """A run ended unasked. Another follows, unless the slot is held or closed from here."""

    def budget_of(self, slot: "Slot") -> Budget:
        """The budget that this child's restarts are counted against."""

    def finished(self, slot: "Slot") -> None:
        """The slot's task is ending."""


class Slot:
    """Runs a child again and again, whenever it is neither held nor closed.

    Orders are synchronous changes of state, which the slot's own task carries out. So whoever gives
    one can be cancelled, even natively, without leaving anything half done.

    The end comes in two steps, so that a supervisor can fail all its handles at once and still stop
    its children in order: `close` tells the child, and `dismiss` lets the task go.
    """

    def __init__(self, child: Child[Any], name: str, restart: Restart, owner: Owner) -> None:
        self.child = child
        self.name = name
        self.restart = restart
        self.handle: Any = None
        self.record = Record()
        self.budget: Budget | None = None
        self.runs = 0
        self.held = False
        self.not_before = -math.inf
        self.has_started = False
        self.ready = False
        self.reason: ActorStopped | None = None
        self._owner = owner
        self._changed = Signal()
        self._run_scope: anyio.CancelScope | None = None
        self._incarnation: Incarnation | None = None
        self._start_failure: Exception | None = None
        self._dismissed = False
        self._finished = False

    @property
    def in_run(self) -> bool:
        return self._run_scope is not None

    @property
    def state(self) -> State:
        if self.reason is not None:
            return "stopped" if self._finished else "stopping"
        if not self.has_started:
            return "starting"
        return "running" if self.ready and not self.held else "restarting"

    def status(self) -> ChildStatus:
        return self.child.describe(ChildStatus(self.name, self.state, restarts=max(self.runs - 1, 0)))

    def spawn(self, group: TaskGroup, context: Context) -> None:
        self._task = group.create_task(self._live(), name=self.name, context=context)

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

    async def _live(self) -> None:
        try:
            # Entering the lifespan can be cancelled, and nothing after it. A scope cannot end while
            # the lifespan's own are open inside it, so this one stays, and becomes a shield.
            with anyio.CancelScope() as scope:
                async with self.child.lifespan():
                    scope.shield = True
                    try:
                        while await self._wait_turn():
                            await self._run_once()
                    except BaseException as error:
                        self.close(error)
                        raise
        except BaseException as error:
            # Not even a cancellation may get past here, since it would take the siblings with it.
            if not (self._dismissed and isinstance(error, anyio.get_cancelled_exc_class())):
                self._lifespan_failed(as_crash(error))
        finally:
            self.close()
            self._finished = True
            self._changed.notify()
            self._owner.finished(self)

    async def _wait_turn(self) -> bool:
        await checkpoint()  # A child that crashes without ever awaiting must not starve the loop.
        while not self._dismissed:
            due = math.inf if self.held or self.reason else self.not_before
            if due <= anyio.current_time():
                return True
            with anyio.CancelScope(deadline=due):
                await self._changed.wait()
        return False

    async def _run_once(self) -> None:
        incarnation = self._incarnation = Incarnation(
            self.runs, self._started, self.status, self._restarts_left
        )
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
            self._owner.exited(self, crash, started=started, refund=incarnation._refunded)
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
        return self._owner.budget_of(self).left(anyio.current_time())

    def _lifespan_failed(self, crash: Exception) -> None:
        if self.has_started or self._dismissed:
            log.error("child's lifespan failed", child=self.name, exc_info=crash)
        else:
            self._start_failure = crash
        self.close(crash)
