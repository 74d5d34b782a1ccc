import json
import random

import jsonschema
import pytest

from llama_actors.constraints.loosening import loosened
from llama_actors.errors import InvalidConstraint
from tests.typed.walks import admits, parse_constraint

# These three are what zod 4 writes.
EMAIL = {
    "type": "string",
    "format": "email",
    "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",  # noqa: E501
}
DURATION = {
    "type": "string",
    "format": "duration",
    "pattern": r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",  # noqa: E501
}
PHONE = {"type": "string", "format": "e164", "pattern": r"^\+[1-9]\d{6,14}$"}

TREE = {"type": "object", "properties": {"size": {"type": "integer"}}}
TREES = {name: {"properties": {"child": {"$ref": f"#/$defs/{name}"}}} for name in "ab"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (EMAIL, "a.b@example.org", "a!b@example.org"),
        (DURATION, "P1Y2DT3.5S", "1 day"),
        (PHONE, "+4712345678", "12345678"),
        ({"pattern": r"^(?=(a|[)]))+[a-c]\b(-)\2\(?=$"}, "a--(=", "d--(="),
        ({"type": "string", "pattern": "(", "maxLength": 2}, "ab", "abc"),
        ({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}, [1, 2], [3]),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, "1"),
        ({"items": {"$ref": "#/definitions/a"}, "definitions": {"a": PHONE}}, ["+4712345678"], ["1"]),
        ({"type": "array", "items": {"$ref": "#/$defs/absent"}}, [1], 1),
        (TREE | {"patternProperties": {"^(?!size)": {}}, "additionalProperties": False}, {"x": 1}, []),
        (TREE | {"maxProperties": 3, "required": True, "description": None}, {"size": 1}, {"size": ""}),
        (
            {"properties": {"a": "string", "b": {"type": "any"}, "c": {"const": 1}}},
            {"a": "", "b": 1},
            {"c": 2},
        ),
        (TREE | {"allOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": TREES}, {}, {"size": ""}),
        (PHONE | {"nullable": True}, None, "1"),
    ],
)
def test_what_can_be_enforced_is_kept(schema, good, bad):
    with pytest.raises(InvalidConstraint):
        parse_constraint({"json_schema": schema})
    assert admits(json.dumps(good), json_schema=loosened(schema))
    assert not admits(json.dumps(bad), json_schema=loosened(schema))


def test_an_enforceable_schema_loses_only_annotations_and_one_past_the_limits_is_refused():
    assert loosened(TREE | {"title": "Tree"}) == TREE | {"$defs": {}}
    with pytest.raises(InvalidConstraint, match="limit"):
        loosened({"description": "a" * 1_000_001})


SCALARS = [None, True, 0, 1, 2, 1.5, "", "a", "aa", "ab", "b a"]
VALUES = [*SCALARS, [], {}, *([each] for each in SCALARS), [1, 1], [1, "a"], {"a": 1, "b": "a"}]
VALUES += [{key: each} for key in ("a", "b", "ab") for each in SCALARS]
PATTERNS = ["^a", "^(?!a)", r"(.)\1", r"\ba", "(?<=a)b", "^(?=.b)a"]


def random_schema(chance, depth=2):
    if depth == 0:
        return chance.choice([True, False, {"type": "integer"}, {"const": "a"}, {"pattern": "^(?!a)"}])

    def inner():
        return random_schema(chance, depth - 1)

    options = {
        "type": lambda: chance.choice(["string", "number", "array", "object"]),
        "pattern": lambda: chance.choice(PATTERNS),
        "enum": lambda: chance.sample(VALUES, 9),
        "required": lambda: ["a"],
        "uniqueItems": lambda: True,
        "properties": lambda: {"a": inner()},
        "patternProperties": lambda: {pattern: inner() for pattern in chance.sample(PATTERNS, 2)},
        **dict.fromkeys(
            ["minimum", "maxLength", "minProperties", "maxProperties"], lambda: chance.randrange(3)
        ),
        **dict.fromkeys(["not", "items", "additionalProperties", "contains", "unevaluatedProperties"], inner),
        **dict.fromkeys(["oneOf", "anyOf", "allOf", "prefixItems"], lambda: [inner(), inner()]),
    }
    return {keyword: options[keyword]() for keyword in chance.sample(list(options), 4)}


def test_a_loosened_schema_is_accepted_and_admits_all_that_the_original_does():
    for seed in range(50):
        schema = random_schema(random.Random(seed))
        loose = loosened(schema)
        parse_constraint({"json_schema": loose})
        before, after = map(jsonschema.Draft202012Validator, (schema, loose))
        assert [value for value in VALUES if before.is_valid(value) and not after.is_valid(value)] == [], seed
