"""Stands in for llama.cpp under an engine. It keeps no state, since no reply depends on any."""

from collections.abc import Iterator, Mapping, Sequence

from llama_actors.engine.backend import Blob, Entry, Masks, Outcome
from llama_actors.engine.grammar import GrammarCompiler
from llama_actors.engine.protocol import ContextSettings, Limits, Logged, Sample, Sampling
from llama_actors.llama import sizing
from llama_actors.testing.faults import Faults
from llama_actors.testing.vocabulary import END, PIECES, START, encode

_TRAINED_CONTEXT = 16384
_RAM_CACHE_BYTES = 1 << 26


class ScriptedWeights:
    """`replies` holds the tokens to write for each request, which gives its number as its seed."""

    loaded_percent = 100

    def __init__(self, replies: Mapping[int, list[int]], faults: Faults) -> None:
        self._replies = replies
        self._faults = faults
        self._grammars = GrammarCompiler(PIECES, [START], [END], encode)

    def open(self, settings: ContextSettings) -> "ScriptedContext":
        self._faults.load()
        sizes = sizing.choose_sizes(settings, _TRAINED_CONTEXT, sizing.Footprint(1, 0), 1 << 30)
        limits = Limits(
            context_size=sizes.context_size,
            slots=sizes.slots,
            cache_size=sizes.cache_size,
            batch_size=max(settings.batch_size, sizes.slots + 1),
            ram_cache_bytes=_RAM_CACHE_BYTES
            if settings.ram_cache_bytes is None
            else settings.ram_cache_bytes,
            bytes_per_token=1,
        )
        return ScriptedContext(limits, self._replies, self._faults)

    def grammars(self) -> GrammarCompiler:
        return self._grammars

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

    def piece(self, token: int, *, control: bool) -> bytes:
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
