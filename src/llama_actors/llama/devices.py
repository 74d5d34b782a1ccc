"""The devices of this build, which of them hold a model's layers, and the room left for its cache."""

from collections.abc import Sequence
from typing import NamedTuple

from llama_actors import _native
from llama_actors._native import Device
from llama_actors.engine.protocol import WeightsSettings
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
        if settings.gpu_layers:
            raise LoadError(
                f"gpu_layers={settings.gpu_layers} needs a GPU, and this build of llama.cpp finds none; "
                f"leave gpu_layers out, or {GPU_ADVICE}"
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
    settings: WeightsSettings, gpus: Sequence[Device], *, layers: int, weights_bytes: int, memory_bytes: int
) -> Room:
    """`gpus` are as they stand with the weights loaded. The cache follows the layers."""
    asked = settings.gpu_layers
    # The output layer is the first to go to a GPU, and it has no cache.
    offloaded = 1.0 if asked is None or asked < 0 else min(max(asked - 1, 0) / max(layers, 1), 1.0)
    rooms = []
    for gpu, share in zip(gpus, _shares(settings, gpus), strict=True):
        if (part := share * offloaded) and gpu.total_bytes:  # Some report no memory at all.
            # A server's CPU calls all of its memory free, whatever it holds.
            spare_bytes = max(min(gpu.free_bytes, gpu.total_bytes - weights_bytes * part), 0)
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


def _shares(settings: WeightsSettings, gpus: Sequence[Device]) -> list[float]:
    given = [*settings.tensor_split, *[0.0] * len(gpus)][: len(gpus)]
    shares = given if any(given) else [max(gpu.free_bytes, 1.0) for gpu in gpus]
    return [share / sum(shares) for share in shares]
