"""Weights that are loaded once, by whichever thread first wants a context on them."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from llama_actors import _native
from llama_actors.engine.llama_files import load_weights
from llama_actors.engine.protocol import Level, Logged
from llama_actors.engine.rpc.client import leaving_if_stalled
from llama_actors.engine.settings import WeightsSettings
from llama_actors.errors import LoadError

_LEVELS: dict[str, Level] = {"debug": "debug", "warning": "info", "error": "error"}
"""llama.cpp warns of much that is as it should be, such as a cache larger than one context."""


class LazyWeights:
    def __init__(self, settings: WeightsSettings) -> None:
        self.settings = settings
        self._monitor = _native.LoadMonitor()
        self._lock = threading.Lock()  # Making a context can write to the model's parameters.
        self._loaded: tuple[_native.Model, _native.Model | None] | None = None

    @property
    def loaded_percent(self) -> int:
        return int(self._monitor.fraction * 100)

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
            self._loaded = self._loaded or load_weights(self.settings, self._monitor)
            try:
                with leaving_if_stalled(self.settings, self._monitor):
                    yield self._loaded
            except (_native.NativeError, ValueError) as error:
                path = os.fsdecode(self.settings.parts[0])
                raise LoadError(f"cannot open {path}: {error}{_advice(error)}") from None


def _advice(error: Exception) -> str:
    if "MTP" in str(error):
        return "; give this model's own head, or set speculation='off'"
    if "alloc" in str(error):
        return "; lower context_size, cache_size, batch_size or gpu_layers"
    return ""
