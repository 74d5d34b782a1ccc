"""Turns a caller's GBNF or Lark into Lark that llguidance enforces in full, or refuses it."""

import json
import math
import re
from itertools import pairwise

from llama_actors.constraints import gbnf
from llama_actors.constraints.gbnf import Character, Choice, Node, Reference, Repeat, Series, Token, line_of
from llama_actors.constraints.lexemes import find_cuts, with_loops, without_dead_ends
from llama_actors.constraints.schemas import strict_schema
from llama_actors.engine.grammar import FINE_GRAINED
from llama_actors.errors import InvalidConstraint

MAX_GRAMMAR_SIZE = 100_000

_LARK_TOKEN = re.compile(
    rf"""{gbnf.STRING} | (?:\#|//)[^\n]* | /(?:\\.|[^/\\])++/ | <[^<>\s]++> | @[\w-]+
    | %(?:json|regex|llguidance)\s* | (?P<option>stop|max_tokens|temperature)\s*+= | [\w-]+ | ::? | [][(){{}}]
    | &\s*+~ | ~(?!\s*+\d) | ["/]""",
    re.VERBOSE,
)


def strict_lark(grammar: str) -> str:
    if gbnf.is_gbnf(grammar):
        return _LarkWriter(with_loops(without_dead_ends(gbnf.parse_gbnf(grammar)))).source()
    return _checked_lark(grammar)


def _checked_lark(lark: str) -> str:
    parts, position, depth, rules = [], 0, 0, 0
    while match := _LARK_TOKEN.search(lark, position):
        parts.append(lark[position : match.end()])
        token, position = match[0].rstrip(), match.end()
        if token in ('"', "/"):
            raise InvalidConstraint(f"the grammar has an unclosed {token} on line {line_of(match)}")
        if match["option"] or token.startswith("@"):
            raise InvalidConstraint(f"cannot enforce {token!r} on line {line_of(match)} of the grammar")
        if token == "~":
            raise InvalidConstraint(
                f"the '~' on line {line_of(match)} would admit control tokens as text; write /(?s:.*)/ & ~A"
            )
        if token.startswith("%"):
            argument, position = _directive(token, match)
            parts.append(argument)
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        rules += token in ("(", "[", ":")
        gbnf.check_size(depth=depth, rules=rules)
    return "".join(parts) + lark[position:]


def lark_string(text: str) -> str:
    """A Lark literal that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _directive(name: str, match: re.Match[str]) -> tuple[str, int]:
    try:
        argument, end = json.JSONDecoder().raw_decode(match.string, match.end())
    except (ValueError, RecursionError) as error:
        raise InvalidConstraint(f"{name} on line {line_of(match)} is not followed by JSON: {error}") from None
    if name == "%llguidance" and argument != {}:
        raise InvalidConstraint(f"%llguidance options are not supported, on line {line_of(match)}")
    text = json.dumps(strict_schema(argument)) if name == "%json" else match.string[match.end() : end]
    return text, end


class _LarkWriter:
    """Writes each node that is cut as a rule, and each lexeme as a terminal, which has a capital letter."""

    def __init__(self, rules: dict[str, Node]) -> None:
        self._rules = rules
        self._is_cut = find_cuts(rules)
        self._names: dict[Node, str] = {}
        self._waiting: list[Node] = []

    def source(self) -> str:
        lines = [f"start: {self._name(self._rules['root'])}"]
        while self._waiting:
            node = self._waiting.pop()
            lines.append(f"{self._names[node]}: {self._definition(node)}")
        return "\n".join([*lines, FINE_GRAINED] if self._is_cut(self._rules["root"]) else lines)

    def _name(self, node: Node) -> str:
        if node not in self._names:
            self._names[node] = f"{'r' if self._is_cut(node) else 'T'}{len(self._names)}"
            self._waiting.append(node)
        return self._names[node]

    def _definition(self, node: Node) -> str:
        match node:
            case Choice(options) if self._is_cut(node):
                # As one lexeme, any number of options cost the parser no more than one.
                whole = [option for option in options if not self._is_cut(option)]
                cut = [option for option in options if self._is_cut(option)]
                return " | ".join(map(self._atom, [*cut, Choice(whole)] if whole else cut))
            case Choice(options):
                return " | ".join(map(self._atom, options))
            case Series(items) if self._is_cut(node):
                starts = [at for at in range(len(items)) if at == 0 or self._is_cut((node, at))]
                runs = (items[start:end] for start, end in pairwise([*starts, len(items)]))
                return " ".join(self._atom(run[0] if len(run) == 1 else Series(run)) for run in runs)
            case Series(items):
                return " ".join(map(self._atom, items))
            case Repeat(item, least, most):
                return f"{self._atom(item)}{{{least},{'' if most == math.inf else most}}}"
        return self._atom(node)

    def _atom(self, node: Node) -> str:
        match node:
            case Reference(name):
                return self._name(self._rules[name])
            case Token(text):
                return text
            case Character(ranges, negated):
                members = (f"\\x{{{ord(first):x}}}-\\x{{{ord(last):x}}}" for first, last in ranges)
                return f"/[{'^' * negated}{''.join(members)}]/"
            case Series(items) if not self._is_cut(node) and all(map(_letter, items)):
                return lark_string("".join(map(_letter, items)))
        return self._name(node)


def _letter(node: Node) -> str:
    """The one character that a node matches, or nothing."""
    match node:
        case Character([(first, last)], False) if first == last:
            return first
    return ""
