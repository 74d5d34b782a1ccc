"""The replies of gpt-oss: a series of messages, each with a header that names its channel.

`<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...`

A call is a message `to=functions.f`. The token after it ends generation, so a reply has only one. Models
write a header's parts in other orders than templates do, so this format cannot be inferred from one.
"""

import re

from llama_actors.chat.formats.calls import new_call
from llama_actors.chat.formats.lark import Lark, either, free_text
from llama_actors.chat.formats.layout import Expected, Position
from llama_actors.chat.formats.notation import JSON
from llama_actors.chat.formats.patterns import NAME
from llama_actors.chat.formats.reader import Malformed, Output, Reader, Reading

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)(functions\.)?([^\s<]*)")


class Channels:
    patterns = (_START, _CHANNEL, "<|constrain|>", _MESSAGE, _END)
    opener = "to=functions."
    example = f'{_CHANNEL}commentary {opener}the_tool{_MESSAGE}{{"a_parameter": "its value"}}'
    reasoning = (f"{_CHANNEL}analysis{_MESSAGE}", _END)

    @staticmethod
    def suits(source: str) -> bool:
        return all(marker in source for marker in (_START, _CHANNEL, _MESSAGE))

    def position(self, prompt: str) -> Position:
        return "start"

    def read(self, expected: Expected, reader: Reader, output: Output) -> Reading[None]:
        while expected.position != "answer":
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
                *_, channel = "final", *_CHANNEL_NAME.findall(header)  # A stray one may come first.
                if channel == "final":
                    break
                yield from reader.stream(output.reasoning if channel == "analysis" else output.text, _END)
                output.edge()
            yield from reader.take(_END)
        yield from reader.stream(output.last_text)

    def rule(self, expected: Expected, lark: Lark) -> str:
        answer = "@answer" if expected.answer == "constrained" else lark.terminal(free_text())
        if expected.position == "answer":
            return answer
        choices = []
        if expected.answer != "none":
            choices.append(f"{lark.text(f'{_CHANNEL}final{_MESSAGE}')} {answer}")
        commentary = lark.text(f"{_CHANNEL}commentary")
        content_type = f'(" " ({lark.text("<|constrain|>")} " "?)? "json")?'
        for name, parameters in expected.tools.items():
            recipient = f'" " {lark.text(self.opener + NAME, name)}'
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
