"""How a model writes tool calls: a reader for them, and the grammar that enforces them."""

import json
import re
import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeAlias

from llama_actors.chat.formats.lark import NOTHING, Lark, either, literal, optional
from llama_actors.chat.formats.notation import JSON
from llama_actors.chat.formats.parameters import Schema
from llama_actors.chat.formats.patterns import (
    BODY,
    COUNT,
    ID,
    NAME,
    WORD,
    Match,
    beginnings,
    leading_space,
    match,
    starts_with_marker,
    words,
)
from llama_actors.chat.formats.reader import Malformed, Reader, Reading
from llama_actors.messages import ToolCall

Tools: TypeAlias = dict[str, Schema]
"""Each tool's parameters, by its name."""

MOST_CALLS = 16
"""In one constrained reply. A weak model that may always call again never stops."""

_JSON_LEXEME = re.compile(r'"[^"]*"|: |, |.', re.DOTALL)


def new_call(name: object, arguments: object) -> ToolCall:
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise Malformed
    # The only kind of id that Mistral's templates take, and as good as any for the others.
    identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return ToolCall(name, arguments=arguments, id=identifier)


class Body(Protocol):
    """The part of a call that holds its arguments."""

    @property
    def patterns(self) -> tuple[str, ...]: ...

    def read(
        self, reader: Reader, opening: Match, closings: Sequence[str], tools: Tools
    ) -> Reading[ToolCall]:
        """Read the rest of a call, through one of `closings`."""

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str: ...


class JsonArguments:
    """`{"x": 1}`"""

    patterns: tuple[str, ...] = ()

    def read(
        self, reader: Reader, opening: Match, closings: Sequence[str], tools: Tools
    ) -> Reading[ToolCall]:
        arguments = yield from JSON.object(reader)
        yield from match(reader, closings)
        return new_call(opening.name, arguments)

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        return lark.json(parameters)


@dataclass(frozen=True)
class JsonCall:
    """`{"name": "f", "arguments": {"x": 1}}` under any keys, or `{"f": {"x": 1}}`."""

    pattern: str
    """The object as the template writes it, with `BODY` for the arguments."""
    patterns = ()

    @cached_property
    def _keys(self) -> dict[str, Any]:
        members: dict[str, Any] = json.loads(self.pattern.replace(BODY, f'"{BODY}"'))
        return members

    def read(
        self, reader: Reader, opening: Match, closings: Sequence[str], tools: Tools
    ) -> Reading[ToolCall]:
        # With no marker before it, only its shape tells a call from an answer in JSON, which should stream.
        doubtful = not words(opening.pattern)
        yield from reader.expect("{")
        yield from reader.spaces()
        first_keys = ["type", *(tools if NAME in self._keys else list(self._keys)[:1])]
        if doubtful and not (yield from reader.peek(*(f'"{key}"' for key in first_keys))):
            raise Malformed
        name, arguments = self._take_apart((yield from JSON.members(reader)))
        call = new_call(name, {} if arguments is None and not doubtful else arguments)
        if doubtful and call.name not in tools:
            raise Malformed
        yield from match(reader, closings)
        return call

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        """In the lexemes of JSON itself, or a longer one would shut out an answer that begins alike."""

        def piece(lexeme: str) -> str:
            if lexeme == BODY:
                return lark.json(parameters)
            return lark.text(lexeme) if {ID, COUNT} & {*lexeme} else literal(lexeme.replace(NAME, name))

        return " ".join(map(piece, _JSON_LEXEME.findall(self.pattern)))

    def _take_apart(self, members: dict[str, Any]) -> tuple[object, object]:
        if NAME in self._keys:
            return next(iter(members.items())) if len(members) == 1 else (None, None)
        # Models mix up the keys of the families that they have seen.
        names = [*(key for key, value in self._keys.items() if value == NAME), "name"]
        arguments = [*(key for key, value in self._keys.items() if value == BODY), "arguments", "parameters"]
        if members.keys() - {*self._keys, *names, *arguments, "id", "type"}:
            raise Malformed
        name, values = (
            next((members[key] for key in keys if key in members), None) for keys in (names, arguments)
        )
        return name, values


@dataclass(frozen=True, kw_only=True)
class Calls:
    """`start`, then for each call `opening`, its body and `closing`, with `separator` between, then `end`."""

    start: str = ""
    opening: str
    body: Body
    closing: str
    separator: str | None
    """None if a reply holds only one call."""
    end: str = ""
    after_text: str | None = ""
    """What comes between text and `start`. None if calls come only at the start of a reply."""
    example: str

    @cached_property
    def head(self) -> str:
        """All that comes before the first call's body."""
        return self.start + self.opening

    @cached_property
    def heads(self) -> dict[str, Sequence[str]]:
        """`head`, and the slips that models make of it, each with the closings that may follow."""
        heads: dict[str, Sequence[str]] = {self.head: (self.closing,)}
        inner = WORD.sub("", self.head, count=1)
        if NAME in inner and starts_with_marker(self.head) and starts_with_marker(inner):
            heads[inner] = beginnings(self.closing)[-2:]  # Qwen3-Coder leaves out its outer tag.
        if "[ARGS]" in self.head:  # Mistral's templates differ in this, and get swapped.
            plain = self.head.replace(f"[CALL_ID]{ID}", "")
            heads |= dict.fromkeys([plain, plain.replace("[ARGS]", f"[CALL_ID]{ID}[ARGS]")], (self.closing,))
        if not words(self.head):  # Llama 3 may write a tag before its calls, and a semicolon after each.
            heads = dict.fromkeys([self.head, "<|python_tag|>"], (self.closing, f"{self.closing};"))
        return heads

    @cached_property
    def heads_after_text(self) -> dict[str, str]:
        """Each way for calls to begin in the middle of a reply, with its entry in `heads`."""
        if self.after_text is None:
            return {}
        marked = {head: head for head in self.heads if starts_with_marker(head)}
        return {self.after_text + self.head: self.head} | marked

    @property
    def patterns(self) -> tuple[str, ...]:
        around = (self.closing, self.separator or "", self.end)
        return (*self.heads, *self.heads_after_text, *around, *self.body.patterns)

    def read(self, reader: Reader, found: Match, tools: Tools) -> Reading[list[ToolCall]]:
        """Read on from one of the heads, or raise `Malformed`."""
        head = self.heads_after_text.get(found.pattern, found.pattern)
        is_certain = head == self.head and starts_with_marker(found.pattern)
        if found.name and found.name not in tools and not is_certain:
            raise Malformed
        calls = [(yield from self.body.read(reader, found, self.heads[head], tools))]
        # Where each call stands alone, this one need not wait for the next.
        if not words(self.start + (self.separator or "")):
            return calls
        another = (self.separator or "") + self.opening
        # The end may be cut short, since any of its markers may be a token that ends generation.
        while (found := (yield from match(reader, [another, *beginnings(self.end)]))).pattern == another:
            calls.append((yield from self.body.read(reader, found, [self.closing], tools)))
        return calls

    def lead_rule(self, lark: Lark, text: str | None = None) -> str:
        """All before the first call's name. `text` defines free text that comes before that."""
        lead = self.head.partition(NAME)[0]
        if text is not None:
            return lark.through(((self.after_text or "") + lead).lstrip(), text)
        return f"{optional(lark.text(leading_space(lead)))} {lark.text(lead.lstrip())}"

    def rule(self, lark: Lark, tools: Tools, most: int) -> str:
        """Up to so many calls, after `lead_rule`."""
        lead, slot, rest = self.opening.partition(NAME)
        bodies = (
            f"{lark.text(slot + rest, name)} {self.body.rule(lark, name, tools[name])}" for name in tools
        )
        call = lark.rule(f"{either(bodies)} {lark.text(self.closing)}")
        has_more = most > 1 and self.separator is not None
        others = f"({lark.text((self.separator or '') + lead)} {call}){{0,{most - 1}}}" if has_more else ""
        return f"{call} {others} {either(lark.text(end) or NOTHING for end in beginnings(self.end))}"


GENERIC = Calls(
    opening="<tool_call>\n",
    body=JsonCall(f'{{"name": "{NAME}", "arguments": {BODY}}}'),
    closing="\n</tool_call>",
    separator="\n",
    example="""<tool_call>
{"name": "the tool's name", "arguments": {"a parameter": "its value"}}
</tool_call>""",
)
"""For a template without calls that we can read: Hermes's format as plain text, taught in the prompt."""
