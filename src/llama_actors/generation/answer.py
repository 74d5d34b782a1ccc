"""A request's life: make the prompt, decode a reply, run its tools, and repeat until it is answered."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, TypeAlias

from anyio.lowlevel import checkpoint_if_cancelled

from llama_actors.actors.tasks import in_thread
from llama_actors.chat.prompts import Expectation, Prompt, Prompts, Shaping
from llama_actors.engine.protocol import SHARED, Output, Sample, Sampling, Submit
from llama_actors.errors import ActorStopped, ContextOverflow, InvalidOutput
from llama_actors.generation.journal import Decoded, Recovered, RoundEnded, ToolsRan, with_results
from llama_actors.generation.observing import Observer
from llama_actors.generation.options import Options, parse_options
from llama_actors.generation.request import Request, RequestGroup
from llama_actors.generation.router import Router, Ticket
from llama_actors.log import Logger
from llama_actors.messages import Message, ToolCall
from llama_actors.replies import FinishReason, Logprob, Part, Reasoning, Reply, Text, Usage

log = Logger("llama_actors.model")
MakePrompt: TypeAlias = Callable[[list[Message], Shaping], Awaitable[Prompt]]
"""Takes the messages that earlier rounds have added."""


@dataclass(frozen=True, slots=True)
class Responder:
    """Answers a model's requests. It is made when the model first opens, and lasts through every restart."""

    requests: RequestGroup
    router: Router
    prompts: Prompts
    defaults: Sampling
    observer: Observer

    def check_open(self) -> None:
        self.router.check_usable()
        if not self.requests.takes_work:
            raise ActorStopped("the model is draining, and takes no new work")

    def parse(self, options: Mapping[str, Any]) -> Options:
        return parse_options(options, self.defaults, self.prompts.tokenizer.size)

    async def answer(
        self,
        request: Request,
        options: Options,
        make_prompt: MakePrompt,
        engine: int = SHARED,
        session: str | None = None,
        recovered: Recovered | None = None,
    ) -> None:
        """Add rounds to `request.rounds` until one needs no tool run. No slot is held between them.

        What is `recovered` from an earlier attempt is passed over.
        """
        shaping, added = options.shaping, list[Message]()
        request.options = options
        request.stopwatch.begin("prepare_seconds")
        if recovered and recovered.rounds:
            request.rounds += recovered.rounds
            request.stopwatch.add(recovered.rounds[-1].timings)
        if engine == SHARED:
            request.join_queue()
        in_stops = await self.prompts.control_tokens_in(options.stop)
        for number in count():
            prompt = await make_prompt(added, shaping)
            expectation = await self.prompts.expect(prompt, shaping)
            if in_stops:  # A stop string can match only text that is written out.
                expectation = replace(expectation, markers=expectation.markers + in_stops)
            if number == len(request.rounds):
                round_ = Round(request, prompt, expectation, options, self.prompts)
                if recovered and number == len(recovered.rounds):
                    round_.restore(recovered)
                await self._decode(request, round_, Ticket(engine, session))
            reply, toolbox = request.rounds[number], shaping.toolbox

            if not (reply.tool_calls and toolbox):
                if not reply.tool_calls and (expectation.constraint or shaping.forces_call):
                    value = await self._value(reply, expectation, shaping, options)
                    request.rounds[-1] = replace(reply, value=value)
                return

            if calls := [call for call in reply.pending_calls if toolbox.runs_at_once(call)]:
                ledger = request.recorder.ledger if request.recorder else None
                with request.out_of_queue():
                    results = await request.run_when_awaited(partial(toolbox.run, calls, ledger))
                request.record(ToolsRan(results))
                reply = request.rounds[-1] = with_results(reply, results)
            if reply.pending_calls:
                return
            added += reply.messages
            shaping = shaping.after_tools()

    async def _decode(self, request: Request, round_: "Round", ticket: Ticket) -> None:
        """Generate one round, across crashes and moves. However it ends, it joins `request.rounds`."""
        await checkpoint_if_cancelled()
        number, session = ticket.number, ticket.session
        log.debug("round started", round=number, session=session, prompt_tokens=len(round_.prompt.tokens))
        request.stopwatch.begin("queue_seconds")
        try:
            while not round_.ending:
                self.router.submit(ticket, round_.command(ticket))
                request.accept(ticket)
                async for output in ticket:  # It stops early if the replica is lost, or the ticket is moved.
                    round_.take(output)
        finally:
            if not (round_.ending or request.cancelled):
                request.recorder = None  # Ending here flushes text that whoever carries on will hold back.
            await self.router.withdraw(ticket)
            request.rounds.append(reply := round_.finish(ticket))
            request.record(RoundEnded(reply))
            log.debug("round ended", round=number, session=session, result=reply.finish_reason)
        await checkpoint_if_cancelled()

    async def _value(self, reply: Reply, expectation: Expectation, shaping: Shaping, options: Options) -> Any:
        """What a constrained answer stands for."""
        if reply.finish_reason == "length" and reply.reasoning and not reply.text:
            raise InvalidOutput(
                "the output was cut short during reasoning; raise max_tokens, or set thinking=False"
            )
        if reply.finish_reason == "length":
            raise InvalidOutput(f"the output was cut short by max_tokens or context_size: {reply.text!r}")
        if (constraint := expectation.constraint) is None or shaping.forces_call:
            raise InvalidOutput(f"the output is not a complete tool call: {reply.text!r}")
        try:
            return await in_thread(partial(constraint.parse, reply.text), self.prompts.grammar_threads)
        except InvalidOutput:
            if options.stop and not constraint.is_json:
                return None  # The caller's own stop string ended the text early.
            raise


class Round:
    """One prompt, and the reply to it so far. That is all that is needed to resume on another engine."""

    def __init__(
        self, request: Request, prompt: Prompt, expectation: Expectation, options: Options, prompts: Prompts
    ) -> None:
        if (room := prompts.context_size - len(prompt.tokens)) < 1:
            raise ContextOverflow(len(prompt.tokens), prompts.context_size)
        self.prompt = prompt
        self.ending: FinishReason | None = None
        self._request = request
        self._expectation = expectation
        self._options = options
        self._max_tokens = min(options.max_tokens or room, room)
        self._tokenizer = prompts.tokenizer
        self._tokens: list[int] = []
        self._parts: list[Part] = []
        self._logprobs: list[Logprob] = []
        self._logprobs_streamed = self._drafted = self._accepted = 0
        self._stop_string: str | None = None

    def command(self, ticket: Ticket) -> Submit:
        return Submit(
            ticket.engine,
            ticket.number,
            self.prompt.tokens,
            self._max_tokens,
            sampling=self._options.sampling,
            stop=self._options.stop,
            priority=self._options.priority,
            scope=self._options.scope,
            owner=ticket.session,
            boundaries=self.prompt.boundaries,
            generated=tuple(self._tokens),
            grammar=self._expectation.grammar,
            markers=self._expectation.markers,
            pictures=self.prompt.pictures,
            projector=self.prompt.projector,
        )

    def take(self, output: Output) -> None:
        self._drafted += output.drafted
        self._accepted += output.accepted
        ending = output.ending if output.ending in ("stop", "length", "cancelled") else None
        self._request.record(decoded := Decoded(output.samples, output.text, ending, output.stop))
        self._emit(self._read(decoded))

    def restore(self, recovered: Recovered) -> None:
        """The parser reads the text again, but the events stay those that readers have had."""
        for decoded in recovered.decoded:
            self._read(decoded)
        self._parts = recovered.parts.copy()
        self._logprobs_streamed = sum(len(part.logprobs) for part in self._parts if isinstance(part, Text))
        if not self.ending and len(self._tokens) >= self._max_tokens:  # There is less room than there was.
            self.ending = "length"

    def finish(self, ticket: Ticket) -> Reply:
        for output in ticket.outputs:  # What the engine wrote before a cancel reached it.
            self.take(output)
        if parser := self._expectation.parser:
            self._emit(parser.finish())
        text, reasoning = text_of(Text, self._parts), text_of(Reasoning, self._parts)
        calls = tuple(part for part in self._parts if isinstance(part, ToolCall))
        stopwatch = self._request.stopwatch
        if ticket.started_at:
            stopwatch.begin("prompt_seconds", ticket.started_at)
        if ticket.first_token_at:
            stopwatch.begin_generation(ticket.first_token_at)
        return Reply(
            text=text,
            reasoning=reasoning,
            tool_calls=calls,
            messages=(Message("assistant", text, reasoning=reasoning, tool_calls=calls),),
            finish_reason="tool_calls" if calls and self.ending == "stop" else self.ending or "error",
            usage=Usage(
                prompt_tokens=len(self.prompt.tokens),
                cached_tokens=min(ticket.cached_tokens, len(self.prompt.tokens)),
                completion_tokens=len(self._tokens),
                drafted_tokens=self._drafted,
                accepted_tokens=self._accepted,
            ),
            timings=stopwatch.read(),  # Those of all rounds so far, for whoever may have to carry on.
            stop_string=self._stop_string,
            logprobs=tuple(self._logprobs),
        )

    def _read(self, decoded: Decoded) -> Sequence[Part]:
        self._tokens += [sample[0] for sample in decoded.samples]
        if self._options.sampling.logprobs is not None:
            self._logprobs += map(self._logprob, decoded.samples)
        if decoded.ending:
            self.ending, self._stop_string = decoded.ending, decoded.stop
        if not decoded.text:
            return ()
        return parser.feed(decoded.text) if (parser := self._expectation.parser) else [Text(decoded.text)]

    def _emit(self, parts: Sequence[Part]) -> None:
        for part in parts:
            if isinstance(part, Text) and self._logprobs_streamed < len(self._logprobs):
                part = Text(part.text, logprobs=tuple(self._logprobs[self._logprobs_streamed :]))
                self._logprobs_streamed = len(self._logprobs)
            # A reader may change the arguments of the call that it is given.
            self._parts.append(deepcopy(part) if isinstance(part, ToolCall) else part)
            self._request.emit(part)

    def _logprob(self, sample: Sample) -> Logprob:
        token, logprob, alternatives = sample
        others = tuple(self._logprob((other, value, [])) for other, value in alternatives)
        return Logprob(token=token, piece=self._tokenizer.piece(token), logprob=logprob, alternatives=others)


def text_of(kind: type[Text] | type[Reasoning], parts: Sequence[Part]) -> str:
    return "".join(part.text for part in parts if isinstance(part, kind))
