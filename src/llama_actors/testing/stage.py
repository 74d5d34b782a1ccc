"""Puts a script where a model's host would be, and picks each request's reply as it arrives."""

import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from llama_actors.engine.grammar import GrammarError
from llama_actors.engine.host import ModelHost
from llama_actors.engine.protocol import Event, Gauges, Output, Report, Submit
from llama_actors.hosting.link import ThreadLink
from llama_actors.hosting.options import Isolation
from llama_actors.llama.backend import ModelHostSpec
from llama_actors.messages import Message
from llama_actors.testing.backend import Faults, ScriptedWeights
from llama_actors.testing.vocabulary import Prompt, decode, spell


class Stage:
    """It outlives hosts, so that a request that resumes after a crash goes on with the same reply."""

    def __init__(self, answer: Callable[[Prompt], Message], faults: Faults) -> None:
        self.prompts: list[Prompt] = []
        self.faults = faults
        self._answer = answer
        self._replies: dict[int, list[int]] = {}
        self.weights = ScriptedWeights(self._replies, faults)

    def __call__(self, spec: ModelHostSpec, isolation: Isolation) -> ThreadLink:
        # No snapshots: a test must not write to the user's cache folder, or evict what is there.
        return _ScriptedLink(self, _ScriptedHostSpec(replace(spec.weights, cache_dir=None), self), isolation)

    def cast(self, request: Submit) -> Submit:
        if request.request not in self._replies:
            self.prompts.append(prompt := Prompt._of(request.prompt))
            reply = spell(self._answer(prompt), prompt)
            if request.grammar:
                self._check(reply, request.grammar)
            self._replies[request.request] = reply
        return replace(request, sampling=replace(request.sampling, seed=request.request))

    def _check(self, reply: list[int], grammar: str) -> None:
        """The engine writes what a grammar forces without asking, and would quietly change the reply."""
        matcher = self.weights.grammars().compile(grammar)
        for at, token in enumerate(reply):
            if not matcher.mask()[token // 8] >> token % 8 & 1:
                raise GrammarError(
                    f"the reply {decode(reply[:-1])!r} breaks the request's constraint "
                    f"after {decode(reply[:at])!r}"
                )
            matcher.accept([token])


class _ScriptedHostSpec(ModelHostSpec, frozen=True):
    stage: Stage

    def build(self, emit: Callable[[Event], None]) -> ModelHost:
        return ModelHost(self.stage.weights, self.weights, emit)


class _ScriptedLink(ThreadLink):
    """Always a thread, since a script holds the test's own functions. It can act a process's part."""

    def __init__(self, stage: Stage, spec: _ScriptedHostSpec, isolation: Isolation) -> None:
        super().__init__(spec)
        self.can_be_killed = isolation != "thread"
        self._stage = stage

    def send(self, command: Any) -> None:
        try:
            command = self._stage.cast(command) if isinstance(command, Submit) else command
        except Exception as error:
            message = f"the script cannot answer: {type(error).__name__}: {error}"
            refusal = Output(command.request, ending="failed", error=message)
            self._inbox.put(Report(command.engine, Gauges(), outputs=[refusal]))
        else:
            super().send(command)

    async def close(self, *, kill: bool) -> None:
        await super().close(kill=kill)
        if kill:
            self._stage.faults.stall(math.inf)  # A hang dies with its process.
