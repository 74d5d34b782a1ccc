"""A snapshot of a supervision tree, and how it prints."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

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
