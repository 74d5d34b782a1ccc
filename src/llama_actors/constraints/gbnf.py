"""Translates llama.cpp's GBNF into Lark.

llguidance's own converter misreads `\\u00e9`, and its `.` leaves out the newline.
"""

import re
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from llama_actors.constraints.lark import STRING, lark_string, line_of
from llama_actors.errors import InvalidConstraint

_START = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]++\s*+::=")
_TOKEN = re.compile(
    rf"""(?P<space>\s+|\#[^\n]*) | (?P<head>[\w-]++)\s*+::= | (?P<name>[\w-]+) | (?P<string>{STRING})
    | (?P<set>\[(?:\\.|[^]\\])*+]) | (?P<token><[^<>\s]+>) | (?P<operator>[()|*+?]|\{{[\d,\s]+}})
    | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r'\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[]["\\nrt-])|.', re.DOTALL)


def is_gbnf(grammar: str) -> bool:
    return _START.match(grammar) is not None


def gbnf_to_lark(gbnf: str) -> str:
    rules: dict[str, list[re.Match[str]]] = {}
    body: list[re.Match[str]] = []
    for match in _TOKEN.finditer(gbnf):
        if match["head"] in rules:
            raise InvalidConstraint(f"the grammar defines {match['head']!r} again on line {line_of(match)}")
        if match["other"] not in (None, "."):
            raise InvalidConstraint(f"the grammar has an unexpected {match[0]!r} on line {line_of(match)}")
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
        return lark_string("".join(_character(each, match) for each in _CHARACTER.findall(text[1:-1])))
    if match["set"]:
        negation = "^" * text.startswith("[^")
        members = _CHARACTER.findall(text[1 + len(negation) : -1])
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
        raise InvalidConstraint(f"the grammar has a bad escape on line {line_of(match)}")
    return chr(code)
