"""A test run's outcomes for each kind of model, read from the journal that `kinds` writes."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

KINDS = ("dense", "sliding window", "hybrid", "MTP", "separate drafter", "embedding")
OTHER = "none, or in another process"
_OUTCOMES = ("not reached", "deselected", "passed", "skipped", "failed")
"""A later one overrules an earlier one, as when a test passes and its clean-up fails."""


@dataclass(frozen=True)
class Results:
    succeeded: bool
    """By pytest's own exit status."""
    log: str
    outcomes: dict[str, str]
    kinds: dict[str, set[str]]

    def named(self, outcome: str) -> list[str]:
        return sorted(test for test, its in self.outcomes.items() if its == outcome)

    def counts(self, kind: str) -> Counter[str]:
        """A test counts under each kind that it ran."""
        return Counter(
            outcome for test, outcome in self.outcomes.items() if kind in self.kinds.get(test, {OTHER})
        )


def read(journal: Path, succeeded: bool, log: str) -> Results:
    outcomes: dict[str, str] = {}
    kinds: defaultdict[str, set[str]] = defaultdict(set)
    for line in journal.read_text().splitlines() if journal.exists() else ():
        test, fact, value = json.loads(line)
        if fact == "kind":
            kinds[test].add(value)
        else:
            outcomes[test] = max(value, outcomes.get(test, value), key=_OUTCOMES.index)
    return Results(succeeded, log, outcomes, dict(kinds))
