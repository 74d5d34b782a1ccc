"""A call's rounds: generate, have the caller run the tools, and generate again, until there is an answer."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypeAlias

import anyio

from llama_actors.actors.tasks import Signal, in_thread
from llama_actors.chat.prompts import Prompt
from llama_actors.chat.shaping import Shaping
from llama_actors.chat.tools import Toolbox
from llama_actors.constraints.constraint import Constraint
from llama_actors.engine.protocol import SHARED
from llama_actors.errors import InvalidOutput, LlamaError, afresh
from llama_actors.generation.call import Call
from llama_actors.generation.options import Options
from llama_actors.generation.service import Service
from llama_actors.messages import Message, ToolCall
from llama_actors.replies import Reply, Timings, Usage

MakePrompt: TypeAlias = Callable[[list[Message], Shaping], Awaitable[Prompt]]
"""Takes the messages that earlier rounds have added."""

_ABANDONMENT_CHECK_SECONDS = 0.5


class Exchange:
    """No slot is held between rounds. `finish` belongs in a task that the library owns."""

    def __init__(
        self,
        service: Service,
        call: Call,
        options: Options,
        make_prompt: MakePrompt,
        engine: int = SHARED,
        owner: str | None = None,
    ) -> None:
        self.settled: list[Message] = []
        """The messages of the rounds whose tools have all answered."""
        self.read_when_settled = 0
        self._service, self._call, self._options, self._make_prompt = service, call, options, make_prompt
        self._submit = partial(service.submit, engine=engine, owner=owner)
        self._shaping = options.shaping
        self._rounds: list[Reply] = []
        self._round: Call | None = None
        self._constraint: Constraint | None = None
        self._place = ExitStack()

    async def begin(self, on_end: Callable[[Reply | LlamaError], None] | None = None) -> None:
        """Submit the next round, unless the call is cancelled first."""
        self._round = round_ = Call(streaming=False)
        on_end = on_end or round_.end
        self._place.enter_context(self._service.place_in_queue(first=not self._rounds))
        with self._place, self._call.serving():
            prompt = await self._make_prompt(self.settled, self._shaping)
            expectation = await self._service.prompts.expect(prompt, self._shaping)
            self._constraint = expectation.constraint
            self._submit(self._call, prompt, expectation, self._options, on_end)
            return
        on_end(Reply(finish_reason="cancelled"))

    @contextmanager
    def out_of_queue(self) -> Iterator[None]:
        """For the caller's own code inside `make_prompt`, which may need this place to use the model.

        As after a round of tools, the place is then taken back without a refusal.
        """
        self._place.close()
        yield
        self._place.enter_context(self._service.place_in_queue(first=False))

    async def finish(self) -> Reply:
        """After `begin`. An error of ours carries the rounds so far."""
        try:
            while True:
                self._rounds.append(last := await self._round_ending())
                toolbox = self._shaping.toolbox
                if self._call.cancelled or not (last.tool_calls and toolbox and toolbox.runs):
                    break
                if (results := await self._results(toolbox, last.tool_calls)) is None:
                    break
                self._rounds[-1] = replace(last, messages=(*last.messages, *results))
                self.settled += self._rounds[-1].messages
                self.read_when_settled = len(self._call.read)
                self._shaping = self._shaping.after_tools()
                await self.begin()
            value = None if self._call.cancelled else await self._value(last)
        except LlamaError as error:
            if self._rounds or error.reply:
                error.reply = _joined([*self._rounds, *filter(None, [error.reply])])
            raise
        reply = _joined(self._rounds)
        if self._call.cancelled:
            return replace(reply, finish_reason="cancelled")
        return replace(reply, value=value)

    async def finish_call(self) -> None:
        try:
            self._call.end(await self.finish())
        except Exception as error:
            self._call.end(error)
        finally:
            if stopped := self._service.engines.stopped:
                self._call.end(afresh(stopped))

    async def _round_ending(self) -> Reply:
        """Whatever happens to this task, it does not go on before the engine has let go of the sequence."""
        round_ = self._round
        assert round_
        try:
            return await round_.result()
        finally:
            if round_.ending is None:
                self._call.cancel()
                with anyio.CancelScope(shield=True):
                    while round_.ending is None:
                        await round_.changed.wait()

    async def _results(self, toolbox: Toolbox, calls: tuple[ToolCall, ...]) -> list[Message] | None:
        """Return `None` if the call is cancelled, as it is when a tool raises."""
        call, answered = self._call, Signal()
        results: list[Message] = []

        async def run_tools() -> None:
            try:
                with call.serving():
                    results.extend(await toolbox.run(calls))
            except Exception:
                # A failed turn is not a cancelled one, and nothing of it is kept.
                call.forgets_unread = False
                raise
            finally:
                if not results:
                    call.cancel()
                answered.notify()

        call.interlude, call.on_cancel = run_tools, answered.notify
        call.changed.notify()
        while not (results or call.cancelled):
            # A stream that was dropped unclosed only raises its flag.
            with anyio.move_on_after(_ABANDONMENT_CHECK_SECONDS):
                await answered.wait()
        call.interlude = None
        return None if call.cancelled else results

    async def _value(self, last: Reply) -> Any:
        constraint = self._constraint
        if last.tool_calls or not (constraint or self._shaping.forces_call):
            return None
        if last.finish_reason == "length" and last.reasoning and not last.text:
            raise InvalidOutput(
                "the output was cut short during reasoning; raise max_tokens, or set thinking=False"
            )
        if last.finish_reason == "length":
            raise InvalidOutput(f"the output was cut short by max_tokens or context_size: {last.text!r}")
        if constraint is None or self._shaping.forces_call:
            raise InvalidOutput(f"the output is not a complete tool call: {last.text!r}")
        try:
            return await in_thread(
                partial(constraint.parse, last.text), self._service.prompts.grammar_threads
            )
        except InvalidOutput:
            if self._options.stop and not constraint.is_json:
                return None  # The caller's own stop string ended the text early.
            raise


def _joined(rounds: list[Reply]) -> Reply:
    if len(rounds) == 1:
        return rounds[0]
    return replace(
        rounds[-1],
        text="".join(reply.text for reply in rounds),
        reasoning="".join(reply.reasoning for reply in rounds),
        tool_calls=tuple(call for reply in rounds for call in reply.tool_calls),
        messages=tuple(message for reply in rounds for message in reply.messages),
        logprobs=tuple(entry for reply in rounds for entry in reply.logprobs),
        usage=Usage(**_totals([reply.usage for reply in rounds])),
        timings=Timings(**_totals([reply.timings for reply in rounds])),
    )


def _totals(records: Sequence[Usage | Timings]) -> dict[str, Any]:
    names = [field.name for field in fields(records[0])]
    return {name: sum(getattr(record, name) for record in records) for name in names}
