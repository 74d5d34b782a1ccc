"""Beyond tests/formats, these take any JSON, any text, and every way that a parser can be set up."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llama_actors.messages import ToolCall
from llama_actors.replies import Text
from tests.formats.families import TEMPLATES, TOOLS, family, tool
from tests.properties.pieces import singly, splits

every_format = pytest.mark.parametrize("name", TEMPLATES)
for_each_format = settings(max_examples=settings().max_examples // 3)

scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8)
)


def values(keys):
    return st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=6,
    )


@cache
def wrecks(name):
    """A good reply, in which any stretch is replaced by a marker, part of one, or any text."""
    model = family(name)
    call = ToolCall("forecast", arguments={"city": 'O"slo', "days": -3, "notes": ["a", "\\"]})
    good = model.written("", "Hm." * model.reasons, (call,))
    markers = [marker[:end] for marker in model.format.markers for end in (3, -1, None)]
    places = st.integers(0, len(good))
    edits = st.tuples(places, st.integers(0, 12), st.sampled_from([*markers, *'{}[]",:\\ \n']) | st.text())

    def wrecked(edits):
        reply = good
        for start, length, text in edits:
            reply = reply[:start] + text + reply[start + length :]
        return reply

    return st.lists(edits, min_size=1, max_size=3).map(wrecked) | st.text()


@every_format
@for_each_format
@given(data=st.data(), tools=st.sampled_from([TOOLS, TOOLS, None]), answer=st.booleans(), bare=st.booleans())
def test_any_text_parses_alike_however_it_is_split_and_gains_nothing(name, data, tools, answer, bare):
    reply = data.draw(wrecks(name))
    whole, *others = (
        family(name).parsed(*pieces, tools=tools, answer=answer, prompt="" if bare else None)
        for pieces in ([reply], singly(reply), data.draw(splits(reply)))
    )
    assert others == [whole, whole]
    unread = iter(reply)
    for part in whole:
        assert tools if isinstance(part, ToolCall) else all(character in unread for character in part.text)


@every_format
@for_each_format
@given(data=st.data(), text=st.text(st.characters(codec="utf-8", exclude_characters="<[{="), min_size=1))
def test_text_in_which_no_marker_can_begin_comes_through_unchanged(name, data, text):
    assert family(name).parsed(*data.draw(splits(text)), prompt="") == [Text(text)]


@every_format
@for_each_format
@given(data=st.data(), value=values(st.text("abø_", min_size=1, max_size=3)))
def test_any_json_argument_comes_back_with_its_types(name, data, value):
    """In a list, because the XML format takes the type of a bare value from the tool's schema."""
    call = ToolCall("keep", arguments={"items": [value]})
    reply = family(name).written(calls=(call,))
    [parsed] = family(name).parsed(*data.draw(splits(reply)), tools=[tool("keep", items={"type": "array"})])
    assert parsed == call
    assert json.dumps(parsed.arguments, sort_keys=True) == json.dumps(call.arguments, sort_keys=True)


@given(
    arguments=st.dictionaries(st.text(max_size=4), values(st.text(max_size=4)), max_size=3),
    ensure_ascii=st.booleans(),
    indent=st.sampled_from([None, 0, "\t"]),
    separators=st.sampled_from([(",", ":"), (" , ", " :\r\n")]),
)
def test_json_is_read_however_it_is_spaced_and_escaped(arguments, ensure_ascii, indent, separators):
    call = {"name": "fore", "arguments": arguments}
    body = json.dumps(call, ensure_ascii=ensure_ascii, indent=indent, separators=separators)
    parts = family("hermes").parsed(*singly(f"<tool_call>{body}</tool_call>"))
    assert parts == [ToolCall("fore", arguments=arguments)]
