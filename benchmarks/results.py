"""What a run measured, kept as one file for each workload, and what follows from it."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median, stdev

import msgspec

from benchmarks.harness import PEAK_MEMORY, Figures, Goal

FOLDER = Path(__file__).parent / "measured"
_STUDENT_T = [12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23]
"""For a two-sided interval of 95%, from one degree of freedom up."""


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Verdict:
    rival: str | None
    """The hardest of those that the goal names."""
    estimate: Estimate
    met: bool
    certain: bool
    """Whether the whole interval lies on the same side of the goal."""


class Result(msgspec.Struct):
    conditions: str
    runs: dict[str, list[Figures]]
    """Each contender's figures, by round. The first contender is the subject."""

    @classmethod
    def load(cls, workload: str) -> "Result | None":
        path = FOLDER / f"{workload}.json"
        return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else None

    def save(self, workload: str) -> None:
        FOLDER.mkdir(exist_ok=True)
        (FOLDER / f"{workload}.json").write_bytes(msgspec.json.encode(self) + b"\n")

    @property
    def subject(self) -> str:
        return next(iter(self.runs))

    def values(self, contender: str, figure: str) -> list[float]:
        return [figures[figure] for figures in self.runs.get(contender, []) if figure in figures]

    def typical(self, figure: str) -> dict[str, float]:
        """Of each contender that has this figure."""
        summarize = max if figure == PEAK_MEMORY else median
        return {name: summarize(values) for name in self.runs if (values := self.values(name, figure))}

    def ratio(self, rival: str, figure: str) -> Estimate | None:
        """The subject's figure over the rival's, round by round."""
        pairs = zip(self.values(self.subject, figure), self.values(rival, figure), strict=False)
        return geometric_mean([ours / theirs for ours, theirs in pairs if theirs])

    def judge(self, goal: Goal) -> Verdict | None:
        estimates: dict[str | None, Estimate | None] = {
            rival: self.ratio(rival, goal.figure) for rival in goal.against
        } or {None: geometric_mean(self.values(self.subject, goal.figure))}
        measured = [(rival, estimate) for rival, estimate in estimates.items() if estimate]
        if len(measured) < len(estimates):
            return None
        rival, estimate = (max if goal.at_least is None else min)(measured, key=lambda pair: pair[1].value)

        def meets(value: float) -> bool:
            return (goal.at_least or 0) <= value <= (goal.at_most or math.inf)

        ends = {meets(end) for end in estimate.interval or ()}
        return Verdict(rival, estimate, meets(estimate.value), certain=len(ends) == 1)


def geometric_mean(values: list[float]) -> Estimate | None:
    """With its 95% confidence interval, by Student's t on the logarithms."""
    if not values or min(values) <= 0:
        return None
    logarithms = [math.log(value) for value in values]
    mean, freedom = fmean(logarithms), len(values) - 1
    if not freedom:
        return Estimate(values[0])
    t = _STUDENT_T[freedom - 1] if freedom <= len(_STUDENT_T) else 1.96 + 2.7 / freedom
    margin = t * stdev(logarithms) / math.sqrt(len(values))
    return Estimate(math.exp(mean), (math.exp(mean - margin), math.exp(mean + margin)))


def number(value: float) -> str:
    """To three significant digits, or whole."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
