"""Chooses which jobs hold a slot, what each step computes, and what is kept of it. No I/O, and no clock."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from llama_actors.engine.backend import Backend, Entry, Masks, Tile
from llama_actors.engine.cache.index import common_length
from llama_actors.engine.cache.prefixes import PrefixCache
from llama_actors.engine.grammar import Matcher
from llama_actors.engine.job import Job
from llama_actors.engine.pacer import Pacer
from llama_actors.engine.protocol import ContextSettings, Ending, Output, Sample, Submit
from llama_actors.engine.speculation import Speculator
from llama_actors.engine.tiles import Tiles

MOST_OVERTAKES = 32
"""How many jobs in a row may go ahead of the one that has waited longest."""
_HEADROOM_TOKENS = 64
"""Room to grow that a job must find beyond its prompt, so that it is not paused as soon as it starts."""
_MOST_STEPS_PASSED_OVER = 4
_WORTH_WAITING_TOKENS = 8
"""A job waits for its leader only to save this many tokens, since waiting costs it a step."""


class WaitingLine:
    """Most urgent first, except that the oldest is not passed over for ever."""

    def __init__(self) -> None:
        self._by_age: OrderedDict[tuple[int, int], Job] = OrderedDict()
        self._urgencies: list[tuple[int, int]] = []  # In order.
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def add(self, job: Job) -> None:
        self._by_age[job.urgency] = job
        insort(self._urgencies, job.urgency)

    def first(self) -> Job:
        return self._oldest() if self._overtakes >= MOST_OVERTAKES else self._by_age[self._urgencies[0]]

    def admit(self, job: Job) -> None:
        self._overtakes = 0 if job is self._oldest() else self._overtakes + 1
        self.remove(job)

    def remove(self, job: Job) -> None:
        if self._by_age.pop(job.urgency, None):  # A job whose grammar is compiling has not joined yet.
            del self._urgencies[bisect_left(self._urgencies, job.urgency)]

    def _oldest(self) -> Job:
        return next(iter(self._by_age.values()))


class Admission:
    """A job is waiting, then admitted, then seated in a slot. Pausing sends it back to wait.

    Between admission and seating it waits for its prefix: from the disk, or from a leader that is
    computing the same tokens.
    """

    def __init__(self, slots: int, cache: PrefixCache, on_admit: Callable[[int], None]) -> None:
        self.admitted: list[Job] = []
        self._slots = slots
        self._cache = cache
        self._on_admit = on_admit
        self.waiting = WaitingLine()

    def remove(self, job: Job) -> None:
        if job in self.admitted:
            self.admitted.remove(job)
            self._cache.release(job)
        else:
            self.waiting.remove(job)

    def seat(self) -> None:
        """Admit and seat as many jobs as there is room for."""
        for job in self.admitted:
            if not job.slot:
                self._seat(job)
        while self.waiting and len(self.admitted) < self._slots:
            job = self.waiting.first()
            job.load_tokens()
            job.leader = self._elect_leader(job, self.admitted)
            if self.admitted and not self._fits(job):
                break
            self.waiting.admit(job)
            self.admitted.append(job)
            self._on_admit(job.request.request)
            self._seat(job)

    def pause_least_urgent(self) -> int:
        """Return the number of its request."""
        seated = [job for job in self.admitted if job.slot]
        if len(seated) < 2:
            raise RuntimeError("the KV cache has no room for even one request")
        job = max(seated, key=lambda job: job.urgency)
        self.admitted.remove(job)
        self._cache.release(job, paused=True)
        job.was_paused = True
        self.waiting.add(job)
        return job.request.request

    def _fits(self, job: Job) -> bool:
        promised = sum(map(self._cells_to_come, self.admitted))
        needed = len(job.tokens) if job.was_paused else self._cells_to_come(job)
        return promised + needed + min(job.allowance, _HEADROOM_TOKENS) <= self._cache.reclaimable_cells()

    def _cells_to_come(self, job: Job) -> int:
        return job.remaining - (job.leader[1] if job.leader and self._cache.shares else 0)

    def _elect_leader(self, job: Job, earlier: list[Job]) -> tuple[Job, int] | None:
        candidates = [
            (other, min(common_length(job.tokens, other.tokens), len(job.tokens) - 1))
            for other in earlier
            if other.scope == job.scope and other.request.priority >= job.request.priority
        ]
        return max(candidates, key=lambda candidate: candidate[1], default=None)

    def _seat(self, job: Job) -> None:
        earlier = self.admitted[: self.admitted.index(job)]
        if job.leader and job.leader[0] not in earlier:
            job.leader = self._elect_leader(job, earlier)
        if job.leader:
            leader, shared = job.leader
            if leader.computed < shared and shared - self._cache.reusable(job) >= _WORTH_WAITING_TOKENS:
                leader.boundaries.add(shared)
                return
        if self._cache.seat(job):
            job.leader, job.announced = None, False
            job.start_sampling()


@dataclass(slots=True)
class Part:
    """One job's share of a step: tokens that it already has, then any guesses at the next."""

    job: Job
    known: list[int]
    drafts: list[int] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)
    dropped: int = 0
    forced: bool = False
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        self.depth = self.job.computed

    @property
    def rows(self) -> int:
        return len(self.known) + len(self.drafts)

    @property
    def cells(self) -> int:
        """How many its rows attend to, in all."""
        return self.rows * (self.depth + self.rows // 2)

    @property
    def samples(self) -> int:
        return 1 + len(self.drafts) if len(self.known) == self.job.remaining else 0

    def entry(self) -> Entry:
        return self.job.slot_index, self.known + self.drafts, self.samples


@dataclass(slots=True)
class Step:
    streams: list[Part] = field(default_factory=list)
    chunks: list[Part] = field(default_factory=list)
    started: list[tuple[int, int]] = field(default_factory=list)
    paused: list[int] = field(default_factory=list)
    gives_way: bool = False
    tile: Tile | None = None
    """If so, the step is only one chunk of this. Few models take text and images in one batch."""

    @property
    def parts(self) -> list[Part]:
        return self.streams + self.chunks

    @property
    def masks(self) -> Masks:
        return {part.job.slot_index: part.masks for part in self.parts if part.masks}


class Scheduler:
    """A step is `plan`, `draft`, the backend's run, `apply` and `commit`."""

    def __init__(
        self, backend: Backend, cache: PrefixCache, settings: ContextSettings, on_admit: Callable[[int], None]
    ) -> None:
        self._backend = backend
        self._limits = backend.limits
        self._cache = cache
        self._admission = Admission(backend.limits.slots, cache, on_admit)
        self._pacer = Pacer(settings.step_budget_seconds, backend.limits)
        self._speculator = Speculator(backend, adaptive=settings.draft_tokens is None)
        self._jobs: dict[int, Job] = {}
        self._arrivals = count()
        self._cache_was_full = self._last_step_had_tile = False

    def submit(self, request: Submit, tiles: Tiles | None = None) -> None:
        """A request with a grammar joins the waiting line only at `set_matcher`."""
        job = self._jobs[request.request] = Job(request, next(self._arrivals), self._backend, tiles)
        self._cache.track(job)
        if request.grammar is None:
            self._admission.waiting.add(job)

    def set_matcher(self, request: int, matcher: Matcher) -> None:
        """The matcher has already been through the tokens that the request resumes from."""
        self._jobs[request].matcher = matcher
        self._admission.waiting.add(self._jobs[request])

    def end(self, request: int, ending: Ending, error: str = "") -> list[Output]:
        """Between steps a job's state is always in order, so this only has to let go of it."""
        if (job := self._jobs.get(request)) is None:
            return []
        self._finish(job)
        return [job.end(Output(request, error=error), ending)]

    def encoding_failure(self, request: int) -> BaseException | None:
        return job.tiles.failure if (job := self._jobs.get(request)) and job.tiles else None

    def stop_encoding(self) -> None:
        for job in self._jobs.values():
            if job.tiles:
                job.tiles.cancel()

    def plan(self) -> Step:
        step = Step()
        if not (self._cache_was_full and any(job.slot for job in self._admission.admitted)):
            self._admission.seat()
        self._cache_was_full = False
        while not self._cache.make_room(max(len(streams := self._seated(streaming=True)), 1)):
            step.paused.append(self._admission.pause_least_urgent())
        prompts = sorted(self._seated(streaming=False), key=_prefill_order)
        at_tiles, at_text = (
            [job for job in prompts if job.is_at_tile],
            [job for job in prompts if not job.is_at_tile],
        )
        if not (self._last_step_had_tile and (streams or at_text)):  # Tiles and text take turns.
            self._add_tile(step, at_tiles, len(streams))
        self._last_step_had_tile = step.tile is not None
        if not step.tile:
            step.streams = [Part(job, [job.tokens[-1]]) for job in streams]
            self._add_chunks(step, at_text)
        for job in (*(part.job for part in step.parts), *at_tiles):
            if not job.announced:
                job.announced = True
                step.started.append((job.request.request, job.computed))
        return step

    def draft(self, step: Step) -> None:
        """Add drafts, and the masks of the jobs that have a grammar."""
        rows = sum(len(part.known) for part in step.parts)
        wanted = min(len(step.streams) * self._limits.draft_tokens, self._limits.batch_size - rows)
        self._cache.make_room(rows + wanted)
        spare_rows = min(wanted, self._cache.free_cells - rows)
        drafts = self._speculator.draft([part.job for part in step.streams], spare_rows)
        for part in step.streams:
            part.drafts = drafts.get(part.job, [])
        for part in step.parts:
            if part.samples:
                part.masks = part.job.constrain(part.drafts)
        if self._limits.pads_drafts:  # Leave room for the backend to pad these drafts to the longest.
            drafting = [part for part in step.streams if part.drafts]
            for part in drafting:
                length = spare_rows // len(drafting)
                del part.drafts[length:], part.masks[length + 1 :]

    def apply(self, step: Step, results: list[list[Sample]]) -> list[Output]:
        outputs = []
        for part, samples in zip(step.parts, results, strict=True):
            if samples:
                output = part.job.take(samples)
                self._speculator.score(part.job, [sample[0] for sample in output.samples])
                output.drafted = len(part.drafts)
                part.dropped = output.drafted - output.accepted
                part.forced = not output.ending and len(output.samples) > len(samples)
                outputs.append(output)
        return outputs

    def commit(self, step: Step, outputs: list[Output]) -> None:
        """Put every sequence in order. Only after this may an ending be reported, or a slot reused."""
        dropped = [part.dropped for part in step.parts]
        if any(dropped) or (self._limits.drafter_has_weights and not step.tile):
            self._backend.commit(dropped)
        for part in step.parts:
            self._cache.extend(part.job, part.rows - part.dropped)
            if part.forced:
                part.job.start_sampling()
        for output in outputs:
            if output.ending:
                self._finish(self._jobs[output.request])

    def handle_full_cache(self) -> list[int]:
        """The run found no room, whatever our own count of cells says. Return any paused requests."""
        self._cache_was_full = True  # Or the next plan would undo this at once.
        return [] if self._cache.evict_one() else [self._admission.pause_least_urgent()]

    def record(self, step: Step, seconds: float) -> None:
        if prompt_rows := sum(len(part.known) for part in step.chunks):
            rows, cells = sum(part.rows for part in step.parts), sum(part.cells for part in step.parts)
            self._pacer.record(rows, prompt_rows, cells, seconds)
        else:
            self._speculator.record([len(part.drafts) for part in step.streams], seconds)

    def note_disturbance(self) -> None:
        self._pacer.note_disturbance()

    def _seated(self, *, streaming: bool) -> list[Job]:
        jobs = [job for job in self._admission.admitted if job.slot and (job.remaining == 1) == streaming]
        # In slot order, llama.cpp can more often reuse the last step's graph.
        return sorted(jobs, key=lambda job: job.slot_index)

    def _add_tile(self, step: Step, jobs: list[Job], streams: int) -> None:
        for job in jobs:
            assert job.tiles
            if (tile := job.tiles.ready_at(job.computed)) and not step.tile:
                size = self._rows_to_next_stop(job)
                if tile.causal:
                    size = min(size, self._pacer.pace(streams, job.computed, interruptible=False).rows)
                if not self._cache.make_room(size):
                    size = self._cache.free_cells if tile.causal else 0
                if size:
                    step.tile, step.chunks = tile, [_chunk(job, size)]

    def _rows_to_next_stop(self, job: Job) -> int:
        edge = job.tiles and job.tiles.next_edge(job.computed)
        return min(self._cache.next_stop(job), edge or len(job.tokens)) - job.computed

    def _add_chunks(self, step: Step, jobs: list[Job]) -> None:
        """Each prompt in turn takes what is left of the step's time, at the cost of its own depth."""
        streams, share_left, sizes = len(step.streams), 1.0, {}
        for job in jobs:
            pace = self._pacer.pace(streams, job.computed)
            sizes[job] = min(round(share_left * pace.rows), self._rows_to_next_stop(job))
            share_left = max(share_left - sizes[job] / pace.rows, 0)
            step.gives_way |= pace.gives_way and sizes[job] > 0
        rows = min(streams + sum(sizes.values()), self._limits.batch_size)
        self._cache.make_room(rows)
        rows = min(rows, self._cache.free_cells) - streams
        for job, wanted in sizes.items():
            size = min(wanted, rows)
            job.steps_passed_over = 0 if size else job.steps_passed_over + 1
            if size:
                step.chunks.append(_chunk(job, size))
                rows -= size

    def _finish(self, job: Job) -> None:
        del self._jobs[job.request.request]
        self._admission.remove(job)
        self._cache.untrack(job)
        if job.tiles:
            job.tiles.cancel()


def _chunk(job: Job, size: int) -> Part:
    return Part(job, job.tokens[job.computed : job.computed + size].tolist())


def _prefill_order(job: Job) -> tuple[int, int, int]:
    """Jobs that have been passed over too often go first, then by priority, then the shortest."""
    starving = job.steps_passed_over if job.steps_passed_over >= _MOST_STEPS_PASSED_OVER else 0
    return -starving, -job.request.priority, job.remaining
