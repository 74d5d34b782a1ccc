import json

import msgspec
import pytest

from llama_actors.engine.protocol import Sampling
from llama_actors.errors import InvalidConstraint
from llama_actors.generation.options import parse_options
from llama_actors.messages import ToolCall
from llama_actors.replies import Reasoning, Text
from tests.formats.families import TEMPLATES, TOOLS, family, strict, tool
from tests.formats.vocabulary import END, TRIP, Trip, Vocabulary

ANSWER = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 9}},
    "required": ["name"],
    "additionalProperties": False,
}
FORECAST = ToolCall(
    "forecast",
    arguments={"city": 'a "ø"\n</tool_call', "days": -3, "exact": True, "notes": ["", "[b]"], "unit": None},
)


@pytest.fixture(params=[(name, control) for name in TEMPLATES for control in (True, False)], ids=str)
def vocabulary(request):
    name, control = request.param
    return Vocabulary(family(name), control)


@pytest.mark.parametrize("reasoning", ["", "1 < 2,\nso yes."])
def test_grammars_accept_what_templates_write(vocabulary, reasoning):
    model = vocabulary.model
    reasoning *= model.reasons
    one = model.written("", reasoning, (FORECAST,))
    several = model.written("", reasoning, (ToolCall("fore"), FORECAST)[: model.most_calls])
    answer = model.written('{"name": "forecast"}', reasoning)
    assert vocabulary.accepts(one, "forecast")
    assert vocabulary.accepts(several, "required")
    assert vocabulary.accepts(several, "auto", answer=ANSWER)
    assert vocabulary.accepts(several, "auto", answer='start: "yes" | "no"')
    assert vocabulary.accepts(answer, "auto", answer=ANSWER)
    assert vocabulary.accepts(answer, "auto", answer=ANSWER, tools=None)
    assert vocabulary.accepts(model.written("yes", reasoning), "auto", answer='start: "yes" | "no"')
    assert vocabulary.accepts(model.written("It <may> rain.", reasoning), "none")


def test_grammars_reject_what_was_not_asked_for(vocabulary):
    model = vocabulary.model
    call = model.written(calls=(FORECAST,))
    assert not vocabulary.accepts(call, "fore")
    assert not vocabulary.accepts(call, "none")
    assert not vocabulary.accepts(call, "none", answer=ANSWER)
    assert not vocabulary.accepts(call.replace("-3", "100"), "required")
    assert not vocabulary.accepts(model.written(calls=(ToolCall("forecast"),)), "required")
    assert not vocabulary.accepts(model.written("No."), "required")
    assert not vocabulary.accepts(model.written("No."), "auto", answer=ANSWER)


@pytest.mark.parametrize("choice", ["required", "trip"])
def test_whatever_a_forced_call_becomes_parses_to_valid_calls(vocabulary, choice):
    for reply in vocabulary.walks(choice, tools=TRIP):
        calls = [
            part for part in vocabulary.model.parsed(reply, tools=TRIP) if not isinstance(part, Reasoning)
        ]
        assert len(calls) == 1 or (calls and choice == "required"), reply
        for call in calls:
            assert isinstance(call, ToolCall), reply
            msgspec.convert(call.arguments, Trip)


def test_a_constrained_reply_is_an_answer_or_calls(vocabulary):
    for reply in vocabulary.walks("auto", answer=ANSWER):
        parts = [
            part for part in vocabulary.model.parsed(reply, answer=True) if not isinstance(part, Reasoning)
        ]
        if isinstance(parts[0], Text):
            assert [list(json.loads(part.text)) for part in parts] == [["name"]], reply
        else:
            assert all(isinstance(part, ToolCall) for part in parts), reply


def test_a_reply_that_may_not_call_has_no_calls(vocabulary):
    for reply in vocabulary.walks("none"):
        assert not any(isinstance(part, ToolCall) for part in vocabulary.model.parsed(reply)), reply


def test_a_native_format_left_to_itself_needs_no_grammar():
    format = family("hermes").format
    assert format.grammar("start", TOOLS, "auto", False, {}) is None
    assert format.grammar("start", None, "none", False, {}) is None


def test_the_generic_format_allows_text_but_no_bad_call():
    vocabulary = Vocabulary(family("generic"), control=False)
    assert vocabulary.accepts("It <may> rain.", "auto")
    assert vocabulary.accepts(vocabulary.model.written(calls=(FORECAST,)), "auto")
    assert vocabulary.accepts(vocabulary.model.written("Looking.", calls=(FORECAST,)), "auto")
    assert not vocabulary.accepts("Looking. <tool_call>rain</tool_call>", "auto")


def test_reasoning_is_not_allowed_once_the_template_has_closed_it():
    vocabulary = Vocabulary(family("hermes"), control=True)
    options = {"answer": 'start: "yes"', "prompt": "<think>\n\n</think>\n\n"}
    assert vocabulary.accepts("yes", "auto", **options)
    assert not vocabulary.accepts("<think>Hm.</think>yes", "auto", **options)


@pytest.mark.parametrize(("tools", "choice"), [(TOOLS, "rain"), (None, "required")])
def test_a_choice_of_no_offered_tool_is_refused(tools, choice):
    with pytest.raises(ValueError, match="tool_choice"):
        parse_options({"tools": tools, "tool_choice": choice}, Sampling(), END)


def test_strict_tools_leave_every_format_free_to_answer_or_to_call(vocabulary):
    tools = list(map(strict, TOOLS))
    assert vocabulary.accepts(vocabulary.model.written("It may rain."), "auto", tools=tools)
    assert vocabulary.accepts(vocabulary.model.written(calls=(FORECAST,)), "auto", tools=tools)


@pytest.mark.parametrize("name", ["qwen-xml", "gemma4"])
@pytest.mark.parametrize(
    "schema", ["string", {"anyOf": 3}, {"type": "string", "minLength": "1,"}, {"required": [{}]}]
)
def test_a_malformed_schema_is_refused_where_a_format_takes_it_apart(name, schema):
    with pytest.raises(InvalidConstraint, match="not a valid schema: Expected"):
        family(name).format.grammar("start", [strict(tool("f", x=schema))], "required", False, {})
