"""A host: the weights, and a decode thread for each engine over them."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue

from llama_actors.engine.backend import Backend, Weights
from llama_actors.engine.cache.disk import SnapshotFolder
from llama_actors.engine.cache.prefixes import PrefixCache
from llama_actors.engine.engine import Compiled, Engine, EngineCommand
from llama_actors.engine.grammar import GrammarError, Matcher
from llama_actors.engine.protocol import (
    Cancel,
    Close,
    Closed,
    Command,
    Event,
    Forget,
    Open,
    Opened,
    Ping,
    Pong,
    Submit,
    WeightsSettings,
)
from llama_actors.engine.threads import WorkQueue, failure_and_traceback, start_thread, wait_for_work

_GRAMMAR_THREADS = 4
"""So that a grammar that takes seconds to compile does not hold up the others."""


class ModelHost:
    def __init__(self, weights: Weights, settings: WeightsSettings, emit: Callable[[Event], None]) -> None:
        self._weights = weights
        self._emit = emit
        self._engines: dict[int, DecodeThread] = {}
        self._folder = None
        if settings.cache_dir is not None:
            path = Path(os.fsdecode(settings.cache_dir))
            self._folder = SnapshotFolder(
                path, settings.disk_cache_bytes, emit, optional=settings.cache_dir_is_default
            )

    def handle(self, command: Command) -> None:
        """Never blocks. A command for an engine that has closed is dropped, but `Forget` reaches the disk."""
        if isinstance(command, Ping):
            pulses = {number: engine.pulse for number, engine in self._engines.copy().items()}
            busy = {number: pulse for number, pulse in pulses.items() if pulse is not None}
            self._emit(Pong(self._weights.loaded_percent, busy))
        elif isinstance(command, Open):
            self._engines[command.engine] = DecodeThread(command, self._weights, self._folder, self._relay)
        else:
            if engine := self._engines.get(command.engine):
                engine.stop() if isinstance(command, Close) else engine.send(command)
            if isinstance(command, Forget) and self._folder and (not engine or engine.closed):
                self._folder.forget(command.owner)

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


class DecodeThread:
    def __init__(
        self, opening: Open, weights: Weights, folder: SnapshotFolder | None, emit: Callable[[Event], None]
    ) -> None:
        self._opening = opening
        self._weights = weights
        self._folder = folder
        self._emit = emit
        self._inbox: SimpleQueue[EngineCommand | None] = SimpleQueue()  # None only wakes it.
        self._running: tuple[Engine, Backend] | None = None
        self._stopping = self._busy = self.closed = False
        self._steps = 0
        self._compiler = WorkQueue(f"grammars-{opening.engine}", _GRAMMAR_THREADS)
        self._thread = start_thread(f"decode-{opening.engine}", self._main)

    @property
    def pulse(self) -> int | None:
        """A number that rises while it works, even inside a step. `None` while it waits."""
        running = self._running
        return self._steps + running[1].pulse if running and self._busy else None

    def send(self, command: EngineCommand) -> None:
        if isinstance(command, Cancel) and (running := self._running):
            running[0].notice_cancel(command.request)
        self._inbox.put(command)

    def stop(self) -> None:
        self._stopping = True
        if running := self._running:
            running[0].halt()
        self._wake()

    def join(self) -> None:
        self._thread.join()

    def _wake(self) -> None:
        self._inbox.put(None)

    def _main(self) -> None:
        failure = failure_and_traceback(self._serve)
        self._stopping = self.closed = True  # From here on, the host passes a `Forget` to the folder itself.
        for command in self._take_commands():
            if isinstance(command, Forget) and self._folder:
                self._folder.forget(command.owner)
        self._compiler.finish()
        self._running = None  # The last reference: the context is freed here, before anyone is told.
        self._pass_on_log()
        self._emit(Closed(self._opening.engine, *failure))

    def _serve(self) -> None:
        number, settings = self._opening.engine, self._opening.settings
        backend = self._weights.open(settings)
        folder = self._folder if self._folder and self._folder.open() else None
        cache = PrefixCache(backend, folder, self._wake, self._emit)
        engine = Engine(number, backend, cache, settings, self._emit, self._compile_later)
        self._running = engine, backend
        self._pass_on_log()
        engine.report()
        self._emit(Opened(number, backend.limits))

        while not self._stopping:
            first = None if self._busy else wait_for_work(self._inbox, self._weights.release_threads)
            self._busy = True
            engine.handle(self._take_commands(first))
            self._busy = not self._stopping and engine.step()
            self._steps += 1
            self._pass_on_log()

        self._busy = False
        engine.handle([command for command in self._take_commands() if isinstance(command, Forget)])
        cache.save_to_disk()

    def _take_commands(self, first: EngineCommand | None = None) -> list[EngineCommand]:
        taken = [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]
        return [command for command in taken if command]

    def _compile_later(self, request: Submit) -> Future[Matcher]:
        def compile_grammar() -> Matcher:
            if self._stopping or request.grammar is None:
                raise GrammarError("the engine has stopped")
            matcher = self._weights.grammars().compile(request.grammar)
            matcher.replay(token for token in request.generated if not self._stopping)
            return matcher

        return self._compiler.add(compile_grammar, lambda: self._inbox.put(Compiled(request.request)))

    def _pass_on_log(self) -> None:
        for line in self._weights.drain_log():
            self._emit(line)
