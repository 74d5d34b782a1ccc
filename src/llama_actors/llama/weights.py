"""A model's files: loading them, and noticing when they change."""

import hashlib
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias, TypeVar

from msgspec.structs import replace

from llama_actors import _native
from llama_actors.engine.protocol import ContextSettings, Signature, WeightsSettings
from llama_actors.errors import LoadError
from llama_actors.llama.hardware import choose_gpus
from llama_actors.llama.rpc import add_servers, leaving_if_stalled

Settings = TypeVar("Settings", WeightsSettings, ContextSettings)
Vocabulary: TypeAlias = _native.Model
"""A model that was loaded without its tensors."""
Loaded: TypeAlias = tuple[_native.Model, _native.Model | None]
"""A model, and whichever model holds its MTP head."""

_UNSUPPORTED_HEADS = ("gemma4-assistant", "eagle3", "dflash")
"""Draft models that read the target's memory or inner layers."""
_LOADING_ADVICE = {
    "unknown": "it may need a newer llama.cpp than this package was built with",
    "split buffers": "set split_mode='layer'",
    "unable to allocate": "lower gpu_layers, change tensor_split, or take a smaller quantization",
}
"""Keyed by words of llama.cpp's log, because it has no error codes."""


def load_weights(settings: WeightsSettings, monitor: _native.LoadMonitor) -> Loaded:
    path = settings.parts[0]
    names = tensor_names(settings.parts)
    if _has_head(names) and not any(name.startswith("blk.0.") for name in names):
        raise LoadError(
            f"{os.fsdecode(path)} is only an MTP head; open its model with speculation=MTP(head=...)"
        )
    if settings.head is not None:
        _check_sidecar(settings.head)
    elif settings.mtp == "required" and not _has_head(names):
        raise LoadError(
            f"{os.fsdecode(path)} has no MTP head; use a GGUF that kept it, name a sidecar file with "
            "MTP(head=...), or set speculation='auto'"
        )
    if settings.rpc_servers:
        add_servers(settings, monitor)

    def load(file: bytes, *, mtp: bool) -> _native.Model:
        with _reading(file), leaving_if_stalled(settings, monitor):
            return _native.Model(
                file,
                load_mtp=mtp,
                devices=[gpu.name for gpu in choose_gpus(settings, _native.devices())],
                gpu_layers=-1 if settings.gpu_layers is None else settings.gpu_layers,
                split_mode=settings.split_mode,
                tensor_split=settings.tensor_split,
                monitor=monitor,
            )

    if settings.head is not None:
        return load(path, mtp=False), load(settings.head, mtp=True)
    mtp = settings.mtp != "off" and _has_head(names)
    model = load(path, mtp=mtp)
    return model, model if mtp else None


def load_vocabulary(path: bytes) -> Vocabulary:
    with _reading(path):
        return _native.Model(path, vocabulary_only=True)


def tensor_names(parts: tuple[bytes, ...]) -> list[str]:
    with _reading(parts[0]):
        return [name for part in parts for name in _native.tensor_names(part)]


def only_embeds(metadata: Mapping[str, str]) -> bool:
    architecture = metadata["general.architecture"]
    return (
        metadata.get(f"{architecture}.attention.causal") == "false"
        or metadata.get(f"{architecture}.pooling_type", "0") != "0"
    )


def _check_sidecar(path: bytes) -> None:
    if not _has_head(tensor_names((path,))):
        raise LoadError(f"{os.fsdecode(path)} holds no MTP head; give the sidecar published with this model")
    if (kind := load_vocabulary(path).metadata().get("general.architecture")) in _UNSUPPORTED_HEADS:
        raise LoadError(
            f"{os.fsdecode(path)} is a {kind} head, which is not supported; set speculation='auto'"
        )


def _has_head(names: list[str]) -> bool:
    return any("nextn." in name for name in names)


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
    return replace(settings, signatures=tuple(map(_signature, settings.files)))


def check_files(settings: WeightsSettings | ContextSettings) -> None:
    for path, pinned in zip(settings.files, settings.signatures, strict=False):
        if (found := _signature(path)) != pinned:
            resized = f"it had {pinned[0]:,} bytes and now has {found[0]:,}"
            raise LoadError(
                f"{os.fsdecode(path)} has changed since the model was opened: "
                f"{'its content differs' if found[0] == pinned[0] else resized}; "
                "put the file back, or open the model again"
            )


def _signature(path: bytes) -> Signature:
    try:
        return os.path.getsize(path), zlib.crc32(_samples(path, count=1024, length=512))  # noqa: PTH202
    except OSError as error:
        raise LoadError(f"cannot read {os.fsdecode(path)}: {error.strerror}") from None


def _samples(path: bytes, *, count: int, length: int) -> bytes:
    """Evenly spaced stretches of a file, since reading all of its gigabytes would take too long."""
    with open(path, "rb") as file:  # noqa: PTH123
        size = os.fstat(file.fileno()).st_size
        return b"".join(os.pread(file.fileno(), length, size * sample // count) for sample in range(count))
