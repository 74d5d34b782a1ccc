"""How a whole reply is laid out: in most families, reasoning between two markers, then text and calls."""

import re
from dataclasses import dataclass
from typing import Literal

from llama_actors.chat.formats import history
from llama_actors.chat.formats.calls import Calls, Tools, new_call
from llama_actors.chat.formats.history import Messages
from llama_actors.chat.formats.lark import Lark, either, free_text, literal
from llama_actors.chat.formats.reader import JSON, SPACES, Malformed, Output, Reader, Reading

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=(functions\.)?([^\s<]*)")


@dataclass(frozen=True, slots=True)
class Expected:
    """What one reply may consist of."""

    prompt_tail: str
    tools: Tools
    answer: Literal["free", "constrained", "none"]
    most_calls: int = 1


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


class Channels:
    """The replies of gpt-oss: a series of messages, each with a header that names its channel.

    `<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...`

    A call is a message `to=functions.f`. The token after it ends generation, so a reply has only one.
    """

    name = "gpt-oss"
    markers = (_START, _CHANNEL, "<|constrain|>", _MESSAGE, _END)
    opener = "to=functions."

    def adapt(self, messages: Messages) -> Messages:
        return history.one_call_each(history.preambles_as_reasoning(messages))

    def read(self, expected: Expected, reader: Reader, output: Output) -> Reading[None]:
        while True:
            output.text((yield from reader.spaces()))
            if not (yield from reader.peek(_START, _CHANNEL, self.opener)):
                break
            reader.start_recording()
            try:
                header = yield from reader.through(_MESSAGE)
            except Malformed:
                # A header that was cut short says nothing, unless it names a tool or runs on into words.
                header = reader.stop_recording()
                output.text(header if " " in header or self.opener in header else "")
                break
            if recipient := _RECIPIENT.search(header):
                yield from _read_call(recipient, expected, reader, output)
            else:
                reader.stop_recording()
                output.edge()
                channel = match[1] if (match := _CHANNEL_NAME.search(header)) else "final"
                if channel == "final":
                    break
                yield from reader.stream(output.reasoning if channel == "analysis" else output.text, _END)
                output.edge()
            yield from reader.take(_END)
        yield from reader.stream(output.last_text)

    def rule(self, expected: Expected, lark: Lark) -> str:
        choices = []
        if expected.answer != "none":
            answer = "@answer" if expected.answer == "constrained" else lark.terminal(free_text())
            choices.append(f"{lark.text(f'{_CHANNEL}final{_MESSAGE}')} {answer}")
        commentary = lark.text(f"{_CHANNEL}commentary")
        content_type = f'(" " ({lark.text("<|constrain|>")} " "?)? "json")?'
        for name, parameters in expected.tools.items():
            recipient = f'" " {literal(self.opener + name)}'
            header = f"({commentary} {recipient} | {recipient} {commentary}) {content_type}"
            choices.append(f"{header} {lark.text(_MESSAGE)} {lark.json(parameters)}")
        analysis = f"{lark.text(f'{_CHANNEL}analysis{_MESSAGE}')} {lark.through(_END)}"
        return f"({analysis} {lark.text(f'{_START}assistant')})? {either(choices)}"


def _read_call(recipient: re.Match[str], expected: Expected, reader: Reader, output: Output) -> Reading[None]:
    try:
        if not expected.tools or not recipient[1]:
            raise Malformed
        output.calls([new_call(recipient[2], (yield from JSON.object(reader)))])
        reader.stop_recording()
    except Malformed:
        output.text(reader.stop_recording())
        yield from reader.stream(output.text, _END)
