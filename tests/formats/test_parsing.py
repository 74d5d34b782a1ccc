import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llama_actors.messages import ToolCall
from llama_actors.replies import Reasoning, Text
from tests.formats.families import TEMPLATES, TOOLS, family, tool

every_format = pytest.mark.parametrize("name", TEMPLATES)
briefly = settings(max_examples=60, deadline=None, database=None)

OSLO = ToolCall("forecast", arguments={"city": "Oslo"})
FRAGMENTS = [
    *(
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<tool_call|>",
        "<|end|>",
    ),
    *("<function=fore>", "</function>", '"name"', *'<>[]{}":,\\ \nø7a'),
]
awkward = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join) | st.text(max_size=6)
prose = st.text("ab <[{\nø", max_size=10).map(lambda text: f"A{text}.")
forecasts = st.fixed_dictionaries(
    {"city": awkward},
    optional={
        "days": st.integers(-99, 99),
        "exact": st.booleans(),
        "notes": st.lists(awkward, max_size=2),
        "unit": st.sampled_from(["mm", "7", None]),
    },
).map(lambda arguments: ToolCall("forecast", arguments=arguments))


def cut(data, text):
    cuts = data.draw(st.lists(st.integers(0, len(text)), max_size=6))
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]


@every_format
@briefly
@given(data=st.data())
def test_what_a_template_writes_parses_back_however_it_is_split(name, data):
    model = family(name)
    reasoning = data.draw(st.just("") | prose) if model.reasons else ""
    calls = data.draw(st.lists(forecasts | st.just(ToolCall("fore")), max_size=model.most_calls))
    text = "" if calls and name in ("llama3", "gemma4", "gpt-oss") else data.draw(st.just("") | prose)
    reply = model.written(text, reasoning, tuple(calls))
    expected = [part for part in (Reasoning(reasoning), Text(text)) if part.text] + calls
    assert model.parsed(*cut(data, reply)) == model.parsed(*reply) == expected


@every_format
@briefly
@given(data=st.data())
def test_damaged_replies_parse_alike_however_they_are_split(name, data):
    model = family(name)
    pieces = cut(data, model.written("", "Hm." * model.reasons, (OSLO,)))
    reply = "".join(data.draw(st.lists(st.sampled_from([*pieces, *FRAGMENTS, *model.format.markers]))))
    assert model.parsed(reply) == model.parsed(*reply) == model.parsed(*cut(data, reply))


@every_format
@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    "reply", [" \n", "\n a < b [c] \n\n", '{"name": "Ada"} ', "<thin", "a <tool_ca", " to"]
)
def test_a_reply_without_markers_comes_through_unchanged(name, tools, reply):
    assert family(name).parsed(*reply, tools=tools, prompt="") == [Text(reply)]


@every_format
def test_a_call_that_is_cut_short_comes_out_as_text(name):
    model = family(name)
    call = model.written(calls=(OSLO,)).removeprefix("\n</think>\n\n")
    for end in range(1, len(call) - (name == "mistral-list")):  # The list's own bracket is not the call's.
        assert model.parsed(call[:end], prompt="") == [Text(call[:end])]


@pytest.mark.parametrize(
    "body",
    [
        "nonsense",
        '{"name": 3}',
        '{"name": "fore", "arguments": []}',
        '{"name": "forecast", "city": "Oslo"}',
        '{"name": "fore", "arguments": {}',
        r'{"name": "fore", "arguments": {"x": "\ud800"}}',
        '{"name": "fore", "arguments": {"x": 1e999}}',
        pytest.param('{"name": "fore", "arguments": {"x": ' + "[" * 100_000, id="deep"),
    ],
)
def test_a_malformed_call_is_text_and_spares_the_next(body):
    model = family("hermes")
    bad = f"Look:\n<tool_call>\n{body}\n</tool_call>"
    assert model.parsed(bad, "\n", model.written(calls=(OSLO,))) == [Text(bad), OSLO]


@every_format
def test_markers_inside_a_constrained_answer_do_not_split_it(name):
    model = family(name)
    answer = json.dumps([*model.format.markers, "<tool_call><function=fore></function></tool_call>"])
    reply = model.written(answer)
    assert model.parsed(*reply, tools=None) == model.parsed(*reply, answer=True) == [Text(answer)]


def test_only_what_may_precede_a_call_is_held_back():
    parser = family("hermes").format.parser("start", TOOLS)
    assert parser.feed("a <b") == [Text("a <b")]
    assert parser.feed("c <tool") == [Text("c")]
    assert parser.feed("s") == [Text(" <tools")]


def test_without_tools_each_piece_passes_at_once():
    parser = family("generic").format.parser("start", None)
    assert [parser.feed(piece) for piece in (" ", "<", "a\n")] == [[Text(" ")], [Text("<")], [Text("a\n")]]


def test_llama_streams_json_that_is_no_call():
    assert family("llama3").format.parser("start", TOOLS).feed('{"city": "Os')[-1] == Text('"city": "Os')


def test_llama_reads_calls_after_its_python_tag():
    call = '{"type": "function", "name": "fore", "parameters": {}}'
    assert family("llama3").parsed(f"<|python_tag|>{call}; {call}") == [ToolCall("fore")] * 2


def test_reasoning_opens_only_at_the_start_and_not_once_the_template_has_closed_it():
    model = family("hermes")
    assert model.parsed("a <think>b</think>") == [Text("a <think>b</think>")]
    assert model.parsed("<think>b", prompt="<think>\n\n</think>\n\n") == [Text("<think>b")]
    assert model.parsed("\n<think>\ncut sh") == [Reasoning("cut sh")]


def test_gpt_oss_may_announce_a_call_and_name_the_tool_after_the_channel():
    reply = (
        "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>{"city":"Oslo"}'
    )
    assert family("gpt-oss").parsed(*reply) == [Text("Looking."), OSLO]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "number"]}, "12", 12),
        ({"$ref": "#/properties/other"}, "12", "12"),
        ({"$ref": "#/properties/x"}, "12", 12),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({}, '{"a": 1}', {"a": 1}),
        ({"type": "string", "enum": None, "required": True}, "12", "12"),
        ("string", "twelve", "twelve"),
        ({"anyOf": 3}, "12", 12),
        ({"allOf": [[]]}, "12", 12),
        ({"$ref": ["#"]}, "12", 12),
        ({"type": [{}]}, "12", 12),
    ],
)
def test_xml_arguments_take_their_types_from_the_schema(schema, text, value):
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    parts = family("qwen-xml").parsed(reply, tools=[tool("f", x=schema, other={"type": "string"})], prompt="")
    assert parts == [ToolCall("f", arguments={"x": value})]


@pytest.mark.parametrize("required", [None, True])
def test_xml_arguments_keep_their_types_when_required_is_no_list(required):
    loose = tool("f", x={"type": "string"})
    loose["function"]["parameters"]["required"] = required
    reply = "<tool_call>\n<function=f>\n<parameter=x>\n12\n</parameter>\n</function>\n</tool_call>"
    assert family("qwen-xml").parsed(reply, tools=[loose], prompt="") == [
        ToolCall("f", arguments={"x": "12"})
    ]


def test_each_call_gets_an_id_of_its_own():
    model = family("hermes")
    first, second = model.format.parser("start", TOOLS).feed(model.written(calls=(OSLO, OSLO)))
    assert re.fullmatch("[A-Za-z0-9]{9}", first.id)
    assert first.id != second.id
