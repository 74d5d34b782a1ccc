"""pydantic's JSON schemas, made fit for a grammar. Imported only for a type that uses pydantic."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from llama_actors.constraints.schemas import mapping_schema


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
