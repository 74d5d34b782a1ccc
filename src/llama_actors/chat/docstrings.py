"""Reads a function's description, and those of its arguments, from Google and Sphinx docstrings."""

import re
import textwrap

_ARGUMENT_HEADINGS = "Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments"
_INDENTED_LINES = r"(?:\n[ \t]*(?=\n)|\n[ \t]+.*)*"
_GOOGLE_SECTION = re.compile(
    rf"^(?:(?P<arguments>{_ARGUMENT_HEADINGS})|Returns?|Yields?|Raises):[ \t]*$(?P<body>{_INDENTED_LINES})",
    re.MULTILINE,
)
_GOOGLE_ARGUMENT = re.compile(rf"^(\w+) *(?:\(.*?\))? *:(.*{_INDENTED_LINES})", re.MULTILINE)
_SPHINX_FIELD = re.compile(
    r"^:(?:(?:param|parameter|arg|argument|key|keyword) (?:[^:\n]* )?(?P<name>\w+)"
    rf"|(?:type|returns?|rtype|raises?)\b[^:\n]*):(?P<text>.*{_INDENTED_LINES})",
    re.MULTILINE,
)


def read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """`docstring` is as `inspect.getdoc` gives it."""
    arguments = {field["name"]: field["text"] for field in _SPHINX_FIELD.finditer(docstring) if field["name"]}
    for section in _GOOGLE_SECTION.finditer(docstring):
        if section["arguments"]:
            arguments.update(_GOOGLE_ARGUMENT.findall(textwrap.dedent(section["body"])))
    description = _SPHINX_FIELD.sub("", _GOOGLE_SECTION.sub("", docstring))
    return (
        re.sub(r"\n{3,}", "\n\n", description).strip(),
        {name: " ".join(text.split()) for name, text in arguments.items()},
    )
