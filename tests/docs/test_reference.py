"""Holds docs/api.md to the code. Each name has a row of a table, or a section with a table of its own."""

import inspect
import re
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module
from typing import is_typeddict

import pytest

import llama_actors
from llama_actors import blocking
from llama_actors.sessions.options import SessionOptions
from tests.docs.pages import ROOT

REFERENCE = (ROOT / "docs" / "api.md").read_text()
MODULES = [
    import_module(f"llama_actors{name}")
    for name in ("", ".actors", ".mcp", ".metrics", ".server", ".testing")
]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
SECTIONS = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^#|\Z)", REFERENCE, re.MULTILINE | re.DOTALL))
OUTSIDE_SECTIONS = re.sub(r"(?ms)^### `.*?(?=^#|\Z)", "", REFERENCE)
ROWS = {match[1]: match[0] for match in re.finditer(r"(?m)^\| `(?:await )?(\w+).*", OUTSIDE_SECTIONS)}


def spans(text):
    return set(re.findall(r"`([^`]+)`", text))


def first_column(text):
    return spans(" ".join(re.findall(r"(?m)^\| (.*?) \|", text)))


def written(name, function):
    """A call as the reference writes it: with its defaults and without its types."""
    factories = fields(function) if is_dataclass(function) else ()
    made = {
        field.name: field.default_factory() for field in factories if field.default_factory is not MISSING
    }
    parameters = [
        parameter.replace(annotation=parameter.empty, default=made.get(parameter.name, parameter.default))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{'await ' * inspect.iscoroutinefunction(function)}{name}{inspect.Signature(parameters)}"


def members(kind):
    """Its own public methods, properties and fields, and the attributes that its `__init__` sets."""
    if not inspect.isclass(kind) or is_typeddict(kind):
        return set()
    own = vars(kind)
    assigned = re.findall(r"self\.(\w+) = ", inspect.getsource(own["__init__"])) if has_own_init(kind) else []
    return {
        written(name, own[name]) if inspect.isfunction(own.get(name)) else name
        for name in (*own, *inspect.get_annotations(kind), *assigned)
        if not name.startswith("_") and not hasattr(Exception, name)
    }


def has_own_init(kind):
    return "__init__" in vars(kind) and not is_dataclass(kind)


def test_it_has_every_public_name_and_no_other():
    assert SECTIONS.keys() | ROWS.keys() == PUBLIC.keys()


@pytest.mark.parametrize("name", sorted(SECTIONS))
def test_a_section_has_exactly_the_members_of_its_class(name):
    assert first_column(SECTIONS[name]) == members(PUBLIC[name])


@pytest.mark.parametrize("name", sorted(ROWS))
def test_a_row_has_the_members_of_its_class(name):
    missing = members(PUBLIC[name]) - spans(ROWS[name]) - set(re.findall(r"\w+", ROWS[name].split("`")[1]))
    assert missing <= ({"build()"} if name.endswith("Spec") else set())


@pytest.mark.parametrize("name", sorted(PUBLIC))
def test_a_signature_is_the_real_one(name):
    shown = {span for span in spans(REFERENCE) if span.removeprefix("await ").startswith(f"{name}(")}
    if shown or inspect.isfunction(PUBLIC[name]):
        assert shown == {written(name, PUBLIC[name])}


@pytest.mark.parametrize("name", blocking.__all__)
def test_a_blocking_name_matches_its_async_namesake(name):
    expected = {member.removeprefix("await ") for member in members(PUBLIC[name])}
    assert f"`{name}`" in REFERENCE.partition("## Blocking")[2]
    assert members(getattr(blocking, name)) == expected


@pytest.mark.parametrize(
    ("options", "page"),
    [
        (llama_actors.ModelOptions, "model-options.md"),
        (llama_actors.RequestOptions, "generating.md"),
        (llama_actors.EmbedderOptions, "embeddings.md"),
        (SessionOptions, "sessions.md"),
    ],
)
def test_the_tables_of_options_are_complete_and_current(options, page):
    tables = re.findall(r"(?m)^\| Option .*\n(?:\|.*\n)+", (ROOT / "docs" / page).read_text())
    assert first_column("".join(tables)) - {"type"} == options.__annotations__.keys()
