"""Weights and the engines over them."""

import os
from collections.abc import Callable
from pathlib import Path

from llama_actors.engine.backend import Weights
from llama_actors.engine.cache.disk import SnapshotFolder
from llama_actors.engine.decode_thread import DecodeThread
from llama_actors.engine.hosting import HostSpec
from llama_actors.engine.llama import LlamaWeights
from llama_actors.engine.protocol import Close, Closed, Command, Event, Open, Ping, Pong
from llama_actors.engine.settings import WeightsSettings


class ModelHostSpec(HostSpec, frozen=True):
    commands = Command
    events = Event

    def build(self, emit: Callable[[Event], None]) -> "ModelHost":
        return ModelHost(LlamaWeights(self.weights), self.weights, emit)


class ModelHost:
    def __init__(self, weights: Weights, settings: WeightsSettings, emit: Callable[[Event], None]) -> None:
        self._weights = weights
        self._emit = emit
        self._engines: dict[int, DecodeThread] = {}
        self._folder = None
        if settings.cache_dir is not None:
            path = Path(os.fsdecode(settings.cache_dir))
            self._folder = SnapshotFolder(path, settings.disk_cache_bytes, emit)

    def handle(self, command: Command) -> None:
        """Never blocks. A command for an engine that has closed is dropped."""
        if isinstance(command, Ping):
            pulses = {number: engine.pulse for number, engine in self._engines.copy().items()}
            busy = {number: pulse for number, pulse in pulses.items() if pulse is not None}
            self._emit(Pong(self._weights.loaded_percent, busy))
        elif isinstance(command, Open):
            self._engines[command.engine] = DecodeThread(command, self._weights, self._folder, self._relay)
        elif engine := self._engines.get(command.engine):
            engine.stop() if isinstance(command, Close) else engine.send(command)

    def stop(self) -> None:
        self._weights.cancel_load()
        for engine in self._engines.copy().values():
            engine.stop()

    def join(self) -> None:
        """Wait for the engines, and for their snapshots to reach the disk; then free the weights."""
        for engine in self._engines.copy().values():
            engine.join()
        self._engines.clear()
        if self._folder:
            self._folder.close()
        self._weights.unload()

    def _relay(self, event: Event) -> None:
        if isinstance(event, Closed):
            self._engines.pop(event.engine, None)
        self._emit(event)
