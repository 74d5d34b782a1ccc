"""How a whole reply is laid out: in most families, reasoning between two markers, then text and calls."""

from dataclasses import dataclass
from typing import Literal, Protocol

from llama_actors.chat.formats import history
from llama_actors.chat.formats.calls import Calls, Tools
from llama_actors.chat.formats.history import Messages
from llama_actors.chat.formats.lark import Lark, either, free_text
from llama_actors.chat.formats.parser import Output
from llama_actors.chat.formats.reader import SPACES, Malformed, Reader, Reading


@dataclass(frozen=True, slots=True)
class Expected:
    """What one reply may consist of."""

    prompt_tail: str
    tools: Tools
    answer: Literal["free", "constrained", "none"]
    most_calls: int = 1


class Layout(Protocol):
    @property
    def markers(self) -> tuple[str, ...]: ...

    def adapt(self, messages: Messages) -> Messages: ...

    def read(self, expected: Expected, reader: Reader, output: Output) -> Reading[None]: ...

    def rule(self, expected: Expected, lark: Lark) -> str: ...


@dataclass(frozen=True, slots=True)
class Thoughts:
    """The markers around reasoning."""

    start: str
    end: str
    label: str = ""
    """Plain text that follows the first marker."""
    in_content: bool = False
    """Whether templates take earlier reasoning as a part of the content, and not under a key."""

    @property
    def opener(self) -> str:
        return self.start + self.label

    def state(self, prompt_tail: str) -> Literal["open", "closed", "optional"]:
        tail = prompt_tail.rstrip(SPACES)
        return "open" if tail.endswith(self.opener) else "closed" if tail.endswith(self.end) else "optional"


@dataclass(frozen=True, slots=True)
class Blocks:
    thoughts: Thoughts | None = None
    calls: Calls | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        around_thoughts = (self.thoughts.start, self.thoughts.end) if self.thoughts else ()
        return around_thoughts + (self.calls.markers if self.calls else ())

    def adapt(self, messages: Messages) -> Messages:
        messages = self.calls.adapt(messages) if self.calls else messages
        return (
            history.reasoning_in_content(messages) if self.thoughts and self.thoughts.in_content else messages
        )

    def read(self, expected: Expected, reader: Reader, output: Output) -> Reading[None]:
        if self.thoughts:
            yield from _read_thoughts(self.thoughts, expected, reader, output)
        if self.calls and expected.tools:
            yield from _read_calls(self.calls, expected, reader, output)
        yield from reader.stream(output.last_text)

    def rule(self, expected: Expected, lark: Lark) -> str:
        thoughts = self.thoughts
        if not thoughts or (state := thoughts.state(expected.prompt_tail)) == "closed":
            return self._body_rule(expected, lark, [])
        rest = rf"{lark.through(thoughts.end)} /\n{{1,2}}/?"
        if state == "open":
            return f"{rest} {self._body_rule(expected, lark, [])}"
        return f"({lark.text(thoughts.opener)} {rest})? {self._body_rule(expected, lark, [thoughts.start])}"

    def _body_rule(self, expected: Expected, lark: Lark, not_starting: list[str]) -> str:
        calls = self.calls
        if calls is None:
            return "@answer"
        if calls.follows_text:
            text = free_text(without=calls.openers, not_starting=not_starting)
        else:
            text = free_text(not_starting=[*not_starting, *calls.openers])
        choices = []
        if expected.answer != "none":
            choices.append(lark.terminal(text) if expected.answer == "free" else "@answer")
        if expected.tools:
            opener = (
                lark.through(calls.opener, text) if expected.answer == "free" else lark.text(calls.opener)
            )
            choices.append(f"{opener} {calls.calls_rule(lark, expected.tools, expected.most_calls)}")
        return either(choices)


def _read_thoughts(thoughts: Thoughts, expected: Expected, reader: Reader, output: Output) -> Reading[None]:
    state = thoughts.state(expected.prompt_tail)
    if state == "closed":
        return
    output.text((yield from reader.spaces()))
    # Some models open the block again after the template has.
    if (yield from reader.take(thoughts.opener)) or state == "open":
        output.edge()
        yield from reader.stream(output.reasoning, thoughts.end)
        yield from reader.take(thoughts.end)
        output.edge()


def _read_calls(calls: Calls, expected: Expected, reader: Reader, output: Output) -> Reading[None]:
    # A constrained answer comes instead of calls, and whatever it quotes is part of it.
    anywhere = calls.follows_text and expected.answer == "free"
    while True:
        if anywhere:
            yield from reader.stream(output.text, *calls.openers)
        else:
            output.text((yield from reader.spaces()))
        if not (yield from reader.peek(*calls.openers)):
            return
        reader.start_recording()
        try:
            output.calls((yield from calls.read(reader, expected.tools)))
            reader.stop_recording()
        except Malformed:
            output.text(reader.stop_recording())
            if not anywhere:
                return
