"""What a model says about itself."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Literal

from llama_actors.engine.settings import Limits
from llama_actors.generation.dispatcher import Dispatcher
from llama_actors.runtime.loading import ModelFiles


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    name: str
    path: Path
    architecture: str
    parameters: int
    weights_bytes: int
    vocabulary_size: int
    context_size: int
    slots: int
    cache_size: int
    threads: int
    drafter: Literal["mtp", "prompt_lookup"] | None
    chat_template: str | None = field(repr=False)
    metadata: Mapping[str, str] = field(repr=False)
    """The GGUF's scalar values, as text."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A snapshot. The token counters run from the opening of the model, through restarts."""

    active: int
    queued: int
    restarts: int
    pid: int
    """Of the process that decodes."""
    kv_cache_bytes: int
    ram_cache_bytes: int
    disk_cache_bytes: int
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prefilled_tokens: int = 0
    """Prompt tokens really computed: fewer after a cancel, and more after a crash."""
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(slots=True)
class Vitals:
    pid: int
    restarts: int = 0


def describe(files: ModelFiles, limits: Limits, chat_template: str | None) -> ModelInfo:
    path = Path(os.fsdecode(files.parts[0]))
    return ModelInfo(
        name=files.metadata.get("general.name", path.stem),
        path=path,
        architecture=files.metadata["general.architecture"],
        parameters=limits.parameters,
        weights_bytes=limits.weights_bytes,
        vocabulary_size=files.tokenizer.size,
        context_size=limits.context_size,
        slots=limits.slots,
        cache_size=limits.cache_size,
        threads=limits.threads,
        drafter=limits.drafter,
        chat_template=chat_template,
        metadata=MappingProxyType(files.metadata),
    )


def take_stats(dispatcher: Dispatcher, vitals: Vitals) -> Stats:
    gauges = list(dispatcher.gauges.values())
    return Stats(
        active=len(dispatcher.running),
        queued=len(dispatcher.requests) - len(dispatcher.running),
        restarts=vitals.restarts,
        pid=vitals.pid,
        kv_cache_bytes=sum(engine.kv_bytes for engine in gauges),
        ram_cache_bytes=sum(engine.ram_bytes for engine in gauges),
        disk_cache_bytes=gauges[-1].disk_bytes if gauges else 0,  # They share one folder.
        **dispatcher.totals,
    )
