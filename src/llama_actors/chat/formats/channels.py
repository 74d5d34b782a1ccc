"""The replies of gpt-oss: a series of messages, each with a header that names its channel."""

import re

from llama_actors.chat.formats import history
from llama_actors.chat.formats.calls import new_call
from llama_actors.chat.formats.history import Messages
from llama_actors.chat.formats.lark import Lark, either, free_text, literal
from llama_actors.chat.formats.layout import Expected
from llama_actors.chat.formats.parser import Output
from llama_actors.chat.formats.reader import Malformed, Reader, Reading
from llama_actors.chat.formats.values import JSON

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=(functions\.)?([^\s<]*)")


class Channels:
    """`<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...`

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
