"""Turns a caller's GBNF or Lark into Lark that llguidance enforces in full, or refuses it."""

import json
import re
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from llama_actors.constraints.schemas import strict_schema
from llama_actors.errors import InvalidConstraint

MAX_GRAMMAR_SIZE = 100_000
MAX_NESTING = 25
"""Brackets inside one another."""
MAX_RULES = 2_000
"""Rules and bracketed groups together. llguidance recurses through both, on the native stack."""

_STRING = r'"(?:\\.|[^"\\])*+"'
_LARK_TOKEN = re.compile(
    rf"""{_STRING} | (?:\#|//)[^\n]* | /(?:\\.|[^/\\])++/ | <[^<>\s]++> | @[\w-]+
    | %(?:json|regex|llguidance)\s* | (?P<option>stop|max_tokens|temperature)\s*+= | [\w-]+ | ::? | [][(){{}}]
    | &\s*+~ | ~(?!\s*+\d) | ["/]""",
    re.VERBOSE,
)
_GBNF_START = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]++\s*+::=")
_GBNF_TOKEN = re.compile(
    rf"""(?P<space>\s+|\#[^\n]*) | (?P<head>[\w-]++)\s*+::= | (?P<name>[\w-]+)
    | (?P<string>{_STRING}) | (?P<set>\[(?:\\.|[^]\\])*+]) | (?P<token><[^<>\s]+>)
    | (?P<operator>[()|*+?]|\{{[\d,\s]+}}) | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_GBNF_CHARACTER = re.compile(
    r'\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[]["\\nrt-])|.', re.DOTALL
)


def strict_lark(grammar: str) -> str:
    lark = _gbnf_to_lark(grammar) if _GBNF_START.match(grammar) else grammar
    parts, position, depth, rules = [], 0, 0, 0
    while match := _LARK_TOKEN.search(lark, position):
        parts.append(lark[position : match.end()])
        token, position = match[0].rstrip(), match.end()
        if token in ('"', "/"):
            raise InvalidConstraint(f"the grammar has an unclosed {token} on line {_line_of(match)}")
        if match["option"] or token.startswith("@"):
            raise InvalidConstraint(f"cannot enforce {token!r} on line {_line_of(match)} of the grammar")
        if token == "~":
            raise InvalidConstraint(
                f"the '~' on line {_line_of(match)} would admit control tokens as text; write /(?s:.*)/ & ~A"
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
        raise InvalidConstraint(
            f"{name} on line {_line_of(match)} is not followed by JSON: {error}"
        ) from None
    if name == "%llguidance" and argument != {}:
        raise InvalidConstraint(f"%llguidance options are not supported, on line {_line_of(match)}")
    text = json.dumps(strict_schema(argument)) if name == "%json" else match.string[match.end() : end]
    return text, end


def _line_of(match: re.Match[str]) -> int:
    return match.string.count("\n", 0, match.start()) + 1


def _gbnf_to_lark(gbnf: str) -> str:
    """llguidance's own converter misreads `\\u00e9`, and its `.` leaves out the newline."""
    rules: dict[str, list[re.Match[str]]] = {}
    body: list[re.Match[str]] = []
    for match in _GBNF_TOKEN.finditer(gbnf):
        if match["head"] in rules:
            raise InvalidConstraint(f"the grammar defines {match['head']!r} again on line {_line_of(match)}")
        if match["other"] not in (None, "."):
            raise InvalidConstraint(f"the grammar has an unexpected {match[0]!r} on line {_line_of(match)}")
        if match["head"]:
            body = rules[match["head"]] = []
        elif not match["space"]:
            body.append(match)

    uses = {
        name: {match[0] for match in body if match["name"] or match["token"]} for name, body in rules.items()
    }
    undefined = {"root"}.union(*uses.values()) - rules.keys()
    if missing := [name for name in undefined if not name.startswith("<")]:
        raise InvalidConstraint(f"the grammar has no rule called {min(missing)!r}")
    regular = _regular_rules(uses)
    names = {name: f"T{index}" if name in regular else f"r{index}" for index, name in enumerate(rules)}
    lines = [
        f"{names[name]}: {' '.join(_lark_piece(match, names) for match in body)}"
        for name, body in rules.items()
    ]
    return "\n".join([f"start: {names['root']}", *lines])


def _regular_rules(uses: dict[str, set[str]]) -> set[str]:
    """Rules that reach no recursion and no control token. As terminals they run in the fast lexer."""
    order = TopologicalSorter(uses)
    with suppress(CycleError):  # The sorter still gives every rule that does not depend on a cycle.
        order.prepare()
    regular: set[str] = set()
    while ready := [name for name in order.get_ready() if name in uses]:
        regular.update(ready)
        order.done(*ready)
    return regular


def _lark_piece(match: re.Match[str], names: dict[str, str]) -> str:
    text = match[0]
    if match["name"]:
        return names[text]
    if match["string"]:
        return lark_string("".join(_character(each, match) for each in _GBNF_CHARACTER.findall(text[1:-1])))
    if match["set"]:
        negation = "^" * text.startswith("[^")
        members = _GBNF_CHARACTER.findall(text[1 + len(negation) : -1])
        spelled = (
            "-"
            if each == "-" and 0 < index < len(members) - 1
            else f"\\x{{{ord(_character(each, match)):x}}}"
            for index, each in enumerate(members)
        )
        return f"/[{negation}{''.join(spelled)}]/"
    return "/(?s:.)/" if text == "." else "".join(text.split())


def _character(written: str, match: re.Match[str]) -> str:
    if len(written) == 2:
        return {"n": "\n", "r": "\r", "t": "\t"}.get(written[1], written[1])
    code = ord(written) if len(written) == 1 else int(written[2:], 16)
    if written == "\\" or code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise InvalidConstraint(f"the grammar has a bad escape on line {_line_of(match)}")
    return chr(code)
