import json
import re
import subprocess
import sys

import jsonschema
import pytest

from llama_actors.constraints.constraint import check, compose, json_grammar
from llama_actors.errors import InvalidConstraint
from tests.typed.walks import admits, parse_constraint


def nested(depth):
    schema = {"type": "integer"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def chain(length):
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def cyclic():
    schema = {"type": "array"}
    schema["items"] = schema
    return schema


def doubling(depth):
    schema = {}
    for _ in range(depth):
        schema = {"anyOf": [schema, schema]}
    return schema


def test_no_constraint_is_none_and_two_are_an_error():
    assert parse_constraint({"regex": None}) is None
    with pytest.raises(ValueError, match="regex and choices"):
        parse_constraint({"regex": "a", "choices": ["a"]})


@pytest.mark.parametrize(
    "options", [{"regex": 3}, {"grammar": b"a"}, {"choices": "ab"}, {"choices": [1]}, {"json_schema": "{}"}]
)
def test_an_option_of_the_wrong_type_is_a_type_error(options):
    with pytest.raises(TypeError, match="must be"):
        parse_constraint(options)


def test_importing_loads_neither_llguidance_nor_pydantic():
    code = (
        "import sys, llama_actors.chat.tools, llama_actors.engine.grammar;"
        "print({'llguidance', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_schema_is_cached_by_its_content():
    schema = {"enum": [1]}
    first = parse_constraint({"json_schema": schema})
    assert parse_constraint({"json_schema": {"enum": [1]}}) is first
    schema["enum"] = [True]
    assert parse_constraint({"json_schema": schema}).parse("true") is True


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"a": {"not": {"const": 1}}}}, "'not' at #/properties/a"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "if": {}}, "'if'"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "array", "requried": []}, "did you mean 'required'"),
        ({"type": "integer", "max": 3}, "'max'"),
        ({"type": "string", "required": True}, "required"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"const": 2**53 + 1}, "const"),
        ({"$ref": "other.json#/a"}, r"\$ref"),
        ({"$ref": "#/$defs/absent"}, r"\$ref"),
        ({"items": {"$id": "inner", "items": {"$ref": "#"}}}, r"\$id"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        (False, "Unsatisfiable"),
        ({"const": float("nan")}, "finite"),
        ({"const": {1}}, "not JSON"),
        ({"const": "\ud800"}, "surrogate"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, named):
    with pytest.raises(InvalidConstraint, match=named):
        parse_constraint({"json_schema": schema})


@pytest.mark.parametrize(
    "options",
    [
        {"grammar": "start: " + "(" * 60_000 + '"a"' + ")" * 60_000},
        {"grammar": "root ::= " + "(" * 60_000 + '"a"' + ")" * 60_000},
        {"regex": "(" * 60_000 + "a" + ")" * 60_000},
        {"grammar": "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(3_000))},
        {"grammar": "start: %json " + '{"items":' * 200 + "{}" + "}" * 200},
        {"grammar": "root ::= " + "(" * 26 + '"a"' + ")" * 26},
        {"regex": "(" * 4_000 + "a" + ")" * 4_000},
        {"choices": ["a" * 1_000_001]},
        {"json_schema": nested(2_000)},
        {"json_schema": cyclic()},
        {"json_schema": doubling(40)},
        {"json_schema": chain(2_000)},
        {"json_schema": {"properties": {f"p{i}": {} for i in range(20_000)}}},
        {"json_schema": {"type": "array", "maxItems": 10**9}},
    ],
)
def test_what_is_too_large_or_deep_is_refused(options):
    with pytest.raises(InvalidConstraint, match=r"limit|maximum"):
        parse_constraint(options)


@pytest.mark.parametrize("schema", [nested(99), chain(249)])
def test_a_schema_just_within_the_limits_works(schema):
    assert admits("[[]]", json_schema=schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "1", "2"),
        ({"minimum": 0, "enum": [0, 1], "exclusiveMinimum": True}, "1", "0"),
        ({"items": [{"const": 1}], "allOf": [{}], "additionalItems": False}, "[1]", "[1, 1]"),
        ({"properties": {"a": {"const": 1}}}, '{"a": 1, "b": 2}', r'{"a": 1, "\u0061": 2}'),
        ({"format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        ({"format": "date-time"}, '"2024-02-29T10:00:59Z"', '"2024-02-29T10:00:60Z"'),
        ({"type": "integer", "format": "int32"}, "2147483647", "2147483648"),
        ({"type": "integer", "format": "int64"}, str(10**17), str(2**63)),
        ({"type": "integer", "minimum": 2**53 + 1}, str(2**54), str(2**53)),
        (
            {"properties": {"not": {"const": {"$ref": "x"}}}, "x-note": 1},
            '{"not": {"$ref": "x"}}',
            '{"not": 1}',
        ),
        ({"$ref": "#/definitions/a~1b", "definitions": {"a/b": {"const": 1}, "c": {"if": {}}}}, "1", "2"),
        (True, "[null]", "[null"),
        ({"type": "string", "nullable": True}, "null", "1"),
        ({"type": "string", "nullable": False}, '""', "null"),
        ({"type": ["string", "integer"], "format": "date", "nullable": True}, "null", '"a"'),
        ({"type": "string", "enum": ["a"], "nullable": True}, "null", '"b"'),
        (
            {"items": {"$ref": "#/$defs/a", "nullable": True}, "$defs": {"a": {"const": 1}}},
            "[1, null]",
            "[2]",
        ),
        ({"properties": {"nullable": {"const": 1}}}, '{"nullable": 1}', '{"nullable": null}'),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, '""', "1"),
        ({"propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}}, '{"a": 1}', '{"a": 2}'),
    ],
)
def test_schemas_are_enforced_at_their_edges(schema, good, bad):
    assert admits(good, json_schema=schema)
    assert not admits(bad, json_schema=schema)


def test_every_walk_of_a_schema_validates_and_has_fixed_whitespace(walker):
    schema = {
        "type": "object",
        "properties": {
            "code": {"type": "string", "pattern": r"^[A-Z]{2}\d{2}$"},
            "count": {"type": "integer", "minimum": 3, "maximum": 90, "multipleOf": 3},
            "parts": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
        },
        "required": ["code", "count"],
        "additionalProperties": False,
    }
    constraint = parse_constraint({"json_schema": schema})
    assert constraint.is_json
    for text in walker.outputs(json_schema=schema):
        jsonschema.validate(constraint.parse(text), schema)
        assert text == json.dumps(constraint.parse(text))


@pytest.mark.parametrize("regex", [r"^\d{3}/[a-c]+$", "", "a\nb|é+"])
def test_every_walk_of_a_regex_matches_it(walker, regex):
    assert all(re.fullmatch(regex, text, re.ASCII) for text in walker.outputs(regex=regex))


def test_choices_are_literal_and_all_reachable(walker):
    choices = ["yes", "yes.*", 'a "b"\\\n\x7f', "😀", ""]
    assert set(walker.outputs(60, choices=choices)) == set(choices)
    with pytest.raises(InvalidConstraint, match="empty"):
        parse_constraint({"choices": []})


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "ing" # a comment\nword ::= [a-z]+', "singing", "singer"),
        (r'root ::= "\u00e9abc\[" .', "éabc[\n", "éabc["),
        (r"root ::= [^-&&/\]]{2, 3}", "ab", "a&"),
        ('root ::= "(" root ")" | (\n  "x" |\n)', "((x))", "((x)"),
        ("root ::= " + "(" * 25 + '"a"' + ")" * 25, "a", "b"),
        ('start: "a"~2..3', "aa", "a"),
        ('root ::= "start:" a-B\na-B ::= | "b"', "start:", "start:c"),
        ('start: "::=(" NUMBER\nNUMBER: /[(0-9]+/ // (', "::=(12", "::=("),
        ('%llguidance {}\nstart: "a" %json {"const": [1, 2]}', "a[1, 2]", "a[1,2]"),
    ],
)
def test_gbnf_and_lark_mean_what_they_say(grammar, good, bad):
    assert admits(good, grammar=grammar)
    assert not admits(bad, grammar=grammar)


@pytest.mark.parametrize(
    ("grammar", "named"),
    [
        ('root ::= "a', "unexpected"),
        ("root ::= absent", "absent"),
        ('other ::= "a"', "root"),
        (r'root ::= "\q"', "escape"),
        ('start: ("a"', "Expected"),
        ('start: %json {"x-guidance": {"lenient": true}}', "x-guidance"),
        ('start: %lark {\nstart: %json {"not": {"const": 1}}\n}', "'not'"),
        ('%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "%llguidance"),
        ("start: a\na[max_tokens=2]: /a+/", "max_tokens"),
        ("start: @answer", "@answer"),
        ('start: A\nA: ~"a"', "control tokens"),
        (r"start: /(?-u:\xff)/", "UTF-8"),
        ("start: start", "matches nothing"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, named):
    with pytest.raises(InvalidConstraint, match=named):
        parse_constraint({"grammar": grammar})


def test_an_outer_grammar_offers_its_parts_by_name(walker):
    grammar = compose(
        'start: "<think></think>" (@answer | @call)',
        parse_constraint({"json_schema": {"const": {"a": 1}}}).answer,
        json_grammar("call", {"const": {"b": 2}}),
    )
    check(grammar)
    texts = {walker.walk(walker.compiler.compile(grammar), seed) for seed in range(20)}
    assert texts == {'<think></think>{"a": 1}', '<think></think>{"b": 2}'}
    with pytest.raises(InvalidConstraint, match="absent"):
        check(compose("start: @absent"))


def tagged(*tags, required=("kind",), **keywords):
    branches = [
        {"properties": {"kind": {"const": tag}}, "required": list(required)} | keywords for tag in tags
    ]
    return {
        "oneOf": [{"$ref": f"#/$defs/{at}"} for at in range(len(tags))],
        "$defs": dict(zip("012", branches, strict=False)),
    }


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (tagged(1, 2, type="object"), '{"kind": 2}', '{"kind": 3}'),
        (tagged(1, True) | {"type": "object"}, '{"kind": true}', "1"),
        ({"oneOf": [{"const": 1, "title": "Low"}, {"enum": [2, 3.5]}]}, "3.5", "4"),
    ],
)
def test_a_one_of_may_be_told_apart_by_numbers(schema, good, bad):
    assert admits(good, json_schema=schema)
    assert not admits(bad, json_schema=schema)


@pytest.mark.parametrize(
    "schema", [tagged(1, 1.0, type="object"), tagged(1, 2), tagged(1, 2, required=(), type="object")]
)
def test_a_one_of_whose_branches_may_overlap_is_still_refused(schema):
    with pytest.raises(InvalidConstraint, match="oneOf"):
        parse_constraint({"json_schema": schema})


def test_as_many_optional_properties_as_the_limit_allows_can_be_followed(walker):
    properties = {f"p{number}": {"type": "integer"} for number in range(1000)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    assert admits('{"p3": 1, "p999": 2}', json_schema=schema)
    for text in walker.outputs(count=3, json_schema=schema):
        jsonschema.validate(json.loads(text), schema)
