"""What an engine needs from a model. llama.cpp is one implementation, and a script is another."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias

from llama_actors.engine.grammar import GrammarCompiler
from llama_actors.engine.protocol import (
    ContextSettings,
    Limits,
    Logged,
    Picture,
    ProjectorFile,
    Sample,
    Sampling,
)

Blob: TypeAlias = bytes | memoryview
Entry: TypeAlias = tuple[int, Sequence[int], int]
"""A slot, the tokens to append to it, and how many of the last ones to sample after."""
Masks: TypeAlias = dict[int, list[bytes]]
"""For each slot that has a grammar, the tokens allowed at each of its samples, as bits."""
Outcome: TypeAlias = Literal["done", "full", "interrupted"]


class StateLost(Exception):
    """A copy, rewind or restore failed, and left its slot empty."""


class Tile(Protocol):
    """The embeddings of a picture, or of one part of it."""

    @property
    def causal(self) -> bool:
        """If not, its rows must be decoded together."""


class Encoder(Protocol):
    """Encodes the tiles of one request, on one thread. Any other may cancel it."""

    def encode(self, picture: Picture, tile: int) -> Tile | None:
        """Gives `None` once it is cancelled."""

    def cancel(self) -> None: ...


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
        """Ask the drafter to continue each (slot, pending token, count)."""

    def run(self, entries: Sequence[Entry], masks: Masks) -> tuple[Outcome, list[list[Sample]]]:
        """Decode, then sample each entry for as long as the samples agree with its drafts."""

    def run_tile(self, slot: int, tile: Any, count: int) -> Outcome:
        """Decode so many more of a tile's rows. It is never interrupted, and needs no commit."""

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

    def lay_out(self, projector: ProjectorFile, width: int, height: int) -> tuple[list[int], bool]:
        """The fields of `Measured`. This and an encoder raise `LoadError` for an unusable projector."""

    def encoder(self, projector: ProjectorFile) -> Encoder: ...

    @property
    def encoding_pulse(self) -> int | None:
        """A number that rises while a tile is being encoded, and `None` at other times."""

    def release_threads(self) -> None:
        """Free the cores that the calling thread's compute threads would go on spinning on."""

    def cancel_load(self) -> None: ...
    def unload(self) -> None: ...
    def drain_log(self) -> list[Logged]: ...
