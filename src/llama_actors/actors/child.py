"""The contract between a supervisor and whatever it runs, and the snapshot that describes a child."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Generic, Literal, Protocol, TypeAlias, TypeVar

from llama_actors.errors import ActorStopped

State: TypeAlias = Literal["starting", "running", "restarting", "stopping", "stopped"]

_MOST_CHILDREN_SHOWN = 12
_LONGEST_NAME_SHOWN = 60


@dataclass(frozen=True, slots=True)
class ChildStatus:
    """A snapshot of one actor and of all that it supervises. `print` draws it as a tree."""

    name: str
    state: State
    """It is "starting" only until it has first been ready, and "restarting" between later runs."""
    restarts: int
    """Runs begun after the first, whatever the reason, and whether or not they were refunded."""
    mailbox: int = 0
    """Messages or requests that are waiting their turn."""
    children: tuple["ChildStatus", ...] = field(default=(), repr=False)
    """In the order they were started."""

    def __str__(self) -> str:
        return "\n".join(_lines(self))


def _lines(status: ChildStatus) -> Iterator[str]:
    yield f"{_escaped(status.name)}: {status.state}, restarts {status.restarts}, mailbox {status.mailbox}"
    children = status.children
    ranking = sorted(range(len(children)), key=lambda place: _severity(children[place]), reverse=True)
    branches = [list(_lines(children[place])) for place in sorted(ranking[:_MOST_CHILDREN_SHOWN])]
    if hidden := [children[place] for place in ranking[_MOST_CHILDREN_SHOWN:]]:
        branches.append([_summary(hidden)])
    for number, (first, *rest) in enumerate(branches, 1):
        fork, trunk = ("└─ ", "   ") if number == len(branches) else ("├─ ", "│  ")
        yield fork + first
        yield from (trunk + line for line in rest)


def _severity(status: ChildStatus) -> tuple[bool, int, int]:
    """Of many children, those are shown that are in trouble, or that supervise one that is."""
    return max(
        [(status.state != "running", status.restarts, status.mailbox), *map(_severity, status.children)]
    )


def _summary(hidden: Sequence[ChildStatus]) -> str:
    states = Counter(status.state for status in hidden)
    return (
        f"and {len(hidden):,} more: {', '.join(f'{count:,} {state}' for state, count in states.items())}, "
        f"restarts {sum(status.restarts for status in hidden)}, "
        f"mailbox {sum(status.mailbox for status in hidden)}"
    )


def _escaped(name: str) -> str:
    """A name can be a user's text, which must not forge a line or reach a terminal as a command."""
    shown = name[:_LONGEST_NAME_SHOWN]
    return (shown if re.fullmatch(r"[\w.-]+", shown) else repr(shown)) + "..." * (shown != name)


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
