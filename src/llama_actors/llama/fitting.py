"""Chooses how much of a model goes to the GPUs: whatever fits beside the smallest useful cache."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from llama_actors._native import Device
from llama_actors.engine.protocol import WeightsSettings
from llama_actors.llama.hardware import shares_of

LEAST_CACHE_TOKENS = 4096
_MARGIN_BYTES = 512 << 20
"""Left free on each GPU, for what a driver allocates once it computes. A small one leaves an eighth."""
_EXPERTS = r"ffn_(up|down|gate|gate_up)_(ch)?exps"
_IN_LAYER = re.compile(rf"blk\.(\d+)\.({_EXPERTS})?")
_BUFFER = re.compile(r"(?:(?P<compute>compute buffer )|: )size = +(?P<size>[\d.]+) MiB")


class Needs(NamedTuple):
    """What a context takes, beside the weights."""

    cache_bytes: int = 0
    """It is divided among the layers."""
    compute_bytes: int = 0
    """On each GPU."""

    @classmethod
    def from_log(cls, lines: Sequence[str]) -> "Needs":
        """llama.cpp's public headers have no call for these, but it logs them as it makes a context."""
        found = [match for line in lines if (match := _BUFFER.search(line))]
        cache, compute = (
            [float(each["size"]) for each in found if bool(each["compute"]) == kind] for kind in (0, 1)
        )
        return cls(int(sum(cache) * 2**20), int(max(compute, default=0) * 2**20))


class Layer(NamedTuple):
    bytes: int
    expert_bytes: int = 0
    """The part of that which can stay on the CPU while the rest does not."""


class Placement(NamedTuple):
    """As llama.cpp takes it."""

    gpu_layers: int
    """Counted back from the output, which is one."""
    cpu_moe: int
    """So many layers, from the first, keep their experts on the CPU."""
    tensor_split: tuple[float, ...]

    @property
    def cpu_tensors(self) -> str:
        return rf"blk\.({'|'.join(map(str, range(self.cpu_moe)))})\.{_EXPERTS}" if self.cpu_moe else ""

    def split_for_output(self, gpus: Sequence[Device]) -> tuple[float, ...]:
        """A split that gives everything to the GPU that has the output."""
        last = max((at for at, share in enumerate(shares_of(self.tensor_split, gpus)) if share), default=0)
        return tuple(float(at == last) for at in range(len(gpus)))

    def loads(self, layers: Sequence[Layer]) -> list[int]:
        """The bytes of each layer that goes to a GPU."""
        sizes = [layer.bytes - layer.expert_bytes * (at < self.cpu_moe) for at, layer in enumerate(layers)]
        return sizes[len(sizes) - self.gpu_layers :]


def layers_of(tensor_sizes: Mapping[str, int]) -> list[Layer]:
    """The last is the output. Token embeddings stay on the CPU, but a tied output has a copy of them."""
    sizes, experts = Counter[int](), Counter[int]()
    output_bytes = 0 if "output.weight" in tensor_sizes else tensor_sizes.get("token_embd.weight", 0)
    for name, size in tensor_sizes.items():
        if found := _IN_LAYER.match(name):
            sizes[int(found[1])] += size
            experts[int(found[1])] += size if found[2] else 0
        elif "token_embd" not in name:
            output_bytes += size
    return [*(Layer(sizes[number], experts[number]) for number in sorted(sizes)), Layer(output_bytes)]


def place(
    settings: WeightsSettings, layers: Sequence[Layer], gpus: Sequence[Device], needs: Needs
) -> Placement:
    """Whatever the settings give is kept. The rest is the first of these that fits: everything; more and
    more layers without their experts, since a token uses few of those; and fewer and fewer layers."""
    with_experts = max((at for at, layer in enumerate(layers, 1) if layer.expert_bytes), default=0)
    asked, split = settings.gpu_layers, settings.tensor_split
    given_moe = with_experts if settings.cpu_moe is True else min(settings.cpu_moe or 0, with_experts)
    if not gpus:
        return Placement(0, 0, split)
    if asked is not None or not all(gpu.total_bytes for gpu in gpus):  # Some report no memory at all.
        return Placement(
            len(layers) if asked is None or asked < 0 else min(asked, len(layers)), given_moe, split
        )

    moe_choices = range(with_experts + 1) if settings.cpu_moe is None else [given_moe]
    choices = [Placement(len(layers), moe, split) for moe in moe_choices]
    choices += [Placement(count, moe_choices[-1], split) for count in reversed(range(1, len(layers)))]
    rooms = [_room(gpu, settings.neighbours) - needs.compute_bytes for gpu in gpus]
    cache_bytes = needs.cache_bytes // max(len(layers) - 1, 1)
    for choice in choices:
        *blocks, output = choice.loads(layers)
        loads = [*(load + cache_bytes for load in blocks), output]
        if _fits_in_shares(loads, shares_of(split, gpus), rooms):
            return choice
        if not any(split) and (counts := _fill(loads, rooms)):
            return choice._replace(tensor_split=counts)
    return Placement(0, 0, split)


def _room(gpu: Device, neighbours: int) -> int:
    return min(gpu.free_bytes, gpu.total_bytes // neighbours) - min(_MARGIN_BYTES, gpu.total_bytes // 8)


def _fits_in_shares(loads: Sequence[int], shares: Sequence[float], rooms: Sequence[int]) -> bool:
    """llama.cpp gives each GPU its share of the layers by count, whatever their sizes."""
    ends, used = list(accumulate(shares))[:-1], Counter[int]()
    for at, load in enumerate(loads):
        used[bisect_right(ends, at / len(loads))] += load
    return all(size <= rooms[gpu] for gpu, size in used.items())


def _fill(loads: Sequence[int], rooms: Sequence[int]) -> tuple[float, ...] | None:
    """How many layers each GPU holds, if they are filled in turn."""
    counts, start = [], 0
    for room in rooms:
        counts.append(bisect_right(list(accumulate(loads[start:])), room))
        start += counts[-1]
    return tuple(map(float, counts)) if start == len(loads) else None
