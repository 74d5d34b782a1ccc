"""Stands in for llama.cpp under an engine. It keeps no state, since no reply depends on any."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from llama_actors.engine.backend import Blob, Entry, Masks, Outcome
from llama_actors.engine.grammar import GrammarCompiler
from llama_actors.engine.protocol import ContextSettings, Limits, Logged, Sample, Sampling
from llama_actors.errors import LoadError
from llama_actors.llama import sizing
from llama_actors.testing.vocabulary import END, PIECES, START, encode

_TRAINED_CONTEXT = 16384
_RAM_CACHE_BYTES = 1 << 26


class Faults:
    """What is to go wrong, and when. A test's thread sets it, and decode threads act on it.

    Moments are counted in tokens, across all requests, so that they do not depend on the clock.
    """

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._changed = threading.Condition()
        self._tokens = 0
        self._stall_at = math.inf
        self._crashes_at: list[int] = []
        self._failing_loads = 0

    def crash(self, after_tokens: int, times: int) -> None:
        with self._changed:
            self._crashes_at = sorted(self._crashes_at + [self._tokens + after_tokens] * times)
            self._changed.notify_all()

    def stall(self, after_tokens: float) -> None:
        with self._changed:
            self._stall_at = self._tokens + after_tokens
            self._changed.notify_all()

    def fail_load(self, times: int) -> None:
        with self._changed:
            self._failing_loads = times

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def load(self) -> None:
        with self._changed:
            if self._failing_loads:
                self._failing_loads -= 1
                raise LoadError("the script failed this load")

    def step(self, tokens: int, interrupted: Callable[[], bool]) -> bool:
        """Take as long as a step that writes this many tokens should. Return false if it is interrupted."""
        with self._changed:
            self._changed.wait_for(interrupted, self._step_seconds if tokens else 0)
            self._changed.wait_for(
                lambda: interrupted() or self._crash_is_due() or self._tokens < self._stall_at
            )
            if interrupted():
                return False
            if self._crash_is_due():
                del self._crashes_at[0]
                raise RuntimeError("the script crashed this step")
            self._tokens += tokens
            return True

    def _crash_is_due(self) -> bool:
        return bool(self._crashes_at) and self._crashes_at[0] <= self._tokens


class ScriptedWeights:
    """`replies` holds the tokens to write for each request, which gives its number as its seed."""

    loaded_percent = 100

    def __init__(self, replies: Mapping[int, list[int]], faults: Faults) -> None:
        self._replies = replies
        self._faults = faults

    def open(self, settings: ContextSettings) -> "ScriptedContext":
        self._faults.load()
        sizes = sizing.choose_sizes(settings, _TRAINED_CONTEXT, sizing.Footprint(1, 0), 1 << 30)
        ram_cache_bytes = _RAM_CACHE_BYTES if settings.ram_cache_bytes is None else settings.ram_cache_bytes
        return ScriptedContext(replace(sizes, ram_cache_bytes=ram_cache_bytes), self._replies, self._faults)

    @staticmethod
    @cache
    def grammars() -> GrammarCompiler:
        return GrammarCompiler(PIECES, [START], [END], encode)

    def release_threads(self) -> None: ...
    def cancel_load(self) -> None: ...
    def unload(self) -> None: ...

    def drain_log(self) -> list[Logged]:
        return []


class ScriptedContext:
    end_tokens = frozenset({END})
    pulse = 0

    def __init__(self, limits: Limits, replies: Mapping[int, list[int]], faults: Faults) -> None:
        self.limits = limits
        self._replies = replies
        self._faults = faults
        self._unwritten: dict[int, Iterator[int]] = {}
        self._interrupted = False

    def set_interrupted(self, value: bool) -> None:
        self._interrupted = value
        self._faults.wake()

    def piece(self, token: int, special: bool) -> bytes:
        return PIECES[token]

    def start_sampling(self, slot: int, sampling: Sampling, history: Sequence[int], produced: int) -> None:
        self._unwritten[slot] = iter(self._replies[sampling.seed][produced:])

    def run(self, entries: Sequence[Entry], masks: Masks) -> tuple[Outcome, list[list[Sample]]]:
        if not self._faults.step(sum(samples for _, _, samples in entries), lambda: self._interrupted):
            return "interrupted", []
        return "done", [
            [(next(self._unwritten[slot]), 0.0, [])] if samples else [] for slot, _, samples in entries
        ]

    def draft(self, requests: Sequence[tuple[int, int, int]]) -> list[list[int]]:
        return [[] for _ in requests]

    def save(self, slot: int) -> Blob:
        return b"nothing"

    checkpoint = save

    def commit(self, dropped: Sequence[int]) -> None: ...
    def rewind(self, slot: int, length: int, checkpoint: Blob | None) -> None: ...
    def copy(self, source: int, target: int) -> None: ...
    def deduplicate(self, source: int, target: int, length: int) -> None: ...
    def restore(self, slot: int, state: Blob) -> None: ...
