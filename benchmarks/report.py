"""Tables of results: one workload's in full, and the summary of all in docs/performance.md."""

from collections.abc import Iterable, Sequence
from inspect import getdoc
from pathlib import Path

from benchmarks import chart
from benchmarks.harness import PEAK_MEMORY, Goal, Workload
from benchmarks.peers import SERVER
from benchmarks.results import Estimate, Result, number

PAGE = Path(__file__).parents[1] / "docs/performance.md"
_TIMES, _DASH = "\N{MULTIPLICATION SIGN}", "\N{EN DASH}"
_BEGIN = "<!-- `make bench` writes from here -->\n"
_END = "<!-- to here. -->\n"


def publish(workloads: Iterable[Workload], page: Path = PAGE) -> None:
    """From the latest result of each workload. The rest of the page stays as it is."""
    measured = saved(workloads)
    picture = page.with_suffix(".svg")
    panels = [
        chart.Panel(_title(workload), workload.goals[0].figure, result)
        for workload, result in measured
        if workload.goals and len(result.runs) > 2
    ]
    picture.write_text(chart.draw(panels))
    text = f"{summary(measured)}\n\n![Each contender's median in the main workloads]({picture.name})"
    before, _, rest = page.read_text().partition(_BEGIN)
    page.write_text(f"{before}{_BEGIN}\n{text}\n\n{_END}{rest.partition(_END)[2]}")


def saved(workloads: Iterable[Workload]) -> list[tuple[Workload, Result]]:
    return [(workload, result) for workload in workloads if (result := Result.load(workload.name))]


def summary(measured: Sequence[tuple[Workload, Result]]) -> str:
    """A row for each figure that has a goal. A goal is shown only where it is missed."""
    rows = []
    for workload, result in measured:
        title = _title(workload)
        for figure in dict.fromkeys(goal.figure for goal in workload.goals):
            cells: list[list[str]] = [[], [], []]
            for goal in workload.goals:
                if goal.figure == figure and (verdict := result.judge(goal)):
                    rival = verdict.rival or ""
                    text = _with_interval(verdict.estimate, _TIMES if rival else "")
                    text = text if verdict.met else f"**{text}**, for {_bounds(goal)}"
                    if rival.startswith(SERVER):
                        cells[rival != SERVER].append(text)
                    else:
                        cells[2].append(f"{rival}: {text}" if rival else text)
            rows.append([title, figure, *map("; ".join, cells)])
            title = ""
    heads = ["Workload", "Figure", "÷ llama-server's defaults", "÷ its best settings", "÷ another, or itself"]
    return table(heads, rows)


def goals(workload: Workload, result: Result) -> str:
    rows = [[goal.figure, *_judged(goal, result)] for goal in workload.goals]
    return table(["Figure", "Against", "Goal", "Measured", "Met"], rows)


def section(workload: Workload, result: Result) -> str:
    figures = list(dict.fromkeys(figure for runs in result.runs.values() for figure in runs[0]))
    rows = []
    for figure in sorted(figures, key=lambda figure: figure == PEAK_MEMORY):
        for place, (contender, value) in enumerate(result.typical(figure).items()):
            rows.append(
                ["" if place else figure, contender, number(value), *_compared(result, contender, figure)]
            )
    parts = [
        f"## {_title(workload)}",
        (getdoc(workload.contenders) or "").partition("\n\n")[2],
        table(["Figure", "Contender", "Value", f"{result.subject} ÷ this", "Rounds"], rows),
        goals(workload, result) if workload.goals else "",
        f"`{workload.name}`: {result.conditions}.",
    ]
    return "\n\n".join(filter(None, parts))


def _title(workload: Workload) -> str:
    return (getdoc(workload.contenders) or workload.name).splitlines()[0].removesuffix(".")


def _compared(result: Result, contender: str, figure: str) -> list[str]:
    ratio = None if contender == result.subject else result.ratio(contender, figure)
    return [_with_interval(ratio, _TIMES) if ratio else "", str(len(result.values(contender, figure)))]


def _judged(goal: Goal, result: Result) -> list[str]:
    if (verdict := result.judge(goal)) is None:
        return ["; ".join(goal.against), _bounds(goal), "not measured", ""]
    rival = f"the best peer: {verdict.rival}" if len(goal.against) > 1 else verdict.rival or ""
    doubt = ", within the noise" if verdict.estimate.interval else ", in one round"
    met = ("yes" if verdict.met else "**no**") + ("" if verdict.certain else doubt)
    return [rival, _bounds(goal), _with_interval(verdict.estimate, _TIMES if rival else ""), met]


def _bounds(goal: Goal) -> str:
    unit = _TIMES if goal.against else ""
    return " and ".join(
        f"{words} 1/{1 / bound:g}" if _reads_better_inverted(bound, unit) else f"{words} {bound:g}{unit}"
        for words, bound in [("at least", goal.at_least), ("at most", goal.at_most)]
        if bound is not None
    )


def _with_interval(estimate: Estimate, unit: str) -> str:
    inverted = _reads_better_inverted(estimate.value, unit)
    middle, *ends = (
        f"1/{number(1 / value)}" if inverted else number(value)
        for value in (estimate.value, *(estimate.interval or ()))
    )
    return middle + ("" if inverted else unit) + (f" ({_DASH.join(ends)})" if ends else "")


def _reads_better_inverted(value: float, unit: str) -> bool:
    return bool(unit) and value < 0.2


def table(heads: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"|{'|'.join(row)}|" for row in [heads, ["---"] * len(heads), *rows])
