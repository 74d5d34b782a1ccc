"""Try another llama.cpp in a copy of the working tree, and write a report.

The exit status is 0 if it builds and the tests pass, 1 if not, and 2 if there is no report.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from tools.upgrade import audit, pin, report, snapshot
from tools.upgrade.commands import UpgradeError
from tools.upgrade.prefix import Prefix, pinned_prefix
from tools.upgrade.trial import Trial
from tools.upgrade.uses import Uses

FOLDER = Path("build/upgrade")


def main(root: Path, arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.upgrade", description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument(
        "to", nargs="?", metavar="TO", help=f"a release of {pin.PACKAGE}, or an installed prefix"
    )
    choice.add_argument(
        "--snapshot", action="store_true", help="only write the pinned library's snapshot again"
    )
    parser.add_argument("--apply", action="store_true", help="then move the pin, whatever the outcome")
    parser.add_argument(
        "--pytest", nargs=argparse.REMAINDER, default=[], help="pass all that follows to pytest"
    )
    options = parser.parse_args(arguments)
    try:
        return (
            _write_snapshot(root)
            if options.snapshot
            else _try(root, options.to, options.apply, options.pytest)
        )
    except UpgradeError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _write_snapshot(root: Path) -> int:
    prefix = pinned_prefix(root)
    if not prefix.has_headers:
        raise UpgradeError("the pinned llama.cpp is not compiled yet: run make install, without llama_ROOT")
    snapshot.save(snapshot.take(prefix, Uses(root)), root / snapshot.FILE)
    print(f"Wrote {snapshot.FILE}")
    return 0


def _try(root: Path, to: str, apply: bool, test_arguments: Sequence[str]) -> int:
    candidate = to if pin.VERSION.fullmatch(to) else _prefix(to)
    if apply and isinstance(candidate, Prefix):
        raise UpgradeError(f"--apply needs a release of {pin.PACKAGE}: a prefix cannot be pinned")
    trial = Trial(root, root / FOLDER)
    outcome = audit.conduct(root, trial, candidate, test_arguments)
    (trial.folder / "report.md").write_text(report.render(outcome), encoding="utf-8")
    print(f"{report.summary(outcome)}\nThe report is {FOLDER / 'report.md'}")
    if apply:
        audit.adopt(root, to, trial.tree / snapshot.FILE)
        print(f"The pin is now {to}")
    return 0 if outcome.passed else 1


def _prefix(name: str) -> Prefix:
    prefix = Prefix(Path(name).expanduser().resolve())
    if not prefix.has_headers:
        raise UpgradeError(
            f"{name!r} is neither a release of {pin.PACKAGE} nor a prefix with include/llama.h"
        )
    if odd := re.search(r"[^\w/.+@~-]", str(prefix.path)):
        raise UpgradeError(f"make cannot use a path that has {odd[0]!r} in it: move or copy {prefix.path}")
    return prefix


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parents[2], sys.argv[1:]))
