"""Reads the declarations in llama.cpp's C headers.

The compiler's preprocessor goes first, so what is left is plain declarations. Each is written out again
with its own spacing, so that only a change of meaning, or of a name, changes its text.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tools.upgrade.prefix import Prefix

Declaration = str | dict[str, str]
"""A struct maps its fields, in order, to their declarations; an enum maps its constants to their values."""
Declarations = dict[str, Declaration]
"""By kind and name, such as "enum llama_pooling_type", for there is also a function of that name."""

TAGS = ("struct", "union", "enum")

_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\w+|\.\.\.|\S')
_NEEDLESS_SPACE = re.compile(r"(?<=[(\[]) | (?=[)\],;\[])| (?=\((?! \*))|(?<=\( \*) |(?<=\*) (?=\*)")
_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


def includes(headers: Iterable[str]) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)


def read(prefix: Prefix, headers: Iterable[str]) -> Declarations:
    """The constants of enums have no values yet: only the compiler can be trusted with those."""
    declarations: Declarations = {}
    code, inside = [], False
    for line in prefix.preprocess(includes(headers)).splitlines():
        if marker := re.match(r'# \d+ "(.*)"', line):
            inside = Path(marker[1]).parent == prefix.include
        elif inside and (macro := re.match(r"#define (\w+)(.*)", line)):
            declarations[f"macro {macro[1]}"] = " ".join(macro[2].split())
        elif inside and not line.startswith("#"):
            code.append(line)
    for statement in _statements(_TOKEN.findall(re.sub(r'extern\s*"C"\s*\{', "", "\n".join(code)))):
        declarations.update(_declared(statement))
    return declarations


def _statements(tokens: list[str]) -> Iterator[list[str]]:
    statement: list[str] = []
    depth = 0
    for token in tokens:
        if depth == 0 and token in (";", "}"):  # Such a brace closes `extern "C"`.
            if statement:
                yield statement
            statement = []
            continue
        statement.append(token)
        depth += _DEPTH.get(token, 0)
        if depth == 0 and token == "}" and statement[0] == "namespace":  # It holds only C++ conveniences.
            statement = []
        elif depth == 0 and token == "}" and statement[(body := statement.index("{")) - 1] == ")":
            yield statement[:body]  # An inline function ends without a semicolon.
            statement = []


def _declared(statement: list[str]) -> Iterator[tuple[str, Declaration]]:
    note = " [[deprecated]]" if "deprecated" in statement else ""
    tokens = _without_attributes(statement)
    if "{" in tokens:
        yield from _defined(tokens)
    elif tokens[0] == "typedef":
        yield f"typedef {_name(tokens)}", _text(tokens[1:]) + note
    elif tokens[0] == "static_assert":
        return
    elif "=" in tokens and "(" not in tokens[: tokens.index("=")]:  # Not a default argument.
        yield f"constant {tokens[tokens.index('=') - 1]}", _text(tokens)
    elif "(" in tokens:
        yield f"function {_name(tokens)}", _text(tokens) + note


def _defined(tokens: list[str]) -> Iterator[tuple[str, Declaration]]:
    head, body, tail = _around_braces(tokens)
    kind, *tag = (token for token in head if token != "typedef")
    if kind not in TAGS:
        return
    members = {item[0]: "" for item in _split(body, ",")} if kind == "enum" else dict(_fields(body))
    name = (tag or tail or list(members))[0]
    yield f"{kind} {name}", members
    if tail and tail != [name]:
        yield f"typedef {_name(tail)}", _text([kind, name, *tail])


def _fields(body: list[str]) -> Iterator[tuple[str, str]]:
    for field in _split(body, ";"):
        if field[-1] == "}":  # The members of a nameless union are the struct's own.
            head, inner, _ = _around_braces(field)
            yield from ((name, f"{head[0]} {{ {text} }}") for name, text in _fields(inner))
        else:
            declarators = _around_braces(field)[2] if "{" in field else field
            yield from ((_name(declarator), _text(field)) for declarator in _split(declarators, ","))


def _name(tokens: list[str]) -> str:
    for index, token in enumerate(tokens):
        if tokens[index : index + 2] == ["(", "*"]:
            return tokens[index + 2]
        if token in ("(", "[", ":"):
            return tokens[index - 1]
    return tokens[-1]


def _text(tokens: list[str]) -> str:
    return _NEEDLESS_SPACE.sub("", " ".join(tokens))


def _around_braces(tokens: list[str]) -> tuple[list[str], list[str], list[str]]:
    start = tokens.index("{")
    end = _closing(tokens, start)
    return tokens[:start], tokens[start + 1 : end], tokens[end + 1 :]


def _closing(tokens: list[str], start: int) -> int:
    depth = 0
    for index in range(start, len(tokens)):
        depth += _DEPTH.get(tokens[index], 0)
        if depth == 0:
            break
    return index


def _split(tokens: list[str], separator: str) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += _DEPTH.get(token, 0)
        if depth == 0 and token == separator:
            parts.append([])
        else:
            parts[-1].append(token)
    return [part for part in parts if part]


def _without_attributes(tokens: list[str]) -> list[str]:
    kept, index = [], 0
    while index < len(tokens):
        if tokens[index] == "__attribute__":
            index = _closing(tokens, index + 1)
        elif tokens[index : index + 2] == ["[", "["]:
            index = _closing(tokens, index)
        elif tokens[index] != "extern":
            kept.append(tokens[index])
        index += 1
    return kept
