"""Renders a model's chat template as transformers does, in Jinja2's sandbox.

The templates in GGUF files are written for llama.cpp's own engine, which allows more. So a template may also
change the lists that it is given, and use what is not defined as if it were empty.
"""

import json
from datetime import datetime
from itertools import count
from typing import Any, NoReturn

from jinja2 import ChainableUndefined, TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from llama_actors.actors.tasks import stop_if_abandoned

_MOST_STEPS = 10_000_000
"""Passes through a loop and calls of a macro, in one rendering."""


class ChatTemplate:
    def __init__(self, source: str) -> None:
        environment = SandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            undefined=_Empty,
            extensions=[loopcontrols, _GenerationBlock],
        )
        # Jinja2's own `safe` would escape for HTML any text that is joined to its result.
        environment.filters.update(tojson=_to_json, safe=str, count_step=_count_step)
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        try:
            tree = environment.parse(source)
            repeated: list[nodes.For | nodes.Macro] = [*tree.find_all(nodes.For), *tree.find_all(nodes.Macro)]
            for node in repeated:
                step = nodes.Filter(nodes.Const(None), "count_step", [], [], None, None)
                node.body.insert(0, nodes.ExprStmt(step).set_lineno(node.lineno).set_environment(environment))
            self._template = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise ValueError(
                f"the chat template is malformed at line {error.lineno}: {error.message}"
            ) from None
        except (SyntaxError, RecursionError) as error:  # Jinja2 leaves some faults for Python to find.
            raise ValueError(f"the chat template is malformed: {error}") from None

    def render(self, **variables: Any) -> str:
        try:
            return self._template.render({"tools": None, "documents": None} | variables | {"_steps": count()})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"the chat template refused these messages: {error}") from error


class _Empty(ChainableUndefined):
    def __getattr__(self, name: str) -> Any:
        if self._undefined_exception is SecurityError:
            self._fail_with_undefined_error()
        return super().__getattr__(name)

    def __add__(self, other: Any) -> Any:
        return other

    __radd__ = __add__


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja2 declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@pass_context
def _count_step(context: Context, _: None) -> None:
    """Runs at the top of every loop and macro, so that a rendering can be cancelled, and always ends."""
    stop_if_abandoned()
    if next(context["_steps"]) > _MOST_STEPS:
        raise TemplateError(f"it takes more than the limit of {_MOST_STEPS:,} steps")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja2's own filter escapes for HTML and sorts keys, which models were not trained on."""
    return json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
        default=lambda lazy: None if isinstance(lazy, _Empty) else list(lazy),  # Filters return generators.
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
