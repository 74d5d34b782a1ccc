"""A scripted model: what a test holds of it, and the link that puts it where a host would be."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from msgspec import Meta
from msgspec.structs import replace

from llama_actors.engine.grammar import GrammarError
from llama_actors.engine.host import ModelHost
from llama_actors.engine.protocol import Gauges, Output, Report, Submit
from llama_actors.hosting.actor import SCRIPTS
from llama_actors.hosting.link import ThreadLink
from llama_actors.hosting.options import Isolation
from llama_actors.llama.backend import ModelHostSpec
from llama_actors.messages import Message, ToolCall
from llama_actors.testing.backend import Faults, Prompt, ScriptedWeights, decode, spell, write_gguf
from llama_actors.validation import absolute, checked_text, converted

Line: TypeAlias = str | ToolCall | Message
"""One reply. A `Message` can have reasoning, text and several calls."""
Replies: TypeAlias = Line | Iterable[Line] | Callable[[Prompt], Line]

_Count = Annotated[int, Meta(ge=0, le=1 << 24)]


class Script(os.PathLike[str]):
    """A source for `open_model` or `ModelSpec` that says what it is told to, one byte to a token.

    `replies` is one reply for every prompt, a list to give out in order, or a function of the `Prompt`.
    `str(script)` is a path that names it, in this process, for as long as the script is referred to.

    Example:
        async with open_model(Script(["Hello.", "Goodbye."])) as model:
            assert (await model.generate("Hi!")).text == "Hello."
    """

    def __init__(self, replies: Replies, *, tokens_per_second: float = math.inf) -> None:
        pace = converted("tokens_per_second", tokens_per_second, Annotated[float, Meta(ge=0.001)])
        self._faults = Faults(step_seconds=1 / pace)
        self._replies = _Replies(_answerer(replies), self._faults)
        folder = tempfile.mkdtemp(prefix="llama-actors-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._path = Path(folder, "script.gguf")
        write_gguf(self._path)
        SCRIPTS[absolute(self._path)] = self._replies

    @property
    def prompts(self) -> list[Prompt]:
        """Each that it has been given, in order. A request that resumes after a crash counts once."""
        return self._replies.prompts.copy()

    def crash(self, *, after_tokens: int = 0, times: int = 1) -> None:
        """Crash the engine once it has written this many more tokens, and is asked for another."""
        self._faults.crash(converted("after_tokens", after_tokens, _Count), converted("times", times, _Count))

    def fail_load(self, *, times: int = 1) -> None:
        """Fail the next loads, whether they are first openings or restarts."""
        self._faults.fail_load(converted("times", times, _Count))

    def stall(self, *, after_tokens: int = 0) -> None:
        """Hang the engine once it has written this many more tokens, until `resume`."""
        self._faults.stall(converted("after_tokens", after_tokens, _Count))

    def resume(self) -> None:
        """End a stall, or call off one that has not begun."""
        self._faults.stall(math.inf)

    def __fspath__(self) -> str:
        return str(self._path)

    __str__ = __fspath__


def _answerer(replies: Replies) -> Callable[[Prompt], Message]:
    if callable(replies):
        return lambda prompt: _as_message(replies(prompt))
    if isinstance(replies, str | bytes | Mapping) or not isinstance(replies, Iterable):
        only = _as_message(replies)
        return lambda prompt: only
    lines = iter(replies)

    def next_line(prompt: Prompt) -> Message:
        for line in lines:
            return _as_message(line)
        raise LookupError("its replies have run out")

    return next_line


def _as_message(line: object) -> Message:
    match line:
        case str():
            return Message("assistant", checked_text("a reply", line))
        case ToolCall():
            return Message("assistant", tool_calls=(line,))
        case Message():
            return line
    raise TypeError(f"a reply must be a str, a ToolCall or a Message, not {type(line).__name__}")


class _Replies:
    """Picks each request's reply as it arrives. It outlives hosts, so a resumed request keeps its own."""

    def __init__(self, answer: Callable[[Prompt], Message], faults: Faults) -> None:
        self.prompts: list[Prompt] = []
        self.faults = faults
        self._answer = answer
        self._tokens: dict[int, list[int]] = {}
        self.weights = ScriptedWeights(self._tokens, faults)

    def __call__(self, spec: ModelHostSpec, isolation: Isolation) -> ThreadLink:
        return _ScriptedLink(self, spec, isolation)

    def assign(self, request: Submit) -> Submit:
        if request.request not in self._tokens:
            self.prompts.append(prompt := Prompt._of(request.prompt, request.pictures))
            reply = spell(self._answer(prompt), prompt)
            if request.grammar:
                self._check(reply, request.grammar)
            self._tokens[request.request] = reply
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


class _ScriptedLink(ThreadLink):
    """Always a thread, since a script holds the test's own functions. It can pose as a process."""

    def __init__(self, replies: _Replies, spec: ModelHostSpec, isolation: Isolation) -> None:
        # No snapshots: a test must not write to the user's cache folder, or evict what is there.
        super().__init__(partial(ModelHost, replies.weights, replace(spec.weights, cache_dir=None)))
        self.can_be_killed = isolation != "thread"
        self._replies = replies

    def send(self, command: Any) -> None:
        try:
            command = self._replies.assign(command) if isinstance(command, Submit) else command
        except Exception as error:
            message = f"the script cannot answer: {type(error).__name__}: {error}"
            refusal = Output(command.request, ending="failed", error=message)
            self._inbox.put(Report(command.engine, Gauges(), outputs=[refusal]))
        else:
            super().send(command)

    async def close(self, *, kill: bool) -> None:
        await super().close(kill=kill)
        if kill:
            self._replies.faults.stall(math.inf)  # A hang dies with its process.
