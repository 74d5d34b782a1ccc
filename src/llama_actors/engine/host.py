"""A host: the weights, and a thread for each context over them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from llama_actors.engine.backend import Weights
from llama_actors.engine.cache.disk import SnapshotFolder
from llama_actors.engine.cache.prefixes import PrefixCache
from llama_actors.engine.engine import Compiled, Encoded, Engine, EngineCommand
from llama_actors.engine.grammar import GrammarError, Matcher
from llama_actors.engine.protocol import (
    Cancel,
    Close,
    Closed,
    Command,
    Event,
    Forget,
    Measure,
    Measured,
    Open,
    Opened,
    Ping,
    Pong,
    Submit,
    WeightsSettings,
)
from llama_actors.engine.threads import WorkQueue, failure_and_traceback, start_thread
from llama_actors.engine.tiles import Tiles

_IDLE_SECONDS = 0.02
_ENCODER = -1
"""Stands for the projector among the engines' numbers."""
_GRAMMAR_THREADS = 4
"""So that a grammar that takes seconds to compile does not hold up the others."""


class Interruptible(Protocol):
    @property
    def pulse(self) -> int: ...
    def set_interrupted(self, value: bool) -> None: ...


Context = TypeVar("Context", bound=Interruptible)
Item = TypeVar("Item")


class ContextThread(ABC, Generic[Context, Item]):
    """The one thread that makes, uses and frees a context. It starts at once, so initialize this last."""

    def __init__(self, name: str, number: int, weights: Weights, emit: Callable[[Any], None]) -> None:
        self._number = number
        self._weights = weights
        self._emit = emit
        self._inbox: SimpleQueue[Item | None] = SimpleQueue()  # None only wakes it.
        self._context: Context | None = None
        self.stopping = self._busy = False
        self._steps = 0
        self._thread = start_thread(f"{name}-{number}", self._main)

    @property
    def pulse(self) -> int | None:
        """A number that rises while it works, even inside a step. `None` while it waits."""
        context = self._context
        return self._steps + context.pulse if context and self._busy else None

    def send(self, work: Item | None = None) -> None:
        self._inbox.put(work)

    def stop(self) -> None:
        self.stopping = True
        if context := self._context:
            context.set_interrupted(True)
        self.send()

    def join(self) -> None:
        self._thread.join()

    @abstractmethod
    def _serve(self) -> None: ...

    def _main(self) -> None:
        failure = failure_and_traceback(self._serve)
        self._context = None  # The last reference: the context is freed here, before anyone is told.
        self._pass_on_log()
        self._emit(Closed(self._number, *failure))

    def _wait_for_work(self) -> Item | None:
        try:
            return self._inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            self._weights.release_threads()
            return self._inbox.get()

    def _pass_on_log(self) -> None:
        for line in self._weights.drain_log():
            self._emit(line)


class ThreadedHost:
    """What the hosts of models and of embedders have in common."""

    def __init__(self, weights: Weights, emit: Callable[[Any], None]) -> None:
        self._weights = weights
        self._emit = emit
        self._threads: dict[int, ContextThread[Any, Any]] = {}

    def stop(self) -> None:
        self._weights.cancel_load()
        for thread in self._threads.copy().values():
            thread.stop()

    def join(self) -> None:
        for thread in self._threads.copy().values():
            thread.join()
        self._weights.unload()

    def _pong(self) -> None:
        pulses = {number: thread.pulse for number, thread in self._threads.copy().items()}
        pulses[_ENCODER] = self._weights.encoding_pulse
        busy = {number: pulse for number, pulse in pulses.items() if pulse is not None}
        self._emit(Pong(self._weights.loaded_percent, busy))


class ModelHost(ThreadedHost):
    def __init__(self, weights: Weights, settings: WeightsSettings, emit: Callable[[Event], None]) -> None:
        super().__init__(weights, emit)
        self._measuring = WorkQueue("measuring")
        self._folder = None
        if settings.cache_dir is not None:
            path = Path(os.fsdecode(settings.cache_dir))
            self._folder = SnapshotFolder(
                path, settings.disk_cache_bytes, emit, optional=settings.cache_dir_is_default
            )

    def handle(self, command: Command) -> None:
        """Never blocks. A command for an engine that has closed is dropped, but `Forget` reaches the disk."""
        if isinstance(command, Ping):
            self._pong()
        elif isinstance(command, Measure):
            self._measuring.add(partial(self._measure, command))
        elif isinstance(command, Open):
            self._threads[command.engine] = DecodeThread(command, self._weights, self._folder, self._relay)
        else:
            if engine := self._threads.get(command.engine):
                engine.stop() if isinstance(command, Close) else engine.send(command)
            if isinstance(command, Forget) and self._folder and (not engine or engine.stopping):
                self._folder.forget(command.owner)

    def join(self) -> None:
        """Also wait for the engines' snapshots to reach the disk."""
        self._measuring.finish()
        super().join()
        if self._folder:
            self._folder.close()

    def _measure(self, asked: Measure) -> None:
        def work() -> None:
            self._emit(
                Measured(asked.number, *self._weights.lay_out(asked.projector, asked.width, asked.height))
            )

        if error := failure_and_traceback(work)[0]:
            self._emit(Measured(asked.number, error=error))

    def _relay(self, event: Event) -> None:
        if isinstance(event, Closed):
            self._threads.pop(event.engine, None)
        self._emit(event)


class DecodeThread(ContextThread[Engine, EngineCommand]):
    def __init__(
        self, opening: Open, weights: Weights, folder: SnapshotFolder | None, emit: Callable[[Event], None]
    ) -> None:
        self._settings = opening.settings
        self._folder = folder
        self._compiler = WorkQueue(f"grammars-{opening.engine}", _GRAMMAR_THREADS)
        self._encoding = WorkQueue(f"images-{opening.engine}")
        super().__init__("decode", opening.engine, weights, emit)

    def send(self, work: EngineCommand | None = None) -> None:
        engine = self._context
        if engine and isinstance(work, Cancel):
            engine.notice_cancel(work.request)
        self._inbox.put(work)
        if engine:
            engine.notice_command()

    def _serve(self) -> None:
        try:
            self._decode()
        finally:
            self.stopping = True  # Now the host passes a `Forget` to the folder itself.
            for command in self._take_commands():
                if isinstance(command, Forget) and self._folder:
                    self._folder.forget(command.owner)
            if self._context:
                self._context.stop_encoding()
            self._compiler.finish()
            self._encoding.finish()

    def _decode(self) -> None:
        backend = self._weights.open(self._settings)
        folder = self._folder if self._folder and self._folder.open() else None
        cache = PrefixCache(backend, folder, self.send, self._emit)
        engine = Engine(
            self._number,
            backend,
            cache,
            self._settings,
            self._emit,
            self._compile_later,
            self._open_tiles,
            lambda: not self._inbox.empty(),
        )
        self._context = engine
        self._pass_on_log()
        engine.report()
        self._emit(Opened(self._number, backend.limits))

        while not self.stopping:
            first = None if self._busy else self._wait_for_work()
            self._busy = True
            engine.handle(self._take_commands(first))
            self._busy = not self.stopping and engine.step()
            self._steps += 1
            self._pass_on_log()

        self._busy = False
        engine.handle([command for command in self._take_commands() if isinstance(command, Forget)])
        cache.save_to_disk()

    def _take_commands(self, first: EngineCommand | None = None) -> list[EngineCommand]:
        taken = [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]
        return [command for command in taken if command]

    def _open_tiles(self, request: Submit) -> Tiles:
        assert request.projector
        in_background = partial(self._encoding.add, on_done=partial(self.send, Encoded(request.request)))
        return Tiles(request.pictures, self._weights.encoder(request.projector), in_background)

    def _compile_later(self, request: Submit) -> Future[Matcher]:
        def compile_grammar() -> Matcher:
            if self.stopping or request.grammar is None:
                raise GrammarError("the engine has stopped")
            matcher = self._weights.grammars().compile(request.grammar)
            matcher.replay(token for token in request.generated if not self.stopping)
            return matcher

        return self._compiler.add(compile_grammar, lambda: self.send(Compiled(request.request)))
