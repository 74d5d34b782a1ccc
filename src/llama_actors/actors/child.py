"""The contract between a supervisor and whatever it runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from llama_actors.actors.status import ChildStatus
from llama_actors.errors import ActorStopped

Handle = TypeVar("Handle")


@dataclass(slots=True, eq=False)
class Incarnation:
    """One run of a child, and its way to report to the supervisor. `Child.run` is given one."""

    number: int
    """How many runs came before this one."""
    status: Callable[[], ChildStatus]
    """Takes the child's snapshot, during this run or at any time after it."""
    _on_started: Callable[["Incarnation"], None]
    _restarts_left: Callable[[], int]
    _refunded: int = 0

    @property
    def restarts_left(self) -> int:
        """How many more crashes the child's budget, or else its supervisor's, would allow right now.

        At 0, the next crash gives up unless it is refunded. The crash under way and any refund of this
        run are not counted until the run has ended.
        """
        return self._restarts_left()

    def started(self) -> None:
        """Report that the child is ready. Until then, any exit is a failed start."""
        self._on_started(self)

    def refund(self, restarts: int) -> None:
        """Give back this child's most recent restarts, counting the crash under way as the first.

        Call it before raising, when the fault was a request's and that request is now gone.
        """
        if restarts < 0:
            raise ValueError(f"restarts must be 0 or more, not {restarts}")
        self._refunded += restarts


class Child(ABC, Generic[Handle]):
    """What a supervisor runs. One object lives across restarts, and `run` is called for each.

    Subclass it for a task that needs no mailbox. With a `build` method, it can be its own `Spec`.

    Example:
        class Poller(Child[None]):
            handle = None

            def build(self) -> Child[None]:
                return self

            async def run(self, incarnation: Incarnation) -> None:
                incarnation.started()
                while True:
                    await poll()
    """

    handle: Handle
    """What `Supervisor.start` returns and `Supervisor.stop` takes. Read after the first start."""

    name: str = "child"
    """The name in logs, unless `Supervisor.start` is given another."""

    budget: tuple[int, float] | None = None
    """A `(max_restarts, period)` to spend instead of the supervisor's.

    When it is gone, only this child is given up.
    """

    @abstractmethod
    async def run(self, incarnation: Incarnation) -> None:
        """Start up, call `incarnation.started()`, and serve.

        Returning is a normal exit and raising is a crash. Cancellation means that it must stop; the
        supervisor waits for any clean-up that is shielded from it.
        """

    def lifespan(self) -> AbstractAsyncContextManager[None]:
        """Hold what outlives restarts, task groups and supervisors included.

        It is entered before the first run and left, uncancelled, after the last run and `closed`.
        It is never entered again, so if it fails in between, the child stops for good.
        """
        return nullcontext()

    def describe(self, status: ChildStatus) -> ChildStatus:
        """Add to the supervisor's snapshot what only the child knows, such as `mailbox` and `children`.

        It can be called at any time, even before the lifespan is entered.
        """
        return status

    def closed(self, reason: ActorStopped) -> None:
        """Fail whoever waits on the handle, because no run will ever serve them.

        Called exactly once, before a run in progress is cancelled. `reason.__cause__` is the
        failure behind it, or `None` after an orderly stop.
        """


class Spec(Protocol[Handle]):
    """A description of a child, which `Supervisor.start` takes any number of times."""

    def build(self) -> Child[Handle]:
        """Make the child. This is called once for each start, and not for restarts."""
