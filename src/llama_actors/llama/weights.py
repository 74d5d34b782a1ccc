"""A model's files: loading them, and noticing when they change."""

import hashlib
import os
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from msgspec.structs import replace

from llama_actors import _native
from llama_actors.engine.protocol import ContextSettings, Signature, WeightsSettings
from llama_actors.errors import LoadError
from llama_actors.llama.drafters import (
    HEAD_ARCHITECTURES,
    Drafter,
    check_pair,
    has_mtp_head,
    is_only_a_head,
    lacks_trunk,
)
from llama_actors.llama.fitting import Layer, Needs, Placement, layers_of, place
from llama_actors.llama.hardware import choose_gpus
from llama_actors.llama.rpc import add_servers, leaving_if_stalled

Settings = TypeVar("Settings", WeightsSettings, ContextSettings)
Vocabulary: TypeAlias = _native.Model
"""A model that was loaded without its tensors."""

_LOADING_ADVICE = {
    "unknown": "it may need a newer llama.cpp than this package was built with",
    "split buffers": "set split_mode='layer'",
    "unable to allocate": "lower gpu_layers, change tensor_split, or take a smaller quantization",
}
"""Keyed by words of llama.cpp's log, because it has no error codes."""


class Loaded(NamedTuple):
    model: _native.Model
    drafter: Drafter | LoadError | None
    """An error is why its file did not load."""
    placement: Placement
    cpu_expert_bytes: int
    needs: Needs
    gpus: Sequence[_native.Device]
    has_long_rope: bool
    """If so, llama.cpp chooses between two position encodings by the size of the cache."""

    @property
    def weights_bytes(self) -> int:
        models = {self.model, self.drafter.model} if isinstance(self.drafter, Drafter) else {self.model}
        return sum(model.size_bytes for model in models)

    def describe(self) -> dict[str, str | int]:
        return {
            "gpus": ", ".join(f"{gpu.name} with {gpu.free_bytes >> 20} MiB free" for gpu in self.gpus),
            "layers": self.model.layers + self.model.head_layers + 1,
            "gpu_layers": self.placement.gpu_layers,
            "cpu_moe": self.placement.cpu_moe,
        }


def load_weights(
    settings: WeightsSettings, monitor: _native.LoadMonitor, context: _native.ContextParameters | None
) -> Loaded:
    """The GPUs keep room for a context with these parameters."""
    path = settings.parts[0]
    sizes = tensor_sizes(settings.parts)
    if lacks_trunk(sizes):
        raise LoadError(
            f"{os.fsdecode(path)} is only an MTP head; open its model with speculation=MTP(head=...)"
        )
    if settings.drafting == "mtp":
        _check_mtp(settings)
    if settings.rpc_servers:
        add_servers(settings, monitor)

    with leaving_if_stalled(settings, monitor):
        gpus = choose_gpus(settings, _native.devices())
    needs = _needs(path, context) if gpus and context else Needs()
    # A sidecar is the model's last layers. Any other drafter goes with the output, the first layer to go.
    drafter_sizes = tensor_sizes(settings.drafter_parts) if settings.drafter_parts else {}
    is_sidecar = _is_sidecar(settings, drafter_sizes)
    layers = layers_of(drafter_sizes | sizes if is_sidecar else sizes)
    if drafter_sizes and not is_sidecar:
        context_bytes = _drafter_context_bytes(settings, context) if gpus and context else 0
        layers[-1] = Layer(layers[-1].bytes + sum(drafter_sizes.values()) + context_bytes)
    placement = place(settings, layers, gpus, needs)

    def load(file: bytes, **options: Any) -> _native.Model:
        placed: dict[str, Any] = {
            "devices": [gpu.name for gpu in gpus],
            "gpu_layers": -1 if placement.gpu_layers == len(layers) else placement.gpu_layers,
            "split_mode": settings.split_mode,
            "tensor_split": placement.tensor_split,
            "cpu_tensors": placement.cpu_tensors,
        }
        with _reading(file), leaving_if_stalled(settings, monitor):
            return _native.Model(file, monitor=monitor, **placed | options)

    has_own_head = settings.drafting != "off" and not settings.drafter_parts and has_mtp_head(sizes)
    model = load(path, load_mtp=has_own_head)
    drafter: Drafter | LoadError | None = Drafter(model, sizes, is_head=True) if has_own_head else None
    if settings.drafter_parts:
        beside_output: dict[str, Any] = {
            "gpu_layers": -1 if placement.gpu_layers else 0,
            "tensor_split": placement.split_for_output(gpus),
            "cpu_tensors": "",
        }
        try:
            drafter = _load_drafter(settings, load if is_sidecar else partial(load, **beside_output))
        except LoadError as error:
            drafter = error
    cpu_expert_bytes = sum(layer.expert_bytes for layer in layers[: placement.cpu_moe])
    has_long_rope = "rope_factors_long.weight" in sizes
    return Loaded(model, drafter, placement, cpu_expert_bytes, needs, gpus, has_long_rope)


def load_vocabulary(path: bytes) -> Vocabulary:
    with _reading(path):
        return _native.Model(path, vocabulary_only=True)


def tensor_sizes(parts: tuple[bytes, ...]) -> dict[str, int]:
    with _reading(parts[0]):
        return {name: size for part in parts for name, size in _native.tensor_sizes(part).items()}


def header_values(path: bytes) -> dict[str, str]:
    with _reading(path):
        return _native.header_values(path)


def only_embeds(vocabulary: Vocabulary) -> bool:
    """A pooling type is 0 for none, and -1 for unspecified, which some files hold as unsigned."""
    metadata = vocabulary.metadata()
    architecture = metadata["general.architecture"]
    pools = metadata.get(f"{architecture}.pooling_type", "0") not in ("0", "-1", str(2**32 - 1))
    return not vocabulary.diffuses and (pools or metadata.get(f"{architecture}.attention.causal") == "false")


def why_it_cannot_generate(vocabulary: Vocabulary) -> str | None:
    if vocabulary.metadata()["general.architecture"] in HEAD_ARCHITECTURES:
        return "is only a drafter; open the model that it was made for, with speculation=Draft(...)"
    if only_embeds(vocabulary):
        return (
            "is an embedding model, and cannot generate text; open a chat or base model, or open this one "
            "with open_embedder"
        )
    if vocabulary.diffuses:
        return "is a diffusion model, and only models that generate a token at a time are supported"
    if vocabulary.has_encoder or not vocabulary.has_decoder:
        return "has an encoder, and only decoder-only models can generate text"
    return None


def _needs(path: bytes, parameters: _native.ContextParameters) -> Needs:
    """By a dry run, which reads and allocates nothing. If it fails, so will the real one, and say why."""
    try:
        return Needs.from_log(_native.Context(_native.Model(path, dry_run=True), parameters).opening_log)
    except (_native.NativeError, ValueError):
        return Needs()


def _drafter_context_bytes(settings: WeightsSettings, parameters: _native.ContextParameters) -> int:
    """By a dry run too. The drafter's context is made second, and logs after the model's."""
    try:
        model = _native.Model(settings.parts[0], dry_run=True)
        check_pair(model, drafter := _load_drafter(settings, partial(_native.Model, dry_run=True)))
        alone = _native.Context(model, parameters).opening_log
        paired = _native.Context(model, parameters, drafter.model).opening_log
    except (_native.NativeError, ValueError, LoadError):
        return 0
    return sum(Needs.from_log(paired[len(alone) :]))


def _is_sidecar(settings: WeightsSettings, tensors: Collection[str]) -> bool:
    has_head_layers = has_mtp_head([name for name in tensors if name.startswith("blk.")])
    return has_head_layers and (settings.drafting == "mtp" or lacks_trunk(tensors))


def _check_mtp(settings: WeightsSettings) -> None:
    parts = settings.drafter_parts or settings.parts
    if has_mtp_head(tensor_sizes(parts)):
        return
    if settings.drafter_parts:
        raise LoadError(
            f"{os.fsdecode(parts[0])} holds no MTP head; give the sidecar published with this model, or "
            "use Draft(...) for another kind of drafter"
        )
    raise LoadError(
        f"{os.fsdecode(parts[0])} has no MTP head; use a GGUF that kept it, name a sidecar file with "
        "MTP(head=...), or set speculation='auto'"
    )


def _load_drafter(settings: WeightsSettings, load: Callable[..., _native.Model]) -> Drafter:
    """A whole model that has an MTP head drafts with that head for `MTP`, and with the rest for `Draft`."""
    path, tensors = settings.drafter_parts[0], tensor_sizes(settings.drafter_parts)
    vocabulary = load_vocabulary(path)
    architecture = vocabulary.metadata()["general.architecture"]
    is_head = settings.drafting == "mtp" or is_only_a_head(architecture, tensors)
    if not is_head and (problem := why_it_cannot_generate(vocabulary)):
        raise LoadError(f"the drafter {os.fsdecode(path)} {problem}")
    return Drafter(load(path, load_mtp=is_head and has_mtp_head(tensors)), tensors, is_head)


@contextmanager
def _reading(path: bytes) -> Iterator[None]:
    try:
        yield
    except _native.NativeError as error:
        advice = next(
            (advice for sign, advice in _LOADING_ADVICE.items() if sign in str(error)),
            "if the file is truncated or damaged, download it again",
        )
        raise LoadError(f"{os.fsdecode(path)}: {error}; {advice}") from None


def identity(path: bytes) -> str:
    """Tells one file from another in a snapshot's key. Unlike a signature, it changes with every write."""
    status = os.stat(path)  # noqa: PTH116 (pathlib takes no bytes)
    stamp = f"{status.st_size} {status.st_mtime_ns}".encode()
    return hashlib.sha256(stamp + _samples(path, count=64, length=4096)).hexdigest()


def pin_files(settings: Settings) -> Settings:
    """Return settings under which a host refuses any of their files that changes from now on. This blocks."""
    return replace(settings, signatures=tuple(map(signature, settings.files)))


def check_files(settings: WeightsSettings | ContextSettings) -> None:
    for path, pinned in zip(settings.files, settings.signatures, strict=False):
        check_signature(path, pinned)


def check_signature(path: bytes, pinned: Signature) -> None:
    if (found := signature(path)) != pinned:
        resized = f"it had {pinned[0]:,} bytes and now has {found[0]:,}"
        raise LoadError(
            f"{os.fsdecode(path)} has changed since the model was opened: "
            f"{'its content differs' if found[0] == pinned[0] else resized}; "
            "put the file back, or open the model again"
        )


def signature(path: bytes) -> Signature:
    try:
        return os.path.getsize(path), zlib.crc32(_samples(path, count=1024, length=512))  # noqa: PTH202
    except OSError as error:
        raise LoadError(f"cannot read {os.fsdecode(path)}: {error.strerror}") from None


def _samples(path: bytes, *, count: int, length: int) -> bytes:
    """Evenly spaced stretches of a file, since reading all of its gigabytes would take too long."""
    with open(path, "rb") as file:  # noqa: PTH123
        size = os.fstat(file.fileno()).st_size
        return b"".join(os.pread(file.fileno(), length, size * sample // count) for sample in range(count))
