"""An accepted request. It outlives engines, and holds all that is needed to resume it on the next."""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from itertools import compress, count

from llama_actors.chat.prompts import Prompt
from llama_actors.chat.shaping import Expectation
from llama_actors.engine.protocol import Output, Sample, Submit
from llama_actors.errors import LlamaError
from llama_actors.generation.call import Call
from llama_actors.generation.options import Options
from llama_actors.hosting.replicas import Crash
from llama_actors.llama.tokenizer import Tokenizer
from llama_actors.messages import Message, ToolCall
from llama_actors.replies import FinishReason, Logprob, Reasoning, Reply, Text, Timings, Usage

_numbers = count()  # Shared by all models, so that a log needs no more to tell requests apart.


class Request:
    def __init__(
        self,
        call: Call,
        prompt: Prompt,
        expectation: Expectation,
        options: Options,
        max_tokens: int,
        tokenizer: Tokenizer,
        on_end: Callable[[Reply | LlamaError], None],
        engine: int,
        owner: str | None,
    ) -> None:
        self.number = next(_numbers)
        self.call = call
        self.engine = engine
        self.prompt_tokens = len(prompt.tokens)
        self.strikes = 0
        """Crashes that it has been running at since it last made progress."""
        self.progressed = False
        self.crashes: list[Crash] = []
        self._prompt, self._options, self._max_tokens, self.owner = prompt, options, max_tokens, owner
        self._tokenizer = tokenizer
        self._on_end = on_end
        self._expectation = expectation
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []
        self._logprobs: list[Logprob] = []
        self._logprobs_streamed = self._cached = self._drafted = self._accepted = 0
        self._times = [time.perf_counter()]  # Then when it started, and when its first token came.

    @cached_property
    def turn_marks(self) -> list[int]:
        """A hash of the prompt up to the end of each of its turns. A chat's next prompt shares them all."""
        tokens, ends = self._prompt.tokens, self._tokenizer.end_tokens
        marks, start = [hash(self._options.scope)], 0
        for end in compress(count(1), map(ends.__contains__, tokens)):
            marks.append(hash((marks[-1], *tokens[start:end])))
            start = end
        return marks[1:]

    def command(self) -> Submit:
        options, prompt = self._options, self._prompt
        return Submit(
            self.engine,
            self.number,
            prompt.tokens,
            self._max_tokens,
            sampling=options.sampling,
            stop=options.stop,
            priority=options.priority,
            scope=options.scope,
            owner=self.owner,
            boundaries=prompt.boundaries,
            generated=tuple(self._tokens),
            grammar=self._expectation.grammar,
            markers=self._expectation.markers,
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
            parser = self._expectation.parser
            self._pass_on(parser.feed(output.text) if parser else [Text(output.text)])

    def end(self, ending: FinishReason | LlamaError) -> Reply:
        if parser := self._expectation.parser:
            self._pass_on(parser.finish())
        if isinstance(ending, LlamaError):
            reply = ending.reply = self._reply("error")
            self._on_end(ending)
        else:
            self._on_end(reply := self._reply("tool_calls" if ending == "stop" and self._calls else ending))
        return reply

    def _pass_on(self, parts: Sequence[Text | Reasoning | ToolCall]) -> None:
        for part in parts:
            match part:
                case Text(text):
                    self._pieces.append(text)
                    if logprobs := tuple(self._logprobs[self._logprobs_streamed :]):
                        part, self._logprobs_streamed = Text(text, logprobs=logprobs), len(self._logprobs)
                case Reasoning(text):
                    self._reasoning.append(text)
                case ToolCall():
                    self._calls.append(
                        deepcopy(part)
                    )  # The reader may change the arguments that it is given.
            self.call.emit(part)

    def _reply(self, finish_reason: FinishReason) -> Reply:
        submitted, started, first_token, ended = (self._times + [time.perf_counter()] * 3)[:4]
        text, reasoning, calls = "".join(self._pieces), "".join(self._reasoning), tuple(self._calls)
        return Reply(
            text=text,
            reasoning=reasoning,
            tool_calls=calls,
            messages=(Message("assistant", text, reasoning=reasoning, tool_calls=calls),),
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
