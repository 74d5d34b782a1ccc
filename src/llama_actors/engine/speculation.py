"""Guesses at a stream's next tokens, for the model to verify in one step.

A guess never becomes output by itself: the request's own sampler has to choose the same token.
"""

from collections.abc import Sequence
from typing import Protocol

from llama_actors.engine.backend import Backend
from llama_actors.engine.job import Job
from llama_actors.engine.tokens import Tokens

_MATCH_LENGTHS = (8, 4, 2)
_MEMORY = 0.9
"""How much of a job's record of hits survives each new guess."""


class Drafter(Protocol):
    prior_acceptance: float
    probe_interval: int
    """Every this many steps, a stream that is not drafting makes a guess anyway, only to be scored."""

    def draft(self, wanted: Sequence[tuple[Job, int]]) -> list[list[int]]: ...


class HeadDrafter:
    prior_acceptance = 0.7
    probe_interval = 8

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def draft(self, wanted: Sequence[tuple[Job, int]]) -> list[list[int]]:
        return self._backend.draft([(job.claim.index, job.tokens[-1], count) for job, count in wanted])


class LookupDrafter:
    """Guesses that the latest tokens go on as they did the last time they appeared."""

    prior_acceptance = 0.3
    probe_interval = 1

    def draft(self, wanted: Sequence[tuple[Job, int]]) -> list[list[int]]:
        return [_continuation(job.tokens, count) for job, count in wanted]


def _continuation(tokens: Tokens, count: int) -> list[int]:
    data, width = tokens.tobytes(), tokens.itemsize
    for length in _MATCH_LENGTHS:
        ending = data[-length * width :]
        at = data.rfind(ending, 0, len(data) - width)
        while at >= 0 and at % width:
            at = data.rfind(ending, 0, at + len(ending) - 1)
        if at >= 0:
            # A match close to the end means a loop, so what follows it repeats.
            following = tokens[at // width + length :][:count].tolist()
            return (following * count)[:count]
    return []


class Speculator:
    """Chooses how far each stream drafts: a fixed length, or whatever gives the most tokens a second."""

    def __init__(self, backend: Backend, *, adaptive: bool) -> None:
        self._drafter = HeadDrafter(backend) if backend.limits.drafter == "mtp" else LookupDrafter()
        self._longest = backend.limits.draft_tokens
        self._adaptive = adaptive
        self._guesses: dict[Job, list[int]] = {}
        self._steps = 0
        self._plain_seconds: dict[int, float] = {}  # A step without drafts, by its number of streams.
        self._draft_costs: dict[int, float] = {}  # One draft row, as a share of a stream's part of that.

    def draft(self, streams: list[Job], spare_rows: int) -> dict[Job, list[int]]:
        self._guesses = {}
        if not self._longest:
            return {}
        self._steps += 1
        probe = self._adaptive and self._steps % self._drafter.probe_interval == 0
        lengths = {}
        for job in streams:
            lengths[job] = min(self._best_length(job, len(streams)), job.allowance - 1, spare_rows)
            spare_rows -= lengths[job]
        if wanted := [(job, length or 1) for job, length in lengths.items() if length or probe]:
            guesses = self._drafter.draft(wanted)
            self._guesses = {job: guess for (job, _), guess in zip(wanted, guesses, strict=True)}
        return {job: guess[: lengths[job]] for job, guess in self._guesses.items()}

    def score(self, job: Job, sampled: list[int]) -> None:
        for guessed, token in zip(self._guesses.get(job, ()), sampled, strict=False):
            job.hits = job.hits * _MEMORY + (guessed == token)
            job.guesses = job.guesses * _MEMORY + 1

    def record(self, streams: int, draft_rows: int, seconds: float) -> None:
        """Learn from a step that held no prompt tokens."""
        plain = self._plain_seconds.get(streams)
        cost = self._draft_cost(streams)
        if not draft_rows:
            self._plain_seconds[streams] = seconds if plain is None else plain + (seconds - plain) / 4
            self._draft_costs[streams] = cost * 0.998  # So that one slow step cannot end drafting for good.
        elif plain:
            measured = (seconds / plain - 1) * streams / draft_rows
            self._draft_costs[streams] = cost + (min(max(measured, 0.02), 1.5) - cost) / 4

    def _draft_cost(self, streams: int) -> float:
        # Until it is measured: the fuller the batch, the less arithmetic is left idle for drafts.
        return self._draft_costs.get(streams, streams / (streams + 2))

    def _best_length(self, job: Job, streams: int) -> int:
        if not self._adaptive:
            return self._longest
        if streams not in self._plain_seconds:
            return 0
        acceptance = (job.hits + self._drafter.prior_acceptance) / (job.guesses + 1)
        cost = self._draft_cost(streams)
        length, expected_tokens = 0, 1.0
        # One more draft pays while it adds tokens faster than the step makes them already.
        while length < self._longest:
            gain = acceptance ** (length + 1)
            if gain / cost <= expected_tokens / (1 + cost * length):
                break
            length, expected_tokens = length + 1, expected_tokens + gain
        return length
