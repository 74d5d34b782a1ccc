"""One context and its scheduler, driven a step at a time."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

from llama_actors.engine.backend import Backend, Outcome
from llama_actors.engine.cache.prefixes import PrefixCache
from llama_actors.engine.grammar import Matcher
from llama_actors.engine.protocol import (
    Cancel,
    ContextSettings,
    Ending,
    Event,
    Forget,
    Output,
    Report,
    Sample,
    Submit,
)
from llama_actors.engine.scheduler import Scheduler, Step
from llama_actors.engine.threads import encodable
from llama_actors.engine.tiles import Tiles
from llama_actors.errors import LoadError


class Compiled(NamedTuple):
    """Says that the future of this request's grammar is done."""

    request: int


class Encoded(NamedTuple):
    """Says that the future of a tile of this request's is done."""

    request: int


EngineCommand: TypeAlias = Submit | Compiled | Encoded | Cancel | Forget


class Engine:
    """Only the `notice_` methods, `set_interrupted` and `pulse` may be used from a second thread."""

    def __init__(
        self,
        number: int,
        backend: Backend,
        cache: PrefixCache,
        settings: ContextSettings,
        emit: Callable[[Event], None],
        compile_grammar: Callable[[Submit], Future[Matcher]],
        open_tiles: Callable[[Submit], Tiles],
        has_commands: Callable[[], bool],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        # Not a method: a cycle through the scheduler would keep a closed context's memory until a collection.
        def report(**news: Any) -> None:
            emit(Report(number, cache.gauges, **news))

        self.report = report
        self._backend = backend
        self._cache = cache
        self._scheduler = Scheduler(backend, cache, settings, lambda request: report(admitted=[request]))
        self._compile_grammar = compile_grammar
        self._compiling: dict[int, Future[Matcher]] = {}
        self._open_tiles = open_tiles
        self._has_commands = has_commands
        self._clock = clock
        self._interrupt_lock = threading.Lock()
        self._cancelled: set[int] = set()  # Noticed, but not yet handled.
        self._interruptible: set[int] = set()  # If all of these are cancelled, the step is of no use.
        self._gives_way = self._halted = False

    @property
    def pulse(self) -> int:
        return self._backend.pulse

    def handle(self, commands: list[EngineCommand]) -> None:
        outputs: list[Output] = []
        for command in commands:
            self._scheduler.note_disturbance()
            match command:
                case Submit():
                    self._scheduler.submit(command, self._open_tiles(command) if command.pictures else None)
                    if command.grammar is not None:
                        self._compiling[command.request] = self._compile_grammar(command)
                case Compiled(request) if request in self._compiling and self._compiling[request].done():
                    matcher = self._compiling.pop(request)
                    if error := matcher.exception():
                        outputs += self._scheduler.end(request, "refused", str(error) or repr(error))
                    else:
                        self._scheduler.set_matcher(request, matcher.result())
                case Encoded(request):
                    if error := self._scheduler.encoding_failure(request):
                        ending: Ending = "unloadable" if isinstance(error, LoadError) else "failed"
                        outputs += self._scheduler.end(request, ending, encodable(str(error) or repr(error)))
                    else:
                        self.report(encoded_tiles=1)
                case Cancel(request=request):
                    if compiling := self._compiling.pop(request, None):
                        compiling.cancel()
                    outputs += self._scheduler.end(request, "cancelled")
                    with self._interrupt_lock:
                        self._cancelled.discard(request)
                case Forget(owner=owner, keep=keep):
                    self._cache.forget(owner, keep)
        if outputs or any(isinstance(command, Cancel | Forget) for command in commands):
            self.report(outputs=outputs)

    def step(self) -> bool:
        """Return false if there is nothing to do until a command or a snapshot arrives."""
        step = self._scheduler.plan()
        if step.started or step.paused:
            self.report(started=step.started, paused=step.paused)
        if not step.parts:
            return False
        began = self._clock()
        self._scheduler.draft(step)
        outcome, results = self._run(step)
        if outcome == "done":
            prefilled = sum(
                len(part.known) for part in step.parts if part.job.computed < len(part.job.request.prompt)
            )
            outputs = self._scheduler.apply(step, results)
            self._scheduler.commit(step, outputs)
            self._scheduler.record(step, self._clock() - began)
            self.report(outputs=outputs, prefilled_tokens=prefilled)
        elif outcome == "full":
            self.report(paused=self._scheduler.handle_full_cache())
        elif not self._backend.limits.cache.rewinds:
            for part in step.parts:
                self._cache.mark_emptied(part.job)
        return True

    def stop_encoding(self) -> None:
        self._scheduler.stop_encoding()

    def notice_cancel(self, request: int) -> None:
        """Cut the current step short if nobody else needs it. The `Cancel` itself must follow."""
        with self._interrupt_lock:
            self._cancelled.add(request)
            self._update_interrupt()

    def notice_command(self) -> None:
        """Cut the current step short if it is only so long because nothing else was waiting."""
        with self._interrupt_lock:
            self._update_interrupt()

    def set_interrupted(self, value: bool) -> None:
        with self._interrupt_lock:
            self._halted = value
            self._update_interrupt()

    def _run(self, step: Step) -> tuple[Outcome, list[list[Sample]]]:
        if step.tile:
            [part] = step.chunks
            return self._backend.run_tile(part.job.slot_index, step.tile, part.rows), [[]]
        # Only plain attention survives an interrupted decode.
        interruptible = self._backend.limits.cache.rewinds and not step.streams
        with self._interrupt_lock:
            self._interruptible = {part.job.request.request for part in step.chunks if interruptible}
            self._gives_way = step.gives_way
            self._update_interrupt()
        return self._backend.run([part.entry() for part in step.parts], step.masks)

    def _update_interrupt(self) -> None:
        useless = bool(self._interruptible) and self._interruptible <= self._cancelled
        self._backend.set_interrupted(self._halted or useless or (self._gives_way and self._has_commands()))
