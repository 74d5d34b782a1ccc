"""An accepted request. It outlives engines, and holds all that is needed to resume it on the next."""

import time
from collections.abc import Callable

from llama_actors.chat.prompts import Prompt
from llama_actors.chat.tokenizer import Tokenizer
from llama_actors.engine.protocol import Output, Sample, Submit
from llama_actors.errors import LlamaError
from llama_actors.generation.call import Call
from llama_actors.generation.options import Options
from llama_actors.replies import FinishReason, Logprob, Reply, Text, Timings, Usage


class Request:
    def __init__(
        self,
        call: Call,
        prompt: Prompt,
        options: Options,
        max_tokens: int,
        tokenizer: Tokenizer,
        on_end: Callable[[Reply | LlamaError], None],
        engine: int,
        owner: str | None,
    ) -> None:
        self.call = call
        self.engine = engine
        self.prompt_tokens = len(prompt.tokens)
        self.sent = False
        self.strikes = 0
        """Crashes that it has been running at since it last made progress."""
        self.progressed = False
        self.crashes: set[int] = set()
        self._prompt, self._options, self._max_tokens, self._owner = prompt, options, max_tokens, owner
        self._tokenizer = tokenizer
        self._on_end = on_end
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._logprobs: list[Logprob] = []
        self._logprobs_streamed = self._cached = self._drafted = self._accepted = 0
        self._times = [time.perf_counter()]  # Then when it started, and when its first token came.

    def command(self, number: int) -> Submit:
        options, prompt = self._options, self._prompt
        return Submit(
            self.engine,
            number,
            prompt.tokens,
            self._max_tokens,
            sampling=options.sampling,
            stop=options.stop,
            priority=options.priority,
            scope=options.scope,
            owner=self._owner,
            boundaries=prompt.boundaries,
            generated=tuple(self._tokens),
        )

    def start(self, cached_tokens: int) -> bool:
        """Return whether this is its first start, and not a resumption."""
        if first := len(self._times) == 1:
            self._times.append(time.perf_counter())
            self._cached = cached_tokens
        return first

    def take(self, output: Output) -> None:
        if output.samples:
            if not self._tokens:
                self._times.append(time.perf_counter())
            self.progressed, self.strikes = True, 0
            self._tokens += [sample[0] for sample in output.samples]
            self._drafted += output.drafted
            self._accepted += output.accepted
            if self._options.sampling.logprobs is not None:
                self._logprobs += map(self._logprob, output.samples)
        if output.text:
            self._pieces.append(output.text)
            self.call.emit(Text(output.text, logprobs=tuple(self._logprobs[self._logprobs_streamed :])))
            self._logprobs_streamed = len(self._logprobs)

    def end(self, ending: FinishReason | LlamaError) -> None:
        if isinstance(ending, LlamaError):
            ending.reply = self._reply("error")
            self._on_end(ending)
        else:
            self._on_end(self._reply(ending))

    def _reply(self, finish_reason: FinishReason) -> Reply:
        submitted, started, first_token, ended = (self._times + [time.perf_counter()] * 3)[:4]
        return Reply(
            text="".join(self._pieces),
            finish_reason=finish_reason,
            usage=Usage(
                prompt_tokens=self.prompt_tokens,
                cached_tokens=self._cached,
                completion_tokens=len(self._tokens),
                drafted_tokens=self._drafted,
                accepted_tokens=self._accepted,
            ),
            timings=Timings(
                queue_seconds=started - submitted,
                prompt_seconds=first_token - started,
                generation_seconds=ended - first_token,
            ),
            logprobs=tuple(self._logprobs),
        )

    def _logprob(self, sample: Sample) -> Logprob:
        token, logprob, alternatives = sample
        others = tuple(self._logprob((other, value, [])) for other, value in alternatives)
        return Logprob(token=token, piece=self._tokenizer.piece(token), logprob=logprob, alternatives=others)
