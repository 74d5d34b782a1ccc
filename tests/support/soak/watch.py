"""Watches the library from the side: its log, and the threads that touch its contexts."""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import pytest
import structlog

from llama_actors.llama.backend import LlamaContext

_FROM_ANY_THREAD = {"set_interrupted"}


class Watch:
    """It only notes a fault, because an exception here would be one more crash for the library to survive."""

    def __init__(self) -> None:
        self.in_flight: dict[int, str | None] = {}
        """Each round's session, by the round's number."""
        self.complaints = Counter[str]()
        """Warnings and errors, by event."""
        self.last_complaints: dict[str, dict[str, Any]] = {}
        self.faults: list[str] = []
        self._owners: WeakKeyDictionary[LlamaContext, threading.Thread] = WeakKeyDictionary()

    def hear(self, logger: object, level: str, line: dict[str, Any]) -> Any:
        event = line["event"]
        if event == "round started":
            if line["session"] and line["session"] in self.in_flight.values():
                self.faults.append("one owner: a session began a request before its last had ended")
            self.in_flight[line["round"]] = line["session"]
        elif event == "round ended":
            if self.in_flight.pop(line["round"], False) is False:
                self.faults.append(f"one ending: round {line['round']} had a second")
        elif level in ("warning", "error"):
            self.complaints[event] += 1
            self.last_complaints[event] = {key: str(value) for key, value in line.items()}
        raise structlog.DropEvent

    def guarded(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(context: LlamaContext, *arguments: Any, **keywords: Any) -> Any:
            thread = threading.current_thread()
            if self._owners.setdefault(context, thread) is not thread:
                self.faults.append(f"one owner: {thread.name} called {method.__name__} on another's context")
            return method(context, *arguments, **keywords)

        return wrapper


@contextmanager
def watching() -> Iterator[Watch]:
    watch = Watch()
    with pytest.MonkeyPatch.context() as patch:
        for name, method in inspect.getmembers(LlamaContext, callable):
            if not name.startswith("_") and name not in _FROM_ANY_THREAD:
                patch.setattr(LlamaContext, name, watch.guarded(method))
        structlog.configure(processors=[watch.hear])
        try:
            yield watch
        finally:
            structlog.reset_defaults()
