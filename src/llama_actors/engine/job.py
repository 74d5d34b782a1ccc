"""A round as its engine sees it, and the turning of its tokens into text that is safe to stream."""

from __future__ import annotations

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property

from llama_actors.engine.backend import Backend
from llama_actors.engine.cache.index import pack
from llama_actors.engine.cache.prefixes import Claim
from llama_actors.engine.grammar import GrammarError, Matcher
from llama_actors.engine.protocol import Ending, Output, Sample, Submit
from llama_actors.engine.tiles import Tiles


class TextAssembler:
    """Holds back half a character, and whatever may turn out to begin a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stop: str | None = None
        """The stop string that has ended the text."""
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def add(self, piece: bytes) -> str:
        """Return the text that this piece makes final."""
        text, start = self._held + self._decoder.decode(piece), 0
        if not self._held and self._index.first_characters.isdisjoint(text):
            return text
        # The stop that ends first wins, so the result does not depend on how tokens split the text.
        for end in range(len(self._held) + 1, len(text) + 1):
            start = self._index.start_of_partial(text, start, end)
            if start < end and self._index.ends_with_stop(text[start:end]):
                self._held = ""
                self.stop = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                return text[: end - len(self.stop)]
        self._held = text[start:]
        return text[:start]

    def resume(self, latest_first: Iterable[bytes]) -> None:
        """Continue after pieces that held no stop. Only the last few can begin one, so no more are read."""
        longest, tail = max(map(len, self._stops), default=0), b""
        for piece in latest_first:
            tail = piece + tail
            if len(tail) > 4 * (longest + 2):  # A character has up to four bytes, and each end may split one.
                break
        text = self._decoder.decode(tail)
        self._held = text[self._index.start_of_partial(text, max(len(text) - longest, 0), len(text)) :]

    def flush(self) -> str:
        """Return the held text, now that no stop string can follow. Half a character is dropped."""
        held, self._held = self._held, ""
        return held

    @cached_property
    def _index(self) -> _StopIndex:
        return _StopIndex(self._stops)


class _StopIndex:
    """Stop strings in sorted order, forwards and backwards, so that each question is one binary search."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.first_characters = {stop[0] for stop in stops}
        self._forwards = sorted(stops)
        self._backwards: list[str] = []  # Without those that end with another, which would hide it.
        for stop in sorted(stop[::-1] for stop in stops):
            if not (self._backwards and stop.startswith(self._backwards[-1])):
                self._backwards.append(stop)

    def start_of_partial(self, text: str, start: int, end: int) -> int:
        """The first position from `start` on at which the text up to `end` begins a stop, or else `end`."""
        for at in range(start, end):
            if text[at] in self.first_characters:
                part = text[at:end]
                if self._forwards[bisect_left(self._forwards, part) % len(self._forwards)].startswith(part):
                    return at
        return end

    def ends_with_stop(self, text: str) -> bool:
        backwards = text[::-1]
        return backwards.startswith(self._backwards[bisect_right(self._backwards, backwards) - 1])


MOST_FORCED_TOKENS = 512
"""How many tokens a grammar may add to a job in one step. Later steps add the rest."""


class Job(Claim):
    """Everything here follows from the tokens so far, which is why pausing and resuming are cheap."""

    def __init__(self, request: Submit, arrival: int, backend: Backend, tiles: Tiles | None = None) -> None:
        super().__init__(request.scope, request.owner, set(request.boundaries))
        self.request = request
        self.tiles = tiles
        self.urgency = (-request.priority, arrival)
        """Lowest first."""
        self.leader: tuple[Job, int] | None = None
        """A job that is about to compute this many of our tokens."""
        self.was_paused = False
        self.announced = False
        """Whether its start has been reported since it last took a slot."""
        self.steps_passed_over = 0
        self.guess: list[int] = []
        """What the drafter expects this step to sample."""
        self.hits = self.guesses = 0.0
        """How many recent draft tokens were right, and how many there were."""
        self._backend = backend
        self.matcher: Matcher | None = None
        self._grammar_error = ""
        self._text = TextAssembler(request.stop)
        if request.generated:
            self._text.resume(map(self._piece, reversed(request.generated)))

    @property
    def produced(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def allowance(self) -> int:
        """How many more tokens it may produce."""
        return self.request.max_tokens - self.produced

    @property
    def remaining(self) -> int:
        """Tokens to decode before the next can be sampled. A running stream has one."""
        return len(self.tokens) - self.computed

    @property
    def is_at_tile(self) -> bool:
        return self.tokens[self.computed] < 0

    def load_tokens(self) -> None:
        """This is put off until admission, so that thousands of jobs can arrive in one step."""
        if not self.tokens:
            self.tokens = pack([*self.request.prompt, *self.request.generated])

    def start_sampling(self) -> None:
        """The sampler follows only the tokens that it chose itself, so after any others it starts anew."""
        sampling = self.request.sampling
        recent = self.tokens[max(len(self.tokens) - sampling.penalty_window, 0) :]
        text = [token for token in recent if token >= 0] if self.tiles else recent
        self._backend.start_sampling(self.slot_index, sampling, text, self.produced)

    def constrain(self, drafts: list[int]) -> list[bytes]:
        """Cut the drafts to what the grammar allows, and return a mask for each sample, or none."""
        if self.matcher is None:
            return []
        try:
            allowed, masks = self.matcher.masks_along(drafts)
        except GrammarError as error:
            allowed, masks, self._grammar_error = 0, [], str(error)
        del drafts[allowed:]
        return masks

    def take(self, samples: list[Sample]) -> Output:
        """Keep samples up to the first that ends the request, then any tokens that the grammar forces."""
        output = Output(self.request.request)
        try:
            if self._grammar_error:
                raise GrammarError(self._grammar_error)
            self._append(samples, output)
            output.accepted = max(len(output.samples) - 1, 0)  # The last is not decoded yet, so was no draft.
            # A forced token has no logprob, so a request that wants them samples every token.
            if self.matcher and not output.ending and self.request.sampling.logprobs is None:
                self._append(((token, 0.0, []) for token in self.matcher.forced(MOST_FORCED_TOKENS)), output)
        except GrammarError as error:
            output.error = str(error)
            self.end(output, "refused")
        return output

    def end(self, output: Output, ending: Ending) -> Output:
        output.text += self._text.flush()
        output.ending, output.stop = ending, self._text.stop
        return output

    def _append(self, samples: Iterable[Sample], output: Output) -> None:
        for sample in samples:
            if ending := self._append_one(sample, output):
                self.end(output, ending)
                return

    def _append_one(self, sample: Sample, output: Output) -> Ending | None:
        if (token := sample[0]) < 0:
            output.error = "no token can be chosen: the model's logits are not numbers, or all are banned"
            return "failed"
        if self.matcher:
            self.matcher.accept([token])
        output.samples.append(sample)
        self.tokens.append(token)
        output.text += self._text.add(self._piece(token))
        if self._text.stop or token in self._backend.end_tokens or (self.matcher and self.matcher.finished):
            return "stop"
        return None if self.allowance else "length"

    def _piece(self, token: int) -> bytes:
        if token in self._backend.end_tokens:
            return b""
        return self._backend.piece(token, token in self.request.markers)
