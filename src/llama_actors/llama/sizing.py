"""Chooses the sizes that the caller left open, so that a model fits the machine."""

import math
import os
from pathlib import Path
from typing import NamedTuple

from llama_actors.engine.protocol import ContextSettings, Limits
from llama_actors.errors import LoadError
from llama_actors.llama.devices import Room

_USUAL_SLOTS = 8
_USUAL_CACHE_TOKENS = 16384
_LEAST_CACHE_TOKENS = 2048


class Footprint(NamedTuple):
    bytes_per_token: int
    bytes_per_slot: int
    """Recurrent state and sliding windows, which do not grow with the sequence."""


def choose_sizes(
    settings: ContextSettings, trained_context: int, footprint: Footprint, memory_bytes: int
) -> Limits:
    """Defaults spend about an eighth of the memory on the KV cache, and a sixteenth on per-slot state."""
    slots = settings.slots or _clamp(memory_bytes // 16 // max(footprint.bytes_per_slot, 1), 1, _USUAL_SLOTS)
    affordable = memory_bytes // 8 // max(footprint.bytes_per_token, 1)
    usual = _clamp(affordable // 256 * 256, _LEAST_CACHE_TOKENS, _USUAL_CACHE_TOKENS)
    longest = int(trained_context * (settings.rope_factor or 1)) or usual
    context_size = settings.context_size or min(longest, settings.cache_size or usual)
    cache_size = settings.cache_size or max(context_size, min(slots * context_size, usual))
    batch_size = max(settings.batch_size, slots + (settings.draft_tokens or 0) + 1)
    return Limits(context_size, slots, cache_size, batch_size, bytes_per_token=footprint.bytes_per_token)


def check_fits(sizes: Limits, footprint: Footprint, room: Room) -> None:
    """llama.cpp writes to all of its cache at once, and the system would kill the process for it."""
    needed = sizes.cache_size * footprint.bytes_per_token + sizes.slots * footprint.bytes_per_slot
    if needed > room.most_bytes:
        raise LoadError(
            f"a cache of {sizes.cache_size} tokens in {sizes.slots} slots needs {needed / 2**30:.1f} GiB, "
            f"and {room.tightest} limits it to {room.most_bytes / 2**30:.1f}; lower context_size, "
            "cache_size or slots, or set kv_type='q8_0'"
        )


def memory_bytes() -> int:
    """Physical memory, or the tightest limit of this process's cgroup and of those above it."""
    import proclimits  # It is slow to import.

    budget = proclimits.get_memory_budget()
    return budget.limit if budget else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def usable_cores() -> int:
    """llama.cpp's threads wait for each other, so more of them than real cores makes it slower."""
    import proclimits

    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = len(set(map(_core_of, allowed)))
    return min(cores, math.ceil(proclimits.get_cpu_limit() or cores))


def _core_of(cpu: int) -> str:
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/core_cpus_list").read_text()
    except OSError:
        return str(cpu)


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
