"""Reads model files, refusing early what would otherwise fail late."""

import hashlib
import os

from llama_actors import _native
from llama_actors.engine.settings import WeightsSettings
from llama_actors.errors import LoadError

_UNDRIVEN_HEADS = ("gemma4-assistant", "eagle3", "dflash")
"""Draft models that read the target's memory or inner layers."""
_IDENTITY_SAMPLES = 64


def load_weights(
    settings: WeightsSettings, monitor: _native.LoadMonitor
) -> tuple[_native.Model, _native.Model | None]:
    """Return the model, and whichever model holds its MTP head."""
    path = settings.parts[0]
    if settings.gpu_layers and not _native.supports_gpu():
        raise LoadError(
            f"gpu_layers={settings.gpu_layers} needs a GPU, and this build of llama.cpp finds none; leave "
            "gpu_layers out, or reinstall with CMAKE_ARGS='-DGGML_CUDA=ON' (or -DGGML_VULKAN=ON)"
        )
    names = _tensor_names(settings.parts)
    if _has_head(names) and not any(name.startswith("blk.0.") for name in names):
        raise LoadError(
            f"{os.fsdecode(path)} is only an MTP head; open its model with speculation=MTP(head=...)"
        )
    if settings.head is not None:
        _check_sidecar(settings.head)
        return _load(path, settings, monitor, mtp=False), _load(settings.head, settings, monitor, mtp=True)
    if settings.mtp == "required" and not _has_head(names):
        raise LoadError(
            f"{os.fsdecode(path)} has no MTP head; use a GGUF that kept it, name a sidecar file with "
            "MTP(head=...), or set speculation='auto'"
        )
    mtp = settings.mtp != "off" and _has_head(names)
    model = _load(path, settings, monitor, mtp=mtp)
    return model, model if mtp else None


def load_vocabulary(path: bytes) -> _native.Model:
    try:
        return _native.Model(path, vocabulary_only=True)
    except _native.NativeError as error:
        raise _unloadable(path, error) from None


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
        return _native.Model(
            path,
            load_mtp=mtp,
            gpu_layers=-1 if settings.gpu_layers is None else settings.gpu_layers,
            split_mode=settings.split_mode,
            main_gpu=settings.main_gpu,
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
    if "unknown" in str(error):
        advice = "it may need a newer llama.cpp than this package was built with"
    else:
        advice = "if the file is truncated or damaged, download it again"
    return LoadError(f"{os.fsdecode(path)}: {error}; {advice}")
