"""Reads GBNF, llama.cpp's notation for grammars, into a tree for each rule.

llguidance's own converter misreads `\\u00e9`, and its `.` leaves out the newline.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import TypeAlias

from llama_actors.errors import InvalidConstraint

MAX_NESTING = 25
"""Brackets inside one another."""
MAX_RULES = 2_000
"""Rules and bracketed groups together. llguidance recurses through both, on the native stack."""

STRING = r'"(?:\\.|[^"\\])*+"'
_START = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]++\s*+::=")
_WORD = re.compile(
    rf"""(?P<space>\s+|\#[^\n]*) | (?P<head>[\w-]++)\s*+::= | (?P<name>[\w-]+)
    | (?P<string>{STRING}) | (?P<set>\[(?:\\.|[^]\\])++]) | (?P<token><[^<>\s]+>)
    | (?P<repeat>[*+?] | \{{\s*+(?P<least>[0-9]{{0,9}})\s*+(?P<comma>,\s*+(?P<most>[0-9]{{0,9}})\s*+)?}})
    | (?P<end>\Z) | .""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r'\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[]["\\nrt-])|(?s:.)'
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?")
_COUNTS = {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}


@dataclass(eq=False, slots=True)
class Character:
    """Any one character in these ranges or, if it is negated, outside them."""

    ranges: list[tuple[str, str]]
    negated: bool = False


@dataclass(eq=False, slots=True)
class Token:
    text: str


@dataclass(eq=False, slots=True)
class Reference:
    name: str


@dataclass(eq=False, slots=True)
class Series:
    items: list[Node]


@dataclass(eq=False, slots=True)
class Choice:
    options: list[Node]


@dataclass(eq=False, slots=True)
class Repeat:
    item: Node
    least: int
    most: float


Node: TypeAlias = Character | Token | Reference | Series | Choice | Repeat


def is_gbnf(grammar: str) -> bool:
    return _START.match(grammar) is not None


def parse_gbnf(grammar: str) -> dict[str, Node]:
    """The rules of a grammar that `is_gbnf`. There is one called "root", and one for every reference."""
    return _Parser(grammar).rules()


def check_size(*, depth: int, rules: int) -> None:
    if depth > MAX_NESTING:
        raise InvalidConstraint(f"the grammar is nested deeper than the limit of {MAX_NESTING} brackets")
    if rules > MAX_RULES:
        raise InvalidConstraint(f"the grammar has more than the limit of {MAX_RULES:,} rules and groups")


def line_of(match: re.Match[str]) -> int:
    return match.string.count("\n", 0, match.start()) + 1


class _Parser:
    def __init__(self, grammar: str) -> None:
        self._words = (word for word in _WORD.finditer(grammar) if not word["space"])
        self._next = next(self._words)
        self._groups = 0
        self._wanted = {"root"}

    def rules(self) -> dict[str, Node]:
        rules: dict[str, Node] = {}
        while self._next["head"]:
            head = self._take()
            if head["head"] in rules:
                raise _error(f"a second rule called {head['head']!r}", head)
            rules[head["head"]] = self._choice(depth=0)
        if self._next["end"] is None:
            raise _error(f"an unexpected {self._next[0]!r}", self._next)
        if missing := self._wanted - rules.keys():
            raise InvalidConstraint(f"the grammar has no rule called {min(missing)!r}")
        return rules

    def _take(self) -> re.Match[str]:
        word, self._next = self._next, next(self._words, self._next)
        return word

    def _count_group(self, depth: int) -> None:
        self._groups += 1
        check_size(depth=depth, rules=self._groups)

    def _choice(self, depth: int) -> Node:
        self._count_group(depth)
        options = [self._series(depth)]
        while self._next[0] == "|":
            self._take()
            options.append(self._series(depth))
        return options[0] if len(options) == 1 else Choice(options)

    def _series(self, depth: int) -> Node:
        items: list[Node] = []
        while self._next[0] not in ("|", ")", "") and not self._next["head"]:
            item = self._atom(depth)
            repeats = 0
            while self._next["repeat"]:
                if repeats:  # `a*?` is short for `(a*)?`.
                    self._count_group(depth + repeats)
                item = _repeated(item, self._take())
                repeats += 1
            items.append(item)
        return items[0] if len(items) == 1 else Series(items)

    def _atom(self, depth: int) -> Node:
        word = self._take()
        if word["name"]:
            self._wanted.add(word[0])
            return Reference(word[0])
        if word["string"]:
            text = [_unescaped(each, word) for each in re.findall(_CHARACTER, word[0][1:-1])]
            return Series([Character([(each, each)]) for each in text])
        if word["set"]:
            return _set(word)
        if word["token"]:
            return Token(word[0])
        if word[0] == ".":
            return Character([("\0", "\U0010ffff")])
        if word[0] == "!":
            raise _error("a negated token, which is not supported,", word)
        if word[0] != "(":
            raise _error(f"an unexpected {word[0]!r}", word)
        group = self._choice(depth + 1)
        if self._take()[0] != ")":
            raise _error("an unclosed (", word)
        return group


def _repeated(item: Node, word: re.Match[str]) -> Node:
    if word[0] in _COUNTS:
        return Repeat(item, *_COUNTS[word[0]])
    written_most = word["most"] if word["comma"] else word["least"]
    least, most = int(word["least"] or 0), int(written_most) if written_most else math.inf
    if least > most or not (word["least"] or word["most"]):
        raise _error(f"the bad count {word[0]!r}", word)
    return Repeat(item, least, most) if most else Series([])


def _set(word: re.Match[str]) -> Character:
    members = word[0][1:-1]
    ranges = [
        (_unescaped(first, word), _unescaped(last or first, word))
        for first, last in _RANGE.findall(members.removeprefix("^"))
    ]
    if not ranges or any(first > last for first, last in ranges):
        raise _error("a set with an empty range", word)
    return Character(ranges, negated=members.startswith("^"))


def _unescaped(written: str, word: re.Match[str]) -> str:
    if len(written) == 2:
        return {"n": "\n", "r": "\r", "t": "\t"}.get(written[1], written[1])
    code = ord(written) if len(written) == 1 else int(written[2:], 16)
    if written == "\\" or code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise _error("a bad escape", word)
    return chr(code)


def _error(problem: str, word: re.Match[str]) -> InvalidConstraint:
    return InvalidConstraint(f"the grammar has {problem} on line {line_of(word)}")
