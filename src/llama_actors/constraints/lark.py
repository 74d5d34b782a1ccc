"""Turns a caller's Lark into Lark that llguidance enforces in full, or refuses it."""

import json
import re

from llama_actors.constraints.schemas import strict_schema
from llama_actors.errors import InvalidConstraint

MAX_GRAMMAR_SIZE = 100_000
MAX_NESTING = 25
"""Brackets inside one another."""
MAX_RULES = 2_000
"""Rules and bracketed groups together. llguidance recurses through both, on the native stack."""

STRING = r'"(?:\\.|[^"\\])*+"'
_LARK_TOKEN = re.compile(
    rf"""{STRING} | (?:\#|//)[^\n]* | /(?:\\.|[^/\\])++/ | <[^<>\s]++> | @[\w-]+
    | %(?:json|regex|llguidance)\s* | (?P<option>stop|max_tokens|temperature)\s*+= | [\w-]+ | ::? | [][(){{}}]
    | &\s*+~ | ~(?!\s*+\d) | ["/]""",
    re.VERBOSE,
)


def strict_lark(lark: str) -> str:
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
        if depth > MAX_NESTING:
            raise InvalidConstraint(f"the grammar is nested deeper than the limit of {MAX_NESTING} brackets")
        if rules > MAX_RULES:
            raise InvalidConstraint(f"the grammar has more than the limit of {MAX_RULES:,} rules and groups")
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


def line_of(match: re.Match[str]) -> int:
    return match.string.count("\n", 0, match.start()) + 1
