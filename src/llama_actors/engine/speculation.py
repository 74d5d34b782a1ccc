"""Guesses at a stream's next tokens, for the model to verify in one step.

A guess never becomes output by itself: the request's own sampler has to choose the same token.
"""

from collections.abc import Iterator
from itertools import takewhile

from llama_actors.engine.backend import Backend
from llama_actors.engine.cache.index import Tokens
from llama_actors.engine.job import Job

_MATCH_LENGTHS = (8, 4, 2)
_MOST_SEARCHES = 16
"""The search is in bytes, so it may find matches that straddle tokens, and a prompt may be full of them."""
_STEPS_TO_FORGET = 2000
"""So that one slow step cannot rule a length out for good."""
_PLAIN_INTERVAL = 16
"""One step in so many has no drafts. If a slow one were never measured again, drafts would seem free."""
_PRIOR_GUESSES = 3
"""The weight of a drafter's usual acceptance, so that one or two lucky guesses start nothing."""
_MEMORY = 0.95
"""How much of a job's record of hits survives each new guess."""


def _continuation(tokens: Tokens, count: int) -> list[int]:
    """Prompt lookup: guess that the latest tokens go on as they did the last time they appeared."""
    data, width = tokens.tobytes(), tokens.itemsize
    for length in _MATCH_LENGTHS:
        ending = data[-length * width :]
        at = len(data) - width - len(ending) + 1
        for _ in range(_MOST_SEARCHES):
            at = data.rfind(ending, 0, at + len(ending) - 1)
            if at < 0:
                break
            if at % width == 0:
                # A match close to the end means a loop, so what follows it repeats.
                after = tokens[at // width + length :][:count]
                following = list(takewhile(lambda token: token >= 0, after))  # An image's are negative.
                return (following * count)[:count]
    return []


class Speculator:
    """Chooses how far each stream drafts: a fixed length, or whatever gives the most tokens a second."""

    def __init__(self, backend: Backend, *, adaptive: bool) -> None:
        self._backend = backend
        self._has_weights = backend.limits.drafter_has_weights
        self._prior_acceptance = 0.7 if self._has_weights else 0.3
        self._probe_interval = 8 if self._has_weights else 1
        """Every this many steps, a stream that is not drafting makes a guess anyway, only to be scored."""
        self._least_gain = 1.0 if self._has_weights else 1.1
        """Lookup needs a margin, since it costs nothing while it does not draft."""
        self._longest = backend.limits.draft_tokens
        self._lengths = [n for n in range(1, self._longest + 1) if n < 4 or n % 4 == 3 or n == self._longest]
        """Those worth measuring. With the pending token, the longer ones fill whole tiles of four rows."""
        self._adaptive = adaptive
        self._steps = 0
        self._plain_seconds: dict[int, float] = {}  # A step without drafts, by its number of streams.
        self._costs: dict[tuple[int, int], float] = {}  # By streams, and drafts for each.

    def draft(self, streams: list[Job], spare_rows: int) -> dict[Job, list[int]]:
        if not self._longest:
            return {}
        self._steps += 1
        probe = self._adaptive and self._steps % self._probe_interval == 0
        lengths = {}
        for job in streams:
            lengths[job] = min(self._best_length(job, len(streams)), job.allowance - 1, spare_rows)
            spare_rows -= lengths[job]
        wanted = [(job, length or 1) for job, length in lengths.items() if length or probe]
        # A drafter has no tokens to read for an image, so it stops following there, and lookup takes over.
        followed = {job: count for job, count in wanted if self._has_weights and not job.tiles}
        requests = [(job.slot_index, job.tokens[-1], count) for job, count in followed.items()]
        guesses = dict(zip(followed, self._backend.draft(requests) if requests else [], strict=True))
        for job, count in wanted:
            job.guess = guesses[job] if job in guesses else _continuation(job.tokens, count)
        return {job: job.guess[: lengths[job]] for job, _ in wanted}

    def score(self, job: Job, sampled: list[int]) -> None:
        guess, job.guess = job.guess, []
        for guessed, token in zip(guess, sampled, strict=False):
            job.hits = job.hits * _MEMORY + (guessed == token)
            job.guesses = job.guesses * _MEMORY + 1

    def record(self, drafts: list[int], seconds: float) -> None:
        """Learn from a step that held no prompt tokens. `drafts` has each stream's number of them."""
        streams, drafting = len(drafts), sum(map(bool, drafts))
        plain = self._plain_seconds.get(streams)
        if not drafting:
            mean = plain + (seconds - plain) / 4 if plain else seconds
            self._plain_seconds[streams] = min(mean, 1.25 * seconds)  # This forgets a disturbance at once.
        elif plain:
            length = round(sum(drafts) / drafting)
            measured = min(max((seconds / plain - 1) * streams / drafting, 0), 2 * length)
            known = self._costs.get((streams, length), measured)
            self._costs[streams, length] = known + (measured - known) / 4
        if self._steps % _STEPS_TO_FORGET == 0:
            self._costs.clear()

    def _costs_by_length(self, streams: int) -> Iterator[tuple[int, float]]:
        """What each number of drafts adds to a stream's share of a step, as a multiple of that share.

        It is far from linear, since kernels favour some numbers of rows. So each length is measured by
        itself. Until then the guess is hopeful: less so the fuller the batch is, and more so if shorter
        drafts have proved cheap.
        """
        per_row = streams / (streams + 3)
        for length in self._lengths:
            cost = self._costs.get((streams, length), length * per_row)
            per_row = min(per_row, cost / length)
            yield length, cost

    def _best_length(self, job: Job, streams: int) -> int:
        if not self._adaptive:
            return self._longest
        if streams not in self._plain_seconds or self._steps % _PLAIN_INTERVAL == 2:
            return 0
        acceptance = (job.hits + _PRIOR_GUESSES * self._prior_acceptance) / (job.guesses + _PRIOR_GUESSES)
        best, best_gain = 0, self._least_gain
        for length, cost in self._costs_by_length(streams):
            expected_tokens = sum(acceptance**accepted for accepted in range(length + 1))
            if (gain := expected_tokens / (1 + cost)) > best_gain:
                best, best_gain = length, gain
        return best
