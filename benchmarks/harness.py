"""Runs contestants in turn, and reports paired ratios."""

import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median

Figures = Mapping[str, float]
Contestant = Callable[[int], Awaitable[Figures]]
"""Takes the round's number, from which it makes the same input as its rivals."""

_WORDS = (
    "river stone market window garden letter winter engine doctor forest bridge silver morning island "
    "teacher kitchen planet animal story village yellow quiet open small early follow carry build watch"
)


@dataclass(frozen=True)
class Setup:
    model: Path
    threads: int
    rounds: int


async def compare(contestants: Mapping[str, Contestant], rounds: int) -> None:
    """The order turns round each time, so that drift in the machine falls on all alike.

    A ratio is the first contestant's figure over the other's in the same round.
    """
    results: dict[str, list[Figures]] = {name: [] for name in contestants}
    for number in range(rounds):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            results[name].append(await contestants[name](number))

    first = next(iter(contestants))
    print(f"| Figure | Contestant | Median | {first} ÷ this: median (range of {rounds}) |\n|---|---|---|---|")
    for figure in results[first][0]:
        for name, runs in results.items():
            ratios = [
                ours[figure] / run[figure]
                for ours, run in zip(results[first], runs, strict=True)
                if run[figure]
            ]
            ratio = (
                f"{median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
                if ratios and name != first
                else ""
            )
            print(f"| {figure} | {name} | {median(run[figure] for run in runs):.4g} | {ratio} |", flush=True)


def filler(tokens: int, seed: object) -> str:
    """Common words, a token each, that share no prefix with another seed's."""
    return " ".join(random.Random(str(seed)).choices(_WORDS.split(), k=tokens))
