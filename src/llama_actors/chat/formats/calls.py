"""What a description of one family's tool calls consists of."""

import re
import secrets
import string
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

from llama_actors.chat.formats.history import Messages
from llama_actors.chat.formats.lark import Lark, either
from llama_actors.chat.formats.reader import Malformed, Reader, Reading
from llama_actors.chat.formats.schemas import Schema
from llama_actors.messages import ToolCall

Tools: TypeAlias = dict[str, Schema]
"""Each tool's parameters, by its name."""

MOST_CALLS = 16
"""In one constrained reply. A weak model that may always call again never stops."""

NAME = re.compile(r'[^\s<>\[\]{}"]*')


def new_call(name: object, arguments: dict[str, Any]) -> ToolCall:
    if not isinstance(name, str) or not name:
        raise Malformed
    # The only kind of id that Mistral's templates take, and as good as any for the others.
    identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return ToolCall(name, arguments=arguments, id=identifier)


class Calls(ABC):
    name: str
    markers: tuple[str, ...]
    """The parts of a call that may be control tokens."""
    opener: str
    """What a call begins with."""
    separator = ""
    follows_text = True
    """Whether a call may come anywhere in a reply, or only at its start."""

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener,)

    def adapt(self, messages: Messages) -> Messages:
        """Bring earlier calls and their results into the shape that this family's templates take."""
        return messages

    @abstractmethod
    def read(self, reader: Reader, tools: Tools) -> Reading[list[ToolCall]]:
        """Read from an opener on, or raise `Malformed`."""

    @abstractmethod
    def call_rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        """One call to this tool, after its opener."""

    def calls_rule(self, lark: Lark, tools: Tools, most: int) -> str:
        """Up to so many calls, after the first one's opener."""
        call = self.any_call(lark, tools)
        another = f"{lark.text(self.separator)} {lark.text(self.opener)} {call}"
        return f"{call} ({another}){{0,{most - 1}}}" if most > 1 else call

    def any_call(self, lark: Lark, tools: Tools) -> str:
        return lark.rule(either(self.call_rule(lark, *tool) for tool in tools.items()))
