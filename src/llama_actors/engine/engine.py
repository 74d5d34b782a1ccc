"""One context and its scheduler, driven a step at a time."""

import threading
import time
from collections.abc import Callable

from llama_actors.engine.backend import Backend, Outcome
from llama_actors.engine.cache.prefixes import PrefixCache
from llama_actors.engine.protocol import Cancel, Event, Forget, Gauges, Report, Sample, Submit
from llama_actors.engine.scheduler import Scheduler, Step
from llama_actors.engine.settings import ContextSettings


class Engine:
    """Only `notice_cancel` and `halt` may be called from a second thread."""

    def __init__(
        self,
        number: int,
        backend: Backend,
        cache: PrefixCache,
        settings: ContextSettings,
        emit: Callable[[Event], None],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._number = number
        self._backend = backend
        self._cache = cache
        self._scheduler = Scheduler(backend, cache, settings)
        self._emit = emit
        self._clock = clock
        self._interrupt_lock = threading.Lock()
        self._cancelled: set[int] = set()  # Noticed, but not yet handled.
        self._interruptible: set[int] = set()  # If all of these are cancelled, the step is of no use.
        self._halted = False

    def handle(self, commands: list[Submit | Cancel | Forget]) -> None:
        outputs = []
        for command in commands:
            match command:
                case Submit():
                    self._scheduler.submit(command)
                case Cancel(request=request):
                    outputs += self._scheduler.cancel(request)
                    with self._interrupt_lock:
                        self._cancelled.discard(request)
                case Forget(owner=owner):
                    self._cache.forget(owner)
        if not all(isinstance(command, Submit) for command in commands):
            self._emit(Report(self._number, self.gauges(), outputs=outputs))

    def step(self) -> bool:
        """Return false if there is nothing to do until a command or a snapshot arrives."""
        step = self._scheduler.plan()
        if step.started or step.paused:
            self._emit(Report(self._number, self.gauges(), started=step.started, paused=step.paused))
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
            self._emit(Report(self._number, self.gauges(), outputs=outputs, prefilled_tokens=prefilled))
        elif outcome == "full":
            self._emit(Report(self._number, self.gauges(), paused=self._scheduler.relieve()))
        elif not self._backend.limits.rewindable:
            for part in step.parts:
                self._cache.mark_emptied(part.job.claim)
        return True

    def gauges(self) -> Gauges:
        cache = self._cache
        return Gauges(cache.kv_bytes, cache.ram_bytes, cache.disk_bytes)

    def notice_cancel(self, request: int) -> None:
        """Cut the current step short if nobody else needs it. The `Cancel` itself must follow."""
        with self._interrupt_lock:
            self._cancelled.add(request)
            self._update_interrupt()

    def halt(self) -> None:
        with self._interrupt_lock:
            self._halted = True
            self._update_interrupt()

    def _run(self, step: Step) -> tuple[Outcome, list[list[Sample]]]:
        # Only plain attention survives an interrupted decode.
        interruptible = self._backend.limits.rewindable and not step.streams
        with self._interrupt_lock:
            self._interruptible = {part.job.request.request for part in step.chunks if interruptible}
            self._update_interrupt()
        return self._backend.run([part.entry() for part in step.parts])

    def _update_interrupt(self) -> None:
        useless = bool(self._interruptible) and self._interruptible <= self._cancelled
        self._backend.set_interrupted(self._halted or useless)
