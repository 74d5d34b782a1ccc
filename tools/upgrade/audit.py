"""Puts a candidate through every check. One that cannot be made is noted, and the rest go on."""

import platform
import shlex
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tools.upgrade import changes, defects, pin, snapshot
from tools.upgrade.commands import UpgradeError
from tools.upgrade.prefix import Prefix, download_headers, pinned_prefix
from tools.upgrade.results import KINDS, Results
from tools.upgrade.snapshot import Snapshot
from tools.upgrade.trial import OWN_TESTS, Trial
from tools.upgrade.uses import Uses


@dataclass
class Audit:
    candidate: str
    old: Snapshot
    built: bool
    build_log: str
    new: Snapshot | None = None
    differences: list[changes.Change] = field(default_factory=list)
    results: Results | None = None
    findings: list[defects.Finding] = field(default_factory=list)
    stale_mentions: list[str] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)
    """Each with its reason."""

    @property
    def passed(self) -> bool:
        return bool(self.new and self.results and self.results.succeeded)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except UpgradeError as error:
            self.not_run[what] = str(error).strip()
        except Exception as error:  # A header can hold what our reader has never seen.
            traceback.print_exc()
            self.not_run[what] = f"a fault in tools/upgrade: {error!r}"


def conduct(root: Path, trial: Trial, candidate: str | Prefix, test_arguments: Sequence[str]) -> Audit:
    """A candidate pin leaves the trial's tree with that pin and its snapshot, for `adopt`."""
    if isinstance(candidate, Prefix):
        name, variable = str(candidate.path), f"llama_ROOT={candidate.path}"
    else:
        pin.move(trial.tree, candidate)
        name, variable = f"{pin.PACKAGE} {candidate}", f"PIN={candidate}"
    prefix = candidate if isinstance(candidate, Prefix) else pinned_prefix(trial.tree)
    audit = Audit(name, snapshot.load(root / snapshot.FILE), *trial.build(variable))

    with audit.attempt("The comparison of the API"):
        if isinstance(candidate, str) and not prefix.has_headers:
            prefix = download_headers(candidate, trial.folder / "source")
        _compare(audit, prefix, Uses(root))
    if isinstance(candidate, str):
        audit.stale_mentions = pin.disagreements(trial.tree)
        if audit.new and audit.new.defaults is not None:
            snapshot.save(snapshot.take(prefix, Uses(root)), trial.tree / snapshot.FILE)
    with audit.attempt("The probes of defects"):
        python = trial.python if audit.built else Path(sys.executable)
        audit.findings = defects.examine(prefix, trial.tree, python, trial.folder / "probes")
    if audit.built:
        audit.results = trial.test(prefix.path, test_arguments)
    audit.not_run |= _omissions(audit.results, test_arguments)
    return audit


def adopt(root: Path, new_pin: str, new_snapshot: Path) -> None:
    """Moves the pin. A release that could not be run leaves the old snapshot, whose test then fails."""
    snapshot.save(snapshot.load(new_snapshot), root / snapshot.FILE)
    pin.move(root, new_pin)


def _compare(audit: Audit, prefix: Prefix, uses: Uses) -> None:
    audit.new = snapshot.from_headers(prefix, uses, also=audit.old.declarations)
    with audit.attempt("The comparison of default values"):
        audit.new = snapshot.with_defaults(audit.new, prefix, uses)
    audit.differences = changes.compare(audit.old, audit.new, uses)


def _omissions(results: Results | None, test_arguments: Sequence[str]) -> dict[str, str]:
    omitted = {}
    if results is None:
        omitted[f"All tests ({', '.join(KINDS)})"] = "the build failed"
    else:
        if test_arguments:
            omitted["Tests outside the selection"] = f"pytest was given {shlex.join(test_arguments)}"
        omitted |= {
            f"Models of the kind {kind}": "no test ran one" for kind in KINDS if not results.counts(kind)
        }
        for outcome in ("deselected", "skipped", "not reached"):
            if tests := results.named(outcome):
                files = sorted({test.partition("::")[0] for test in tests})
                omitted[f"Tests that were {outcome} ({len(tests)})"] = " ".join(files)
        omitted[OWN_TESTS] = "they hold the library to the pin, as this report does"
    return omitted | {
        "Ray clusters, benchmarks and long soak runs": "see make test-ray, make bench and make soak",
        "Other platforms and devices": f"this was one {platform.system()} {platform.machine()} machine",
    }
