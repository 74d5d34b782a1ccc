"""Widens a JSON schema until it can be enforced, for a tool whose receiver checks the arguments itself."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from llama_actors.constraints.constraint import check, compose, json_grammar
from llama_actors.constraints.schemas import Rewriter, plain_copy
from llama_actors.constraints.shapes import cached
from llama_actors.errors import InvalidConstraint

_CACHED_SCHEMAS = 512
# The keywords that llguidance judges without looking at a subschema. Where two clash, the earlier stays.
_LOCAL = (
    *("type", "const", "enum", "required", "minItems", "maxItems", "pattern", "format", "minLength"),
    *("maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
_OUTLINE = {"type", "properties", "required", "additionalProperties", "prefixItems", "items"}
# Each of these applies to what the listed keywords leave over, so it would grow stricter without them.
_LEFT_OVER_BY = {"additionalProperties": ("properties", "patternProperties"), "items": ("prefixItems",)}
_REGEX_TOKEN = re.compile(
    r"""(?P<lookaround>\(\?<?[=!]) | (?P<boundary>\\[bB]) | (?P<backreference>\\[1-9]\d*|\\k<\w+>)
    | \[(?:\\.|[^]\\])*+] | \\. | .""",
    re.VERBOSE | re.DOTALL,
)


def loosened(schema: Mapping[str, Any] | bool) -> dict[str, Any]:
    """A schema that `json_grammar` and `check` accept, and that admits all that this one does.

    It has no annotations, and refers only to its own `$defs`. Only a schema past the limits on size and
    depth is refused. This blocks.
    """
    return dict(json.loads(_loosened(json.dumps(plain_copy(schema)))))


@cached(_CACHED_SCHEMAS)
def _loosened(text: str) -> str:
    original = json.loads(text)
    for rewriter in (_Whole, _Loose, _Outline):
        with suppress(InvalidConstraint):
            if _is_enforceable(result := rewriter(original).document()):
                return json.dumps(result)
    is_object = isinstance(original, dict) and original.get("type") == "object"
    return json.dumps({"type": "object"} if is_object else {})


class _Whole(Rewriter):
    """For a schema that can be enforced as it is."""

    def finished(self, result: dict[str, Any], original: dict[str, Any]) -> dict[str, Any]:
        # Validators disagree about formats, so a pattern beside one says best what the receiver takes.
        if "pattern" in result:
            result.pop("format", None)
        return result


class _Loose(_Whole):
    """Leaves out each keyword that cannot be enforced where it stands."""

    def refused(self, error: InvalidConstraint) -> None:
        pass

    def finished(self, result: dict[str, Any], original: dict[str, Any]) -> dict[str, Any]:
        if "oneOf" in result:  # Branches that have been widened may overlap.
            result.setdefault("anyOf", result.pop("oneOf"))
        if "pattern" in result:
            result["pattern"] = _without_assertions(result["pattern"])
        kept = self._kept(result)
        for keyword, others in _LEFT_OVER_BY.items():
            if any(other in original and other not in kept for other in others):
                kept.pop(keyword, None)
        return super().finished(kept, original)

    def _kept(self, schema: dict[str, Any]) -> dict[str, Any]:
        # Subschemas have had their turn, so a trial needs only their names.
        names: dict[str, Any] = {
            keyword: {name: {} for name in schema[keyword]}
            for keyword in ("properties", "patternProperties")
            if keyword in schema
        }
        trial = {keyword: schema[keyword] for keyword in _LOCAL if keyword in schema} | names
        trial |= {"additionalProperties": False} if schema.get("additionalProperties") is False else {}
        trial |= {key: schema[key] for key in ("minProperties", "maxProperties") if key in schema}
        if _is_enforceable(trial):
            return schema
        passed: dict[str, Any] = {}
        for keyword, value in trial.items():
            if _is_enforceable(passed | {keyword: value}):
                passed[keyword] = value
        return {key: value for key, value in schema.items() if key in passed or key not in trial}


class _Outline(_Loose):
    """For a schema whose parts can be enforced, but not together: keeps names, types and choices."""

    def _kept(self, schema: dict[str, Any]) -> dict[str, Any]:
        # llguidance gives up when it must intersect too much, so a combiner stands alone or not at all.
        alone = next((key for key in ("$ref", "const", "enum", "anyOf") if key in schema), None)
        keywords = {alone} if alone and "properties" not in schema else _OUTLINE
        return super()._kept({key: value for key, value in schema.items() if key in keywords})


def _is_enforceable(schema: dict[str, Any]) -> bool:
    try:
        check(compose("start: @part", json_grammar("part", schema)))
    except InvalidConstraint:
        return False
    return True


def _without_assertions(pattern: str) -> str:
    """A pattern that matches at least as much, without look-around, word boundaries or back-references."""
    parts, open_in_lookaround = [], 0
    for token in _REGEX_TOKEN.finditer(pattern):
        if open_in_lookaround:
            open_in_lookaround += token[0].startswith("(") - (token[0] == ")")
        elif token["lookaround"]:
            open_in_lookaround = 1
            parts.append("(?:)")  # A quantifier may follow.
        elif token["backreference"]:
            parts.append(r"(?:[\s\S]*)")
        elif not token["boundary"]:
            parts.append(token[0])
    return "".join(parts)
