'''What a workload is. Any module in this package may define some, and `make bench` finds them.

    @workload("sorting", seconds=10, goals=[Goal("sorts/s", against=["theirs"], at_least=2)])
    def sorting(setup: Setup) -> Contenders:
        """Its title in docs/performance.md

        What is measured, which is printed above its table.
        """
        return {"ours": measuring(open_ours(setup), rate), "theirs": nullcontext(their_rate)}

    async def rate(ours: Ours, number: int) -> Figures:
        ...
        return {"sorts/s": count / seconds}

A contender is an asynchronous context manager, not yet entered, that yields a `Round`. Each is entered once,
under asyncio, in a process of its own, which calls the workload's function again to get it. So that function
should do no real work. The contenders then take turns, and the harness adds `PEAK_MEMORY` to their figures.
The first is the subject: every ratio is its figure over another's in the same round.
'''

import random
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import TypeAlias, TypeVar

Subject = TypeVar("Subject")
Figures: TypeAlias = Mapping[str, float]
"""By name, with the unit: "tokens/s", or "first token, s"."""
Round: TypeAlias = Callable[[int], Awaitable[Figures]]
"""Takes the round's number, from which it makes the same input as its rivals."""
Contender: TypeAlias = AbstractAsyncContextManager[Round]
Contenders: TypeAlias = Mapping[str, Contender]

PEAK_MEMORY = "peak memory, MB"
"""Of the contender's process and its children, unless the contender gives a figure by this name itself."""

_LEADING_MODULES = [
    "generation",
    "depth",
    "speculation",
    "images",
    "sessions",
    "fleet",
    "typed",
    "embeddings",
    "responsiveness",
]
_WORDS = (
    "river stone market window garden letter winter engine doctor forest bridge silver morning island "
    "teacher kitchen planet animal story village yellow quiet open small early follow carry build watch"
)


@dataclass(frozen=True)
class Setup:
    model: Path
    threads: int
    server_trials: Sequence[str] = ()
    """Flags to try llama-server with, beside those that a workload names."""


@dataclass(frozen=True)
class Goal:
    """A bound on the subject's ratio to each contender in `against`, or without any, on its own figure."""

    figure: str
    against: Sequence[str] = ()
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    contenders: Callable[[Setup], Contenders]
    seconds: float
    goals: Sequence[Goal]
    most_rounds: Mapping[str, int]


def workload(
    name: str, *, seconds: float, goals: Sequence[Goal] = (), most_rounds: Mapping[str, int] | None = None
) -> Callable[[Callable[[Setup], Contenders]], Workload]:
    """It gets three rounds, then as many more as fit in `seconds`. `most_rounds` lets slow contenders off."""
    return partial(Workload, name, seconds=seconds, goals=goals, most_rounds=most_rounds or {})


def discover() -> dict[str, Workload]:
    """In the order of the report, where those with goals come first."""
    modules = [module.name for module in iter_modules([str(Path(__file__).parent)])]
    found = [
        value
        for module in sorted(modules, key=[*_LEADING_MODULES, *modules].index)
        for value in vars(import_module(f"{__package__}.{module}")).values()
        if isinstance(value, Workload)
    ]
    return {each.name: each for each in sorted(found, key=lambda each: not each.goals)}


@asynccontextmanager
async def measuring(
    opening: AbstractAsyncContextManager[Subject], measure: Callable[[Subject, int], Awaitable[Figures]]
) -> AsyncIterator[Round]:
    """The usual contender: open something, and measure it in each round."""
    async with opening as subject:
        yield partial(measure, subject)


def filler(tokens: int, seed: object) -> str:
    """Common words, a token each, that share no prefix with another seed's."""
    return " ".join(random.Random(str(seed)).choices(_WORDS.split(), k=tokens))
