"""Asks the compiler for the values of enums, and the library for its default parameters."""

import re

from tools.upgrade.commands import UpgradeError
from tools.upgrade.headers import Declarations
from tools.upgrade.prefix import Prefix

Defaults = dict[str, dict[str, str]]
"""By struct and field."""

_SHOW = r"""
#include <stdio.h>
#include <type_traits>

template <typename Value> void put(const Value& value) {
    if constexpr (std::is_same_v<Value, bool>) printf(value ? " true" : " false");
    else if constexpr (std::is_floating_point_v<Value>) printf(" %.*g", sizeof value == 4 ? 7 : 15, value);
    else if constexpr (std::is_convertible_v<Value, const char*>) printf(value ? " \"%s\"" : " null", value);
    else if constexpr (std::is_array_v<Value>) for (const auto& item : value) put(item);
    else if constexpr (std::is_pointer_v<Value>) printf(value ? " not null" : " null");
    else if constexpr (std::is_scalar_v<Value>) printf(" %lld", (long long)value);
    else printf(" unreadable");
}
void show(const auto&... values) { (put(values), ...), puts(""); }
"""


def with_enum_values(prefix: Prefix, includes: str, declarations: Declarations) -> Declarations:
    enums = {key: members for key, members in declarations.items() if key.startswith("enum ")}
    constants = [constant for members in enums.values() for constant in members]
    values = _evaluate(prefix, includes, constants, link=False)
    return declarations | {key: {name: values[name] for name in members} for key, members in enums.items()}


def defaults(prefix: Prefix, includes: str, declarations: Declarations) -> Defaults:
    """What each function that gives default parameters returns. This raises if the library cannot be run."""
    expressions, texts = {}, {}
    for declaration in declarations.values():
        if match := re.match(
            r"(?:struct )?(\w+) (\w+_(?:default_params|params_default))\((?:void)?\)", str(declaration)
        ):
            key, call = f"struct {match[1]}", f"{match[2]}()"
            if key not in declarations:
                raise UpgradeError(f"{call} returns {match[1]}, whose fields were not found")
            for field, text in _members(key, declarations).items():
                expressions[key, field] = _leaves(f"{call}.{field}", text, declarations)
                texts[key, field] = text
    values = _evaluate(prefix, includes, list(expressions.values()), link=True)
    found: Defaults = {}
    for (key, field), expression in expressions.items():
        found.setdefault(key, {})[field] = _named(values[expression], texts[key, field], declarations)
    return found


def _members(key: str, declarations: Declarations) -> dict[str, str]:
    members = declarations.get(key)
    return members if isinstance(members, dict) else {}


def _leaves(expression: str, field: str, declarations: Declarations) -> str:
    """A struct inside a struct is shown as a list of its own fields."""
    held = re.fullmatch(r"(?:struct )?(\w+) \w+", field)
    members = _members(f"struct {held[1]}", declarations) if held else {}
    leaves = (_leaves(f"{expression}.{name}", text, declarations) for name, text in members.items())
    return ", ".join(leaves) or expression


def _evaluate(prefix: Prefix, includes: str, expressions: list[str], *, link: bool) -> dict[str, str]:
    body = "".join(f"show({expression});\n" for expression in expressions)
    lines = prefix.run(f"{includes}{_SHOW}int main() {{\n{body}}}\n", link=link).splitlines()
    return dict(zip(expressions, map(str.strip, lines), strict=True))


def _named(value: str, field: str, declarations: Declarations) -> str:
    """An enum's constant is given by name, so that a default changes only when its meaning does."""
    constants = _members(f"enum {field.removeprefix('enum ').split()[0]}", declarations)
    return next((name for name, number in constants.items() if number == value), value)
