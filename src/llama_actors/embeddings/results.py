"""What a pool gives back, and says about itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from llama_actors.errors import ContextOverflow
from llama_actors.hosting.replicas import ReplicaStats
from llama_actors.llama.embedder import Pooling

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[np.float32]"


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Embeddings:
    """Consecutive texts of a stream, and their vectors."""

    start: int
    """How many texts came before these."""
    texts: list[str] = field(repr=False)
    vectors: Array = field(repr=False)
    tokens: int
    truncated: tuple[int, ...]
    """The texts that were cut, by their index in the whole stream."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Ranked:
    index: int
    document: str
    score: float
    """The classifier's raw output. Higher is more relevant."""
    tokens: int
    """In the query and the document together."""
    truncated: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbedderInfo:
    name: str
    path: Path
    architecture: str
    pooling: Pooling
    dimensions: int
    """Of a vector, unless a call asks for another number."""
    context_size: int
    batch_size: int
    workers: int
    threads: int
    """Of all the workers together."""
    replicas: int = 1
    """Each has these workers and threads."""
    metadata: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbedderStats:
    """A snapshot. The counters run from the opening of the pool, through restarts."""

    active: int
    """Texts that workers have now."""
    queued: int
    restarts: int
    pid: int
    """Of the process that computes; with several replicas, of the first."""
    batches: int
    texts: int
    tokens: int
    truncated: int
    replicas: tuple[ReplicaStats, ...] = field(default=(), repr=False)


class TextOverflow(ContextOverflow):
    """One text of a call has more tokens than the pool takes."""

    def __init__(self, prompt_tokens: int, context_size: int, index: int) -> None:
        super().__init__(prompt_tokens, context_size)
        self.args = (prompt_tokens, context_size, index)
        self.index = index

    def __str__(self) -> str:
        return (
            f"text {self.index} has {self.prompt_tokens} tokens, and the limit is {self.context_size}; "
            "split it, or pass overflow='truncate'"
        )
