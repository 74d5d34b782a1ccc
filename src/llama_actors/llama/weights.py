"""A model's files: loading them once for all of a host's contexts, and noticing when they change."""

import hashlib
import os
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias, TypeVar

from msgspec.structs import replace

from llama_actors import _native
from llama_actors.engine.protocol import ContextSettings, Level, Logged, Signature, WeightsSettings
from llama_actors.errors import LoadError
from llama_actors.llama.devices import all_devices, choose_gpus
from llama_actors.llama.rpc_client import add_servers, leaving_if_stalled

Vocabulary: TypeAlias = _native.Model
"""A model that was loaded without its tensors."""

_LEVELS: dict[str, Level] = {"debug": "debug", "warning": "info", "error": "error"}
"""llama.cpp warns of much that is as it should be, such as a cache larger than one context."""
_UNSUPPORTED_HEADS = ("gemma4-assistant", "eagle3", "dflash")
"""Draft models that read the target's memory or inner layers."""
_LOADING_ADVICE = {
    "unknown": "it may need a newer llama.cpp than this package was built with",
    "split buffers": "set split_mode='layer'",
    "unable to allocate": "lower gpu_layers, change tensor_split, or take a smaller quantization",
}
_CONTEXT_ADVICE = {"alloc": "lower context_size, cache_size, batch_size or gpu_layers"}
"""Both are keyed by words of llama.cpp's log, because it has no error codes."""


class LazyWeights:
    """Loaded by whichever thread first wants a context."""

    def __init__(self, settings: WeightsSettings) -> None:
        self.settings = settings
        self._monitor = _native.LoadMonitor()
        self._lock = threading.Lock()  # Making a context can write to the model's parameters.
        self._loaded: tuple[_native.Model, _native.Model | None] | None = None

    @property
    def loaded_percent(self) -> int:
        return int(self._monitor.fraction * 100)

    def release_threads(self) -> None:
        _native.release_compute_threads()

    def cancel_load(self) -> None:
        self._monitor.cancel()

    def unload(self) -> None:
        self._loaded = None

    def drain_log(self) -> list[Logged]:
        return [Logged(_LEVELS[level], "llama.cpp", {"line": line}) for level, line in _native.drain_log()]

    @contextmanager
    def exclusively(self) -> Iterator[tuple[_native.Model, _native.Model | None]]:
        """The model and its MTP head, for one thread. What llama.cpp refuses becomes a `LoadError`."""
        with self._lock:
            check_files(self.settings)
            if self._loaded is None:
                loaded = load_weights(self.settings, self._monitor)
                check_files(self.settings)  # Loading takes long enough for a file to change under it.
                self._loaded = loaded
            try:
                with leaving_if_stalled(self.settings, self._monitor):
                    yield self._loaded
            except (_native.NativeError, ValueError) as error:
                advice = "".join(f"; {text}" for sign, text in _CONTEXT_ADVICE.items() if sign in str(error))
                raise self.refusal(f"{error}{advice}") from None

    def refusal(self, reason: str) -> LoadError:
        return LoadError(f"cannot open {os.fsdecode(self.settings.parts[0])}: {reason}")


def load_weights(
    settings: WeightsSettings, monitor: _native.LoadMonitor
) -> tuple[_native.Model, _native.Model | None]:
    """Return the model, and whichever model holds its MTP head."""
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
    if settings.head is not None:
        return _load(path, settings, monitor, mtp=False), _load(settings.head, settings, monitor, mtp=True)
    mtp = settings.mtp != "off" and _has_head(names)
    model = _load(path, settings, monitor, mtp=mtp)
    return model, model if mtp else None


def load_vocabulary(path: bytes) -> Vocabulary:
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
    """Tells one file from another in a snapshot's key. Unlike a signature, it changes with every write."""
    status = os.stat(path)  # noqa: PTH116 (pathlib takes no bytes)
    stamp = f"{status.st_size} {status.st_mtime_ns}".encode()
    return hashlib.sha256(stamp + _samples(path, count=64, length=4096)).hexdigest()


Settings = TypeVar("Settings", WeightsSettings, ContextSettings)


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


def _load(
    path: bytes, settings: WeightsSettings, monitor: _native.LoadMonitor, *, mtp: bool
) -> _native.Model:
    try:
        with leaving_if_stalled(settings, monitor):
            return _native.Model(
                path,
                load_mtp=mtp,
                devices=[gpu.name for gpu in choose_gpus(settings, all_devices())],
                gpu_layers=-1 if settings.gpu_layers is None else settings.gpu_layers,
                split_mode=settings.split_mode,
                tensor_split=settings.tensor_split,
                monitor=monitor,
            )
    except _native.NativeError as error:
        raise _unloadable(path, error) from None


def _check_sidecar(path: bytes) -> None:
    if not _has_head(tensor_names((path,))):
        raise LoadError(f"{os.fsdecode(path)} holds no MTP head; give the sidecar published with this model")
    if (kind := load_vocabulary(path).metadata().get("general.architecture")) in _UNSUPPORTED_HEADS:
        raise LoadError(
            f"{os.fsdecode(path)} is a {kind} head, which is not supported; set speculation='auto'"
        )


def tensor_names(parts: tuple[bytes, ...]) -> list[str]:
    try:
        return [name for part in parts for name in _native.tensor_names(part)]
    except _native.NativeError as error:
        raise _unloadable(parts[0], error) from None


def _has_head(names: list[str]) -> bool:
    return any("nextn." in name for name in names)


def _unloadable(path: bytes, error: Exception) -> LoadError:
    advice = next(
        (advice for sign, advice in _LOADING_ADVICE.items() if sign in str(error)),
        "if the file is truncated or damaged, download it again",
    )
    return LoadError(f"{os.fsdecode(path)}: {error}; {advice}")
