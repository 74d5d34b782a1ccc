"""An audit, as Markdown. Text from elsewhere is set as code, where it cannot link to or notify anyone."""

import re
from collections.abc import Iterable, Iterator, Sequence

from tools.upgrade.audit import Audit
from tools.upgrade.changes import Change
from tools.upgrade.results import KINDS, OTHER, Results
from tools.upgrade.snapshot import Snapshot

_MOST_SITES = 6
_MOST_FAILURES = 30
_MOST_LOG_LINES = 25
_MOST_CHARACTERS = 400
"""In one piece of code, or one line of a log."""


def render(audit: Audit) -> str:
    blocks = [
        f"# Trial of {_code(audit.candidate)}",
        f"**{summary(audit)}**",
        _table(
            ["", "Pin", "llama.cpp", "Commit"],
            [["Now", *_identity(audit.old)], ["Tried", *_identity(audit.new)]],
        ),
        *(() if audit.built else ("## Build", _excerpt(audit.build_log))),
        *_api(audit),
        *(_tests(audit.results) if audit.results else ()),
        *_defects(audit),
        *_mentions(audit.stale_mentions),
        "## Not run",
        _table(["What", "Why"], [[what, _code(reason)] for what, reason in audit.not_run.items()]),
    ]
    return "\n\n".join(blocks) + "\n"


def summary(audit: Audit) -> str:
    if audit.results is None:
        outcome = "The build failed."
    elif audit.results.succeeded:
        outcome = f"It builds, and the tests that ran passed ({len(audit.results.named('passed'))})."
    else:
        outcome = f"It builds, but the test run failed (failures: {len(audit.results.named('failed'))})."
    if audit.new is None:
        return f"{outcome} The API could not be compared."
    silent = sum(change.silent for change in audit.differences)
    changes = f"API changes: {len(audit.differences)}, of which the compiler might miss {silent}."
    caveat = " Default values could not be compared." if audit.new.defaults is None else ""
    return f"{outcome} {changes}{caveat}"


def _identity(snapshot: Snapshot | None) -> list[str]:
    return (
        [_code(value) for value in (snapshot.pin, snapshot.version, snapshot.commit)]
        if snapshot
        else [""] * 3
    )


def _api(audit: Audit) -> Iterator[str]:
    if audit.new is None:
        return
    yield "## API"
    compared = "without default values" if audit.new.defaults is None else "and the library's default values"
    yield f"Compared: {len(audit.old.declarations)} declarations from the headers, {compared}."
    for title, silent in (
        ("Changes that the compiler might miss", True),
        ("Changes that stop the build", False),
    ):
        if rows := [_row(change) for change in audit.differences if change.silent == silent]:
            yield f"### {title}"
            yield _table(["Name", "Change", "Now", "Tried", "Our call sites"], rows)


def _row(change: Change) -> list[str]:
    sites = [_code(str(site)) for site in sorted(change.sites)]
    if len(sites) > _MOST_SITES:
        sites[_MOST_SITES:] = [f"and {len(sites) - _MOST_SITES} more"]
    return [_code(change.name), change.what, _code(change.before), _code(change.after), " ".join(sites)]


def _tests(results: Results) -> Iterator[str]:
    yield "## Tests"
    yield "A test counts under each kind of model that it was seen to run."
    counts = {kind: results.counts(kind) for kind in (*KINDS, OTHER)}
    rows = [[kind, str(count["passed"]), str(count["failed"])] for kind, count in counts.items()]
    yield _table(["Kind", "Passed", "Failed"], rows)
    if failures := results.named("failed")[:_MOST_FAILURES]:
        rows = [[_code(test), ", ".join(sorted(results.kinds.get(test, ())))] for test in failures]
        yield _table([f"Failed (at most {_MOST_FAILURES} are listed)", "Kinds"], rows)
    if not results.succeeded:
        yield _fenced(results.log.splitlines()[-_MOST_LOG_LINES:])


def _defects(audit: Audit) -> Iterator[str]:
    if audit.findings:
        yield "## Defects that we work around"
        rows = [
            [each.defect.summary, f"**{each.verdict}**", _code(each.evidence), _code(each.defect.workaround)]
            for each in audit.findings
        ]
        yield _table(["Defect", "State", "Evidence", "Work-around"], rows)


def _mentions(mentions: Sequence[str]) -> Iterator[str]:
    if mentions:
        yield "## Mentions of another version"
        yield "These are prose, so they need a person. The pin's test fails until they agree."
        yield "\n".join(f"- {_code(mention)}" for mention in mentions)


def _excerpt(log: str) -> str:
    """From the first error on, because pip and make bury it under their own."""
    lines = [line for line in log.splitlines() if line.strip()]
    errors = (
        index for index, line in enumerate(lines) if re.search(r"CMake Error|:\d+: (fatal )?error", line)
    )
    return _fenced(lines[next(errors, -_MOST_LOG_LINES) :][:_MOST_LOG_LINES])


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _code(text: str | None) -> str:
    if not text:
        return ""
    text = _shortened(" ".join(text.split()))
    ticks = _longer_ticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _fenced(lines: Iterable[str]) -> str:
    text = "\n".join(map(_shortened, lines))
    ticks = _longer_ticks(text, 3)
    return f"{ticks}text\n{text}\n{ticks}"


def _longer_ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"
