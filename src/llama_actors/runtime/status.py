"""What a model says about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Literal

from llama_actors.engine.settings import Limits
from llama_actors.generation.dispatcher import Dispatcher
from llama_actors.runtime.loading import ModelFiles
from llama_actors.transport.replica import ReplicaStats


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
    replicas: int = 1
    """Each has these slots, this cache and these threads."""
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
    """Of the process that decodes; with several replicas, of the first."""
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
    replicas: tuple[ReplicaStats, ...] = field(default=(), repr=False)


def describe(files: ModelFiles, limits: Limits, chat_template: str | None, replicas: int) -> ModelInfo:
    return ModelInfo(
        name=files.name,
        path=files.path,
        architecture=files.architecture,
        parameters=limits.parameters,
        weights_bytes=limits.weights_bytes,
        vocabulary_size=files.tokenizer.size,
        context_size=limits.context_size,
        slots=limits.slots,
        cache_size=limits.cache_size,
        threads=limits.threads,
        replicas=replicas,
        drafter=limits.drafter,
        chat_template=chat_template,
        metadata=MappingProxyType(files.metadata),
    )


def take_stats(dispatcher: Dispatcher) -> Stats:
    replicas = dispatcher.engines.replicas
    each = tuple(replica.stats() for replica in replicas)
    active = sum(one.active for one in each)
    gauges = [engine for replica in replicas for engine in replica.gauges.values()]
    # The engines on one machine share one folder.
    disks = {
        one.node: engine.disk_bytes
        for one, replica in zip(each, replicas, strict=True)
        for engine in replica.gauges.values()
    }
    return Stats(
        active=active,
        queued=len(dispatcher.requests) - active,
        restarts=sum(one.restarts for one in each),
        pid=each[0].pid,
        kv_cache_bytes=sum(engine.kv_bytes for engine in gauges),
        ram_cache_bytes=sum(engine.ram_bytes for engine in gauges),
        disk_cache_bytes=sum(disks.values()),
        replicas=each,
        **dispatcher.totals,
    )
