"""Describes the public API as facts, so that a later version can be checked to have them all.

`python -m tests.released.surface` prints the facts of the installed version. 0.1.0/surface.json is what that
release printed.
"""

import inspect
import json
import re
import sys
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from importlib import import_module
from pathlib import Path
from types import NoneType
from typing import Literal, get_args, get_origin, get_type_hints, is_typeddict

import typer

import llama_actors
from llama_actors.cli import app
from llama_actors.server import create_app

MODULES = [f"llama_actors{name}" for name in ("", ".actors", ".blocking", ".server", ".testing")]
HANDLES = {
    "Model",
    "Session",
    "Stream",
    "Embedder",
    "EmbeddingStream",
    "Supervisor",
    "ActorRef",
    "Incarnation",
}
"""Only the library makes these, so their constructors are private."""
PROTOCOLS = {"__aenter__", "__aexit__", "__aiter__", "__anext__", "__enter__", "__exit__"}
PROTOCOLS |= {"__iter__", "__next__", "__len__", "__class_getitem__"}


def surface():
    """The facts about each export, member, command, flag and route."""
    subjects, first_names = {}, {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if (first := first_names.setdefault(id(thing), path)) != path:
                subjects[path] = [f"is {first}"]
            else:
                subjects |= describe(path, thing)
    subjects |= describe_command("llama-actors", typer.main.get_command(app))
    return subjects | {route.path: sorted(route.methods) for route in create_app({}).routes}


def describe(path, thing):
    if is_typeddict(thing):
        return {path: option_facts(thing)}
    if inspect.isfunction(thing):
        return {path: call_facts(thing)}
    if not inspect.isclass(thing):  # A union or a literal.
        return {path: [getattr(member, "__name__", member) for member in get_args(thing)]}
    facts = [f"is a {base.__name__}" for base in thing.__mro__[1:-1] if is_public(base)]
    facts += ["frozen"] * (is_dataclass(thing) and thing.__dataclass_params__.frozen)
    facts += sorted(name for name in PROTOCOLS if hasattr(thing, name))
    subjects = {path: facts}
    if thing.__name__ not in HANDLES and inspect.isfunction(thing.__init__) and thing.__name__ != "Spec":
        subjects[f"{path}()"] = call_facts(thing.__init__, thing)
    for name in sorted(members(thing)):
        if inspect.isfunction(member := inspect.getattr_static(thing, name, None)):
            subjects[f"{path}.{name}()"] = call_facts(member)
        else:
            facts.append(f".{name}")
    return subjects


def is_public(kind):
    return kind.__module__ == "builtins" or kind.__name__ in llama_actors.__all__


def members(kind):
    """Methods, properties, fields, and the attributes that a constructor sets."""
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("llama_actors"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            if "__init__" in vars(base) and not is_dataclass(base):
                names |= set(re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(base.__init__)))
    return {name for name in names if not name.startswith("_")}


def call_facts(function, owner=None):
    made = {
        field.name: field.default_factory()
        for field in (fields(owner) if is_dataclass(owner) else ())
        if field.default_factory is not MISSING
    }
    facts = ["async" if inspect.iscoroutinefunction(function) else "sync"]
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, parameter in enumerate(parameters):
        name = parameter.name
        if parameter.kind is parameter.VAR_KEYWORD:
            facts += keyword_facts(function, parameter.annotation)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            facts.append("*")
        else:
            place = {parameter.KEYWORD_ONLY: "*", parameter.POSITIONAL_ONLY: f"{position}/"}
            facts.append(f"{place.get(parameter.kind, position)}:{name}")
            default = made.get(name, parameter.default)
            facts.append(f"requires {name}" if default is parameter.empty else f"{name}={default!r}")
    return facts


def keyword_facts(function, annotation):
    """An exported `TypedDict` has facts of its own. The keys of any other are facts of the call."""
    if isinstance(annotation, str):
        annotation = eval(annotation, vars(sys.modules[function.__module__]))
    (options,) = get_args(annotation)
    return [f"**{options.__name__}"] if is_public(options) else option_facts(options)


def option_facts(options):
    facts = [f"requires {name}" for name in sorted(options.__required_keys__)]
    for name, kind in get_type_hints(options).items():
        facts += [name, *(f"{name}={word!r}" for word in literals(kind))]
    return facts


def literals(kind):
    if get_origin(kind) is Literal:
        return get_args(kind)
    return [word for part in get_args(kind) for word in literals(part)]


def describe_command(path, command):
    subjects = {path: []}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    hints = get_type_hints(command.callback) if command.callback else {}
    for parameter in command.params:
        label = f"argument {arguments.index(parameter)}" if parameter in arguments else parameter.opts[0]
        # A default path lies in the user's home folder.
        default = (
            Path(given).name if Path(given := str(parameter.default)).is_absolute() else parameter.default
        )
        values = value_facts(hints[parameter.name])
        subjects[path] += [f"requires {label}"] if parameter.required else []
        subjects[f"{path} {label}"] = [
            *(() if parameter in arguments else (*parameter.opts[1:], *parameter.secondary_opts)),
            *values,
            *(["Path"] if "str" in values else []),  # A flag that takes any text takes a path.
            *([f"${parameter.envvar}"] if parameter.envvar else []),
            *([] if parameter.required else [f"={default!r}"]),
        ]
    for name, child in getattr(command, "commands", {}).items():
        subjects |= describe_command(f"{path} {name}", child)
    return subjects


def value_facts(kind):
    """What a flag takes: the words that it allows, or else its type."""
    if get_origin(kind) is Literal:
        return get_args(kind)
    if parts := get_args(kind):
        facts = [fact for part in parts if part is not NoneType for fact in value_facts(part)]
        return facts + ["repeats"] * (get_origin(kind) is list)
    return [member.value for member in kind] if issubclass(kind, Enum) else [kind.__name__]


if __name__ == "__main__":
    lines = (f"{json.dumps(subject)}: {json.dumps(facts)}" for subject, facts in surface().items())
    print("{", ",\n".join(lines), "}", sep="\n")
