"""Asks the compiler for the values of enums, and the library for its default parameters."""

import re

from tools.upgrade.headers import Declarations
from tools.upgrade.prefix import Prefix

Defaults = dict[str, dict[str, str]]
"""By struct and field."""

_SHOW = r"""
#include <stdio.h>

void show(bool value) { puts(value ? "true" : "false"); }
void show(float value) { printf("%.7g\n", value); }
void show(double value) { printf("%.15g\n", value); }
void show(const char* value) { value ? printf("\"%s\"\n", value) : puts("null"); }
template <typename Target> void show(Target* value) { puts(value ? "not null" : "null"); }
template <typename Value> void show(Value value) {
    if constexpr (requires { (long long)value; }) printf("%lld\n", (long long)value);
    else puts("a struct");
}
"""


def with_enum_values(prefix: Prefix, includes: str, declarations: Declarations) -> Declarations:
    enums = {key: members for key, members in declarations.items() if key.startswith("enum ")}
    constants = [constant for members in enums.values() for constant in members]
    values = _evaluate(prefix, includes, constants, link=False)
    return declarations | {key: {name: values[name] for name in members} for key, members in enums.items()}


def defaults(prefix: Prefix, includes: str, declarations: Declarations) -> Defaults:
    """What each `..._default_params` function returns. This raises if the library cannot be run."""
    calls: dict[str, tuple[str, dict[str, str]]] = {}
    for declaration in declarations.values():
        if match := re.match(r"(?:struct )?(\w+) (\w+_default_params)\((?:void)?\)", str(declaration)):
            fields = declarations[key := f"struct {match[1]}"]
            assert isinstance(fields, dict)
            calls[key] = f"{match[2]}()", fields
    expressions = [f"{call}.{field}" for call, fields in calls.values() for field in fields]
    values = _evaluate(prefix, includes, expressions, link=True)
    return {
        key: {field: _named(values[f"{call}.{field}"], text, declarations) for field, text in fields.items()}
        for key, (call, fields) in calls.items()
    }


def _evaluate(prefix: Prefix, includes: str, expressions: list[str], *, link: bool) -> dict[str, str]:
    body = "".join(f"show({expression});\n" for expression in expressions)
    lines = prefix.run(f"{includes}{_SHOW}int main() {{\n{body}}}\n", link=link).splitlines()
    return dict(zip(expressions, lines, strict=True))


def _named(value: str, field: str, declarations: Declarations) -> str:
    """An enum's constant is given by name, so that a default changes only when its meaning does."""
    constants = declarations.get(f"enum {field.removeprefix('enum ').split()[0]}")
    if isinstance(constants, dict):
        return next((name for name, number in constants.items() if number == value), value)
    return value
