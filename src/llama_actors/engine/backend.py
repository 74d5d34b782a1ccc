"""What an engine needs from a model. llama.cpp is one implementation, and a script is another."""

from collections.abc import Sequence
from typing import Literal, Protocol, TypeAlias

from llama_actors.engine.grammar import GrammarCompiler
from llama_actors.engine.protocol import ContextSettings, Limits, Logged, Sample, Sampling

Blob: TypeAlias = bytes | memoryview
Entry: TypeAlias = tuple[int, Sequence[int], int]
"""A slot, the tokens to append to it, and how many of the last ones to sample after."""
Masks: TypeAlias = dict[int, list[bytes]]
"""For each slot that has a grammar, the tokens allowed at each of its samples, as bits."""
Outcome: TypeAlias = Literal["done", "full", "interrupted"]


class StateLost(Exception):
    """A copy, rewind or restore failed, and left its slot empty."""


class Backend(Protocol):
    """One context. Only `set_interrupted` and `pulse` may be used from a second thread."""

    limits: Limits
    end_tokens: frozenset[int]

    @property
    def pulse(self) -> int: ...
    def set_interrupted(self, value: bool) -> None: ...
    def piece(self, token: int, special: bool) -> bytes:
        """Without `special`, a control token is empty."""

    def start_sampling(
        self, slot: int, sampling: Sampling, history: Sequence[int], produced: int
    ) -> None: ...

    def draft(self, requests: Sequence[tuple[int, int, int]]) -> list[list[int]]:
        """Ask the MTP head to continue each (slot, pending token, count)."""

    def run(self, entries: Sequence[Entry], masks: Masks) -> tuple[Outcome, list[list[Sample]]]:
        """Decode, then sample each entry for as long as the samples agree with its drafts."""

    def commit(self, dropped: Sequence[int]) -> None:
        """Take this many drafts back from each entry of the last run."""

    def rewind(self, slot: int, length: int, checkpoint: Blob | None) -> None: ...
    def copy(self, source: int, target: int) -> None: ...
    def checkpoint(self, slot: int) -> Blob: ...
    def save(self, slot: int, start: int, end: int) -> Blob:
        """Only a rewindable slot can be saved in part."""

    def restore(self, slot: int, state: Blob, keep: int) -> None:
        """Keep so many of a rewindable slot's tokens, and take those that follow them from the state."""


class Weights(Protocol):
    """What a host's engines share. Any thread may use it."""

    @property
    def loaded_percent(self) -> int: ...

    def open(self, settings: ContextSettings) -> Backend:
        """Make a context, loading the weights first if need be."""

    def grammars(self) -> GrammarCompiler:
        """Only after `open`. The first call is slow, so only those who use grammars pay."""

    def release_threads(self) -> None:
        """Free the cores that the calling thread's compute threads would go on spinning on."""

    def cancel_load(self) -> None: ...
    def unload(self) -> None: ...
    def drain_log(self) -> list[Logged]: ...
