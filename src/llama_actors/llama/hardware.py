"""What the machine has, which devices hold a model's layers, and the sizes at which the model fits."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from llama_actors import _native
from llama_actors._native import Device
from llama_actors.engine.protocol import ContextSettings, Limits, WeightsSettings
from llama_actors.errors import LoadError

GPU_ADVICE = "reinstall with CMAKE_ARGS='-DGGML_CUDA=ON' (or -DGGML_VULKAN=ON) and pip's --no-cache-dir"
_GPU_MEMORY_FACTOR = 4
"""The defaults take a modest part of a machine's memory, but little else wants what is left on a GPU."""

all_devices = _native.devices
has_gpu = _native.supports_gpu
backend_features = _native.backend_features
llama_version = _native.version


class Room(NamedTuple):
    """Both sizes are of the whole cache, of which each device holds its layers' part."""

    budget_bytes: int
    """The memory that default sizes are fractions of."""
    most_bytes: int
    tightest: str
    """Who could not hold its part of more than `most_bytes`."""


def gpus_among(devices: Sequence[Device]) -> list[Device]:
    """In llama.cpp's own order. Remote ones go first, so that the logits do not cross the network."""
    remote, discrete, integrated = (
        [device for device in devices if device.kind == kind] for kind in ("remote", "gpu", "integrated")
    )
    cards: dict[str, Device] = {}  # A build with CUDA and Vulkan sees a card twice.
    for device in discrete or [device for device in integrated if device.backend == integrated[0].backend]:
        cards.setdefault(device.address or device.name, device)
    return [*remote, *cards.values()]


def choose_gpus(settings: WeightsSettings, devices: Sequence[Device]) -> list[Device]:
    gpus = gpus_among(devices)
    if not gpus:
        if settings.gpu_layers or (settings.gpu_layers is None and settings.reserved_gpus):
            option = f"gpu_layers={settings.gpu_layers}" if settings.gpu_layers else "Ray(gpus=...)"
            raise LoadError(
                f"{option} needs a GPU, and this build of llama.cpp finds none; leave it out, or {GPU_ADVICE}"
            )
        return []
    listing = ", ".join(f"{number} is {label(gpu)}" for number, gpu in enumerate(gpus))
    if settings.split_mode == "none":
        if settings.main_gpu >= len(gpus):
            raise LoadError(f"there is no GPU for main_gpu={settings.main_gpu}: {listing}")
        return [gpus[settings.main_gpu]]
    if any(settings.tensor_split[len(gpus) :]):
        raise LoadError(f"tensor_split has more shares than there are GPUs: {listing}")
    return gpus


def room_for_cache(
    settings: WeightsSettings,
    gpus: Sequence[Device],
    *,
    layers: int,
    weights_bytes: int,
    memory_bytes: int,
    working_bytes: int = 0,
) -> Room:
    """`gpus` are as they stand with the weights loaded. The cache follows the layers.

    `weights_bytes` leaves out experts that stay on the CPU, and each GPU needs `working_bytes` besides.
    """
    asked = settings.gpu_layers
    # The output layer is the first to go to a GPU, and it has no cache.
    offloaded = 1.0 if asked is None or asked < 0 else min(max(asked - 1, 0) / max(layers, 1), 1.0)
    rooms = []
    for gpu, share in zip(gpus, shares_of(settings.tensor_split, gpus), strict=True):
        if (part := share * offloaded) and gpu.total_bytes:  # Some report no memory at all.
            # A server's CPU calls all of its memory free, whatever it holds.
            spare_bytes = max(min(gpu.free_bytes, gpu.total_bytes - weights_bytes * part) - working_bytes, 0)
            rooms.append(
                Room(int(_GPU_MEMORY_FACTOR * spare_bytes / part), int(gpu.total_bytes / part), label(gpu))
            )
    if part := 1 - offloaded if rooms else 1:
        rooms.append(Room(int(memory_bytes / part), int(memory_bytes / part), "this machine"))
    smallest = min(rooms, key=lambda room: room.most_bytes)
    budget_bytes = min(room.budget_bytes for room in rooms) // settings.neighbours
    return Room(budget_bytes, smallest.most_bytes, smallest.tightest)


def label(device: Device) -> str:
    return f"{device.name} ({device.description.strip()})"


def shares_of(tensor_split: Sequence[float], gpus: Sequence[Device]) -> list[float]:
    given = [*tensor_split, *[0.0] * len(gpus)][: len(gpus)]
    shares = given if any(given) else [max(gpu.free_bytes, 1.0) for gpu in gpus]
    return [share / sum(shares) for share in shares]


MOST_SLOTS = 256
_USUAL_SLOTS = 8
_ALL_SLOTS_FACTOR = 4
_USUAL_CACHE_TOKENS = 16384
_SMALLEST_DEFAULT_CACHE = 2048


class Footprint(NamedTuple):
    bytes_per_token: int
    bytes_per_slot: int
    """Recurrent state and sliding windows, which do not grow with the sequence."""


def choose_sizes(
    settings: ContextSettings,
    trained_context: int,
    footprint: Footprint,
    memory_bytes: int,
    most_slots: int = MOST_SLOTS,
) -> Limits:
    """Defaults spend about an eighth of the memory on the KV cache, and a sixteenth on per-slot state."""
    affordable_slots = memory_bytes // 16 // max(footprint.bytes_per_slot, 1)
    slots = min(settings.slots or _clamp(affordable_slots, 1, _USUAL_SLOTS), most_slots)
    other_rows = (settings.draft_tokens or 0) + 1
    idle_slots = settings.idle_slots
    if idle_slots is None:
        all_slots = min(affordable_slots, _ALL_SLOTS_FACTOR * slots, settings.batch_size - other_rows)
        idle_slots = max(all_slots - slots, 0)
    idle_slots = min(idle_slots, most_slots - slots)
    affordable = memory_bytes // 8 // max(footprint.bytes_per_token, 1)
    usual = _clamp(affordable // 256 * 256, _SMALLEST_DEFAULT_CACHE, _USUAL_CACHE_TOKENS)
    longest = int(trained_context * (settings.rope_factor or 1)) or usual
    context_size = settings.context_size or min(longest, settings.cache_size or usual)
    cache_size = settings.cache_size or max(context_size, min(slots * context_size, usual))
    batch_size = max(settings.batch_size, slots + idle_slots + other_rows)
    return Limits(
        context_size, slots, cache_size, batch_size, idle_slots, bytes_per_token=footprint.bytes_per_token
    )


def check_fits(sizes: Limits, footprint: Footprint, room: Room, slots: int) -> None:
    """Otherwise the system would kill the process once the cache had filled."""
    needed = sizes.cache_size * footprint.bytes_per_token + slots * footprint.bytes_per_slot
    if needed > room.most_bytes:
        raise LoadError(
            f"a cache of {sizes.cache_size} tokens in {slots} slots needs {needed / 2**30:.1f} GiB, "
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
