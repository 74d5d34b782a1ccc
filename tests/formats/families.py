"""A small template of our own for each format, and ways to see a reply as a model would write it."""

from dataclasses import replace
from functools import cache, cached_property
from itertools import groupby
from typing import Any

from llama_actors.chat.formats.format import choose_format
from llama_actors.messages import Message, ToolCall, as_dict

QUESTION = Message("user", "Rain in Oslo?")
STOP = "<stop>"


def tool(name: str, required: tuple[str, ...] = (), **properties: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {
        "type": "function",
        "function": {"name": name, "parameters": schema | {"additionalProperties": False}},
    }


def strict(tool: dict[str, Any]) -> dict[str, Any]:
    return tool | {"function": tool["function"] | {"strict": True}}


TOOLS = [
    tool(
        "forecast",
        ("city",),
        city={"type": "string"},
        days={"type": "integer", "minimum": -99, "maximum": 99},
        exact={"type": "boolean"},
        notes={"type": "array", "items": {"type": "string"}},
        unit={"anyOf": [{"enum": ["mm", "in", "7"]}, {"type": "null"}]},
    ),
    tool("fore"),
]


def _template(
    assistant: str, *, header: str = "<turn>{{ m.role }}:", opening: str = "<turn>assistant:"
) -> str:
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}" + header + "{% if m.role == 'assistant' %}" + assistant + "{% else %}"
        "{{ m.content }}{% endif %}" + STOP + "{% endfor %}"
        "{% if add_generation_prompt %}" + opening + "{% endif %}"
    )


def _calls(call: str, between: str = "") -> str:
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        + call
        + "{% if not loop.last %}{{ '" + between + "' }}{% endif %}{% endfor %}"
    )  # fmt: skip


_THINK = r"{% if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}"
_SHORT_ID = "{{ raise_exception('a bad id') if c.id | length != 9 else '' }}"
_XML_ARGUMENTS = (
    "{% for key, value in f.arguments | items %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n{% endfor %}"
)
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for key, item in v | dictsort %}{{ key }}:{{ show(item) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for item in v %}{{ show(item) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
TEMPLATES = {
    "hermes": _template(
        _THINK + "{{ m.content }}" + _calls("<tool_call>\n{{ f | tojson }}\n</tool_call>", r"\n"),
        opening="<turn>assistant:{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    "qwen-xml": _template(
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}"
        + _calls(
            "<tool_call>\n<function={{ f.name }}>\n" + _XML_ARGUMENTS + "</function>\n</tool_call>", r"\n"
        ),
        opening="<turn>assistant:<think>\n",
    ),
    "llama3": _template(
        "{{ raise_exception('one call only') if m.tool_calls | length > 1 else m.content }}"
        + _calls("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"),
        header="{{ '<|start_header_id|>ipython' if m.role == 'tool' else '<|start_header_id|>' + m.role }}:",
        opening="<|start_header_id|>assistant:",
    ),
    "mistral": _template(
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}"
        + _calls(_SHORT_ID + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}")
    ),
    "mistral-list": _template(
        "{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS]["
        + _calls(_SHORT_ID + "{{ dict(f, id=c.id) | tojson }}", ", ")
        + "]{% endif %}"
    ),
    "gemma4": _GEMMA_VALUE
    + _template(
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
        + _calls("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>")
        + "{{ m.content }}"
    ),
    "gpt-oss": _template(
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        "<|start|>assistant{% endif %}"
        + _calls(" to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}")
        + "{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
        header="<|start|>{{ m.role }}",
        opening="<|start|>assistant",
    ),
    "generic": "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<stop>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}",
}


def merged(parts: list[Any]) -> list[Any]:
    """With neighbouring pieces joined, and without the random ids."""
    whole: list[Any] = []
    for kind, run in groupby(parts, type):
        if kind is ToolCall:
            whole += [replace(call, id="") for call in run]
        else:
            whole.append(kind("".join(part.text for part in run)))
    return whole


class Family:
    def __init__(self, name: str) -> None:
        self.format = choose_format(TEMPLATES[name])
        self.reasons = name in ("hermes", "qwen-xml", "mistral", "gemma4", "gpt-oss")
        self.most_calls = 1 if name in ("llama3", "gpt-oss") else 3

    @cached_property
    def prompt(self) -> str:
        return self._render([QUESTION], add_generation_prompt=True)

    def written(self, text: str = "", reasoning: str = "", calls: tuple[ToolCall, ...] = ()) -> str:
        """What the model adds to the prompt for this reply."""
        whole = self._render([QUESTION, Message("assistant", text, reasoning=reasoning, tool_calls=calls)])
        assert whole.startswith(self.prompt)
        return whole.removeprefix(self.prompt).removesuffix(STOP)

    def parsed(
        self, *pieces: str, tools: Any = TOOLS, prompt: str | None = None, answer: bool = False
    ) -> list[Any]:
        parser = self.format.parser(self.position(prompt), tools, answer)
        return merged([part for piece in pieces for part in parser.feed(piece)] + parser.finish())

    def position(self, prompt: str | None = None) -> str:
        return self.format.layout.position(self.prompt if prompt is None else prompt)

    def _render(self, messages: list[Message], **variables: Any) -> str:
        prepared = self.format.prepare([as_dict(message) for message in messages], TOOLS, None)
        return self.format.adapted.template.render(**prepared, **variables)


family = cache(Family)
