"""Reads model files, refusing early what would otherwise fail late."""

import hashlib
import os
from collections.abc import Mapping

from llama_actors import _native
from llama_actors.engine.placement import choose_gpus
from llama_actors.engine.rpc.client import add_servers, leaving_if_stalled
from llama_actors.engine.settings import WeightsSettings
from llama_actors.errors import LoadError

_UNDRIVEN_HEADS = ("gemma4-assistant", "eagle3", "dflash")
"""Draft models that read the target's memory or inner layers."""
_IDENTITY_SAMPLES = 64
_ADVICE = {
    "unknown": "it may need a newer llama.cpp than this package was built with",
    "split buffers": "set split_mode='layer'",
    "unable to allocate": "lower gpu_layers, change tensor_split, or take a smaller quantization",
}
"""By what llama.cpp's message holds, since it has no codes."""


def load_weights(
    settings: WeightsSettings, monitor: _native.LoadMonitor
) -> tuple[_native.Model, _native.Model | None]:
    """Return the model, and whichever model holds its MTP head."""
    path = settings.parts[0]
    names = _tensor_names(settings.parts)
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
    if settings.head is not None:
        return _load(path, settings, monitor, mtp=False), _load(settings.head, settings, monitor, mtp=True)
    mtp = settings.mtp != "off" and _has_head(names)
    model = _load(path, settings, monitor, mtp=mtp)
    return model, model if mtp else None


def load_vocabulary(path: bytes) -> _native.Model:
    try:
        return _native.Model(path, vocabulary_only=True)
    except _native.NativeError as error:
        raise _unloadable(path, error) from None


def only_embeds(metadata: Mapping[str, str]) -> bool:
    architecture = metadata["general.architecture"]
    return (
        metadata.get(f"{architecture}.attention.causal") == "false"
        or metadata.get(f"{architecture}.pooling_type", "0") != "0"
    )


def identity(path: bytes) -> str:
    """Tells one file from another without reading gigabytes."""
    with open(path, "rb") as file:  # noqa: PTH123 (pathlib takes no bytes)
        status = os.fstat(file.fileno())
        digest = hashlib.sha256(f"{status.st_size} {status.st_mtime_ns}".encode())
        for sample in range(_IDENTITY_SAMPLES):
            digest.update(os.pread(file.fileno(), 4096, status.st_size * sample // _IDENTITY_SAMPLES))
    return digest.hexdigest()


def _load(
    path: bytes, settings: WeightsSettings, monitor: _native.LoadMonitor, *, mtp: bool
) -> _native.Model:
    try:
        with leaving_if_stalled(settings, monitor):
            return _native.Model(
                path,
                load_mtp=mtp,
                devices=[gpu.name for gpu in choose_gpus(settings, _native.devices())],
                gpu_layers=-1 if settings.gpu_layers is None else settings.gpu_layers,
                split_mode=settings.split_mode,
                tensor_split=settings.tensor_split,
                monitor=monitor,
            )
    except _native.NativeError as error:
        raise _unloadable(path, error) from None


def _check_sidecar(path: bytes) -> None:
    if not _has_head(_tensor_names((path,))):
        raise LoadError(f"{os.fsdecode(path)} holds no MTP head; give the sidecar published with this model")
    if (kind := load_vocabulary(path).metadata().get("general.architecture")) in _UNDRIVEN_HEADS:
        raise LoadError(
            f"{os.fsdecode(path)} is a {kind} head, which is not supported; set speculation='auto'"
        )


def _tensor_names(parts: tuple[bytes, ...]) -> list[str]:
    try:
        return [name for part in parts for name in _native.tensor_names(part)]
    except _native.NativeError as error:
        raise _unloadable(parts[0], error) from None


def _has_head(tensor_names: list[str]) -> bool:
    return any("nextn." in name for name in tensor_names)


def _unloadable(path: bytes, error: Exception) -> LoadError:
    advice = next(
        (advice for sign, advice in _ADVICE.items() if sign in str(error)),
        "if the file is truncated or damaged, download it again",
    )
    return LoadError(f"{os.fsdecode(path)}: {error}; {advice}")
