"""A pytest plugin that notes which kinds of model each test runs, by watching the extension.

So no test has to declare its kind, and none can declare a wrong one. It cannot see into child processes.
Each fact is appended to the journal at once, so that a test that aborts its process is still counted.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

from llama_actors import _native


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--journal", type=Path, required=True, help="where to note each test's kinds and outcome"
    )


def pytest_configure(config: pytest.Config) -> None:
    journal = Journal(config.getoption("journal"))
    config.pluginmanager.register(journal)
    _watch(journal.note_kind)


class Journal:
    def __init__(self, file: Path) -> None:
        self._file = file.resolve()
        self._test: str | None = None
        self._noted: set[tuple[str, ...]] = set()

    def note_kind(self, kind: str) -> None:
        if self._test:
            self._note(self._test, "kind", kind)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._note(item.nodeid, "outcome", "not reached")

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        for item in items:
            self._note(item.nodeid, "outcome", "deselected")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._note(report.nodeid, "outcome", report.outcome)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._test = nodeid

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._note(report.nodeid, "outcome", report.outcome)

    def _note(self, *fact: str) -> None:
        if fact not in self._noted:
            self._noted.add(fact)
            with self._file.open("a") as file:
                file.write(json.dumps(fact) + "\n")


def _watch(note: Callable[[str], None]) -> None:
    kinds: dict[int, str] = {}  # By identity: a reference would keep a context alive.

    def open_context(
        original: Callable[..., None],
        self: _native.Context,
        model: _native.Model,
        parameters: Any,
        head: Any = None,
    ) -> None:
        speculation = None if head is None else "MTP" if head is model else "separate drafter"
        if speculation:
            note(speculation)  # Before the call, which is where a broken head fails.
        original(self, model, parameters, head)
        memory = "hybrid" if model.recurrent else "sliding window" if model.sliding_window else "dense"
        kinds[id(self)] = speculation or memory

    def run(original: Callable[..., Any], self: _native.Context, *arguments: Any, **options: Any) -> Any:
        note(kinds[id(self)])
        return original(self, *arguments, **options)

    def embed(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        note("embedding")
        return original(*arguments, **options)

    _wrap(_native.Context, "__init__", open_context)
    _wrap(_native.Context, "run", run)
    _wrap(_native.Embedder, "__init__", embed)
    _wrap(_native.Embedder, "embed", embed)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))
