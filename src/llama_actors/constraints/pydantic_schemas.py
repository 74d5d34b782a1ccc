"""pydantic's JSON schemas, made fit for a grammar. Imported only for a type that uses pydantic."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from llama_actors.constraints.schemas import DECIMAL, mapping_schema

_DECIMAL_LIMITS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}
_MOST_DIGITS, _MOST_PLACES = 12, 3
"""Before and after the point. Together they are as many as a JSON number keeps exactly."""


class ClosedSchemas(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> dict[str, Any]:
        result = super().generate_inner(schema)
        if schema["type"] in ("set", "frozenset"):
            result.pop("uniqueItems", None)  # Decoding drops the repeats.
        elif schema["type"] == "tagged-union" and "oneOf" in result:
            result["anyOf"] = result.pop("oneOf")  # The tags tell the options apart.
        elif schema["type"] == "dict" and "keys_schema" in schema:
            key = self.resolve_ref_schema(self.generate_inner(schema["keys_schema"]))
            for keyword in ("propertyNames", "patternProperties"):
                result.pop(keyword, None)
            result |= mapping_schema(key, self.generate_inner(schema.get("values_schema", {"type": "any"})))
        return result

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """pydantic's own has a string that, by its version, needs look-ahead or may be any text."""
        limits = {keyword: float(schema[key]) for key, keyword in _DECIMAL_LIMITS.items() if key in schema}
        number, digits, places = (
            {"type": "number", **limits},
            schema.get("max_digits"),
            schema.get("decimal_places"),
        )
        if digits is None and places is None:
            return number if limits else {"anyOf": [number, {"type": "string", "pattern": DECIMAL}]}

        def with_places(count: int) -> dict[str, Any]:
            bound = 10 ** min(digits - count, _MOST_DIGITS) if digits is not None else 10**_MOST_DIGITS
            step = {} if "multipleOf" in number else {"multipleOf": 1 / 10 ** min(count, _MOST_PLACES)}
            return {"allOf": [number, {"exclusiveMinimum": -bound, "exclusiveMaximum": bound, **step}]}

        return {
            "anyOf": list(
                map(with_places, range(min(digits, _MOST_PLACES) + 1) if places is None else [places])
            )
        }

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().typed_dict_schema(schema))


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    if "properties" not in schema:
        return schema
    # A union needs its tag even when the field has a default.
    tags = [name for name, field in schema["properties"].items() if "const" in field]
    required = list(dict.fromkeys([*schema.get("required", ()), *tags]))
    return schema | {"required": required, "additionalProperties": False}
