"""A request, as its engine sees it."""

from __future__ import annotations

from llama_actors.engine.backend import Backend
from llama_actors.engine.cache.prefixes import Claim
from llama_actors.engine.protocol import Ending, Output, Sample, Submit
from llama_actors.engine.text import TextAssembler
from llama_actors.engine.tokens import pack


class Job:
    """Everything here follows from the tokens so far, which is why pausing and resuming are cheap."""

    def __init__(self, request: Submit, arrival: int, backend: Backend) -> None:
        self.request = request
        self.urgency = (-request.priority, arrival)
        """Lowest first."""
        self.tokens = pack(request.prompt)
        self.claim = Claim(request.scope, request.owner, self.tokens, set(request.boundaries))
        self.leader: tuple[Job, int] | None = None
        """A job that is about to compute this many of our tokens."""
        self.was_paused = False
        self.steps_passed_over = 0
        self.hits = self.guesses = 0.0
        """Of recent draft tokens."""
        self._backend = backend
        self._text = TextAssembler(request.stop)
        for token in request.generated:
            self._append(token)

    @property
    def produced(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def allowance(self) -> int:
        """How many more tokens it may produce."""
        return self.request.max_tokens - self.produced

    @property
    def computed(self) -> int:
        return len(self.claim.slot.tokens) if self.claim.slot else 0

    @property
    def remaining(self) -> int:
        """Tokens to decode before the next can be sampled. A running stream has one."""
        return len(self.tokens) - self.computed

    def take(self, samples: list[Sample]) -> Output:
        """Keep samples up to the first that ends the request."""
        output = Output(self.request.request)
        for sample in samples:
            if (token := sample[0]) < 0:
                return self.end(output, "failed")
            output.samples.append(sample)
            output.text += self._append(token)
            if self._text.stopped or token in self._backend.end_tokens:
                return self.end(output, "stop")
            if not self.allowance:
                return self.end(output, "length")
        return output

    def end(self, output: Output, ending: Ending) -> Output:
        output.text += self._text.flush()
        output.ending = ending
        return output

    def _append(self, token: int) -> str:
        self.tokens.append(token)
        return "" if token in self._backend.end_tokens else self._text.add(self._backend.piece(token))
