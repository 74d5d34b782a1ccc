"""Writes grammars in llguidance's dialect of Lark.

Its lexer is greedy and never backs up, so free text always excludes the marker that ends it. That
holds where the marker is a control token too: a model can spell one out, and a parser sees only text.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from llama_actors.chat.formats.patterns import COUNT, ID, NAME, WORD, beginnings, words
from llama_actors.constraints.grammars import lark_string
from llama_actors.errors import InvalidConstraint
from llama_actors.messages import MOST_CHARACTERS, size_of

NOTHING = '""'
_ANYTHING = "/(?s:.*)/"
_LEXEME = re.compile(rf"{WORD.pattern}|\s")


def literal(text: str) -> str:
    return lark_string(text) if text else ""


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


def optional(expression: str) -> str:
    return expression and f"({expression})?"


def free_text(
    *, without: Iterable[str] = (), not_starting: Iterable[str] = (), least: int = 0, most: int | None = None
) -> str:
    """A terminal's definition."""
    return " & ".join(
        [
            f"/(?s:.{{{least},{'' if most is None else most}}})/",
            *(f"~({_ANYTHING} {literal(text)} {_ANYTHING})" for text in without),
            *(rf"~(/[ \t\r\n]*/ {literal(text)} {_ANYTHING})" for text in not_starting),
        ]
    )


class Lark:
    """Each method returns an expression to use in a rule, and keeps the definitions that it needs."""

    def __init__(self, markers: tuple[str, ...], control_ids: Mapping[str, int]) -> None:
        self.schemas: dict[str, dict[str, Any]] = {}
        self._schema_size = 0
        self._tokens = {marker: f"<[{control_ids[marker]}]>" for marker in markers if marker in control_ids}
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._any_token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: dict[str, str] = {}
        self._terminals: dict[str, str] = {}

    def text(self, pattern: str, name: str = "") -> str:
        """A pattern, with each marker in it as this vocabulary has it.

        Each word and each space is a lexeme, so that none runs on past the place where two patterns part.
        """
        special = self._tokens | {NAME: literal(name), ID: "/[A-Za-z0-9]{9}/", COUNT: "/[0-9]{1,2}/"}
        return " ".join(
            special.get(lexeme) or literal(lexeme)
            for piece in self._any_token.split(pattern)
            for lexeme in ([piece] if piece in self._tokens else _LEXEME.findall(piece))
        )

    def terminal(self, definition: str) -> str:
        return self._terminals.setdefault(definition, f"TEXT_{len(self._terminals)}")

    def through(self, pattern: str, text: str | None = None) -> str:
        """Free text, which must not be able to contain the pattern's first word, and then the pattern."""
        text = text or free_text(without=words(pattern)[:1])
        plain = self._any_token.split(beginnings(pattern)[1])[0]
        return f"{self.terminal(f'({text}) {literal(plain)}')} {self.text(pattern.removeprefix(plain))}"

    def json(self, schema: dict[str, Any]) -> str:
        # A part of a tool's schema carries all that it refers to, so the parts can far outgrow the whole.
        self._schema_size += size_of(schema)
        if self._schema_size > MOST_CHARACTERS:
            raise InvalidConstraint(
                f"the tools' grammar is larger than the limit of {MOST_CHARACTERS:,} characters"
            )
        name = f"arguments_{len(self.schemas)}"
        self.schemas[name] = schema
        return f"@{name}"

    def rule(self, body: str = "") -> str:
        """A rule that refers to itself is named first, and defined afterwards."""
        name = f"rule_{len(self._rules)}"
        self.define(name, body)
        return name

    def define(self, name: str, body: str) -> None:
        self._rules[name] = body

    def source(self, start: str) -> str:
        terminals = {name: definition for definition, name in self._terminals.items()}
        return "".join(
            f"{name}: {body}\n" for name, body in ({"start": start} | self._rules | terminals).items()
        )
