import copy
import re

import pytest

from llama_actors.chat.formats.format import choose_format
from llama_actors.chat.formats.history import with_instructions_placed
from llama_actors.chat.formats.patterns import SLOTS
from llama_actors.messages import Message, ToolCall, as_dict
from llama_actors.replies import Text
from tests.formats.families import QUESTION, TEMPLATES, TOOLS, family, merged

CALLS = (ToolCall("forecast", arguments={"city": "Oslo"}, id="call_a"), ToolCall("fore", id="call_b"))
ROUND = [
    as_dict(message)
    for message in (
        QUESTION,
        Message("assistant", "Looking.", reasoning="Hm.", tool_calls=CALLS),
        Message("tool", "second", tool_call_id="call_b"),
        Message("tool", "first"),
    )
]


def prepared(name):
    return family(name).format.prepare(ROUND, TOOLS, None)["messages"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_native_wherever_the_template_writes_them(name):
    assert family(name).format.tools == ("generic" if name == "generic" else "native")


@pytest.mark.parametrize("source", ["", "{{ 1 / 0 }}", "{{ messages }}", "0 1 2"])
def test_a_template_that_shows_no_chat_has_nothing_to_parse(source):
    format = choose_format(source)
    assert (format.tools, format.markers) == ("generic", ())


def test_a_reply_that_holds_the_character_of_a_slot_is_only_text():
    format = choose_format(TEMPLATES["mistral"].replace("[TOOL_CALLS]", "{{ c.id }}[TOOL_CALLS]"))
    parser, reply = format.parser("start", TOOLS), f"A {''.join(SLOTS)}."
    assert (format.tools, merged(parser.feed(reply) + parser.finish())) == ("native", [Text(reply)])


def test_plain_words_that_a_template_writes_after_an_answer_stay_in_answers():
    format = choose_format("{% for m in messages %}{{ m.content }}\n{{ '### Next ' + m.role }}\n{% endfor %}")
    parser = format.parser("start", None)
    assert merged(parser.feed("A\n### Next steps") + parser.finish()) == [Text("A\n### Next steps")]


def test_calls_that_cannot_be_read_back_are_generic():
    format = choose_format(TEMPLATES["hermes"].replace("{{ f | tojson }}", "{{ f.name }}()"))
    assert (format.tools, format.markers) == ("generic", ("<think>", "</think>"))


def test_a_call_that_begins_with_an_end_token_is_not_native():
    assert choose_format(TEMPLATES["hermes"], end_tokens=["<tool_call>"]).tools == "generic"


def test_a_family_that_nobody_has_seen_needs_no_code():
    call = (
        "<run {{ f.name }} #{{ loop.index }}>{% for key, value in f.arguments | items %}"
        "<put {{ key }}|>{{ value }}</put>{% endfor %}</run>"
    )
    format = choose_format(TEMPLATES["hermes"].replace("<tool_call>\n{{ f | tojson }}\n</tool_call>", call))
    parser = format.parser("start", TOOLS)
    parts = parser.feed("So: <run forecast #1><put city|>7</put><put days|>7</put></run>")
    assert merged(parts) == [Text("So:"), ToolCall("forecast", arguments={"city": "7", "days": 7})]


@pytest.mark.parametrize(
    ("roles", "place", "expected"),
    [
        ("ssuasu", "anywhere", ["s0", "s1", "u2", "a3", "s4", "u5"]),
        ("ssuasu", "first", ["s01", "u2", "a3", "u45"]),
        ("ssuasu", "nowhere", ["u012", "a3", "u45"]),
        ("usats", "first", ["u01", "a2", "t34"]),
        ("sauas", "nowhere", ["u0", "a1", "u2", "a3", "u4"]),
    ],
)
def test_instructions_keep_their_order_where_a_template_has_no_place_for_them(roles, place, expected):
    names = {name[0]: name for name in ("system", "user", "assistant", "tool")}
    messages = [{"role": names[role], "content": str(at)} for at, role in enumerate(roles)]
    placed = with_instructions_placed(messages, place)
    assert [each["role"][0] + each["content"].replace("\n\n", "") for each in placed] == expected


def test_a_template_that_loops_over_parts_gets_them():
    looping = "{% for part in m.content %}{{ part.text }}{% endfor %}"
    format = choose_format(TEMPLATES["generic"].replace("{{ m.content }}", looping))
    chat = [Message("system", "Be brief."), QUESTION, Message("assistant", "Yes."), QUESTION]
    prompt = format.adapted.template.render(**format.prepare(list(map(as_dict, chat)), None, None))
    assert prompt == "".join(f"<turn>{each.role}:{each.content}<stop>" for each in chat)


@pytest.mark.parametrize("thinking", [True, False])
def test_thinking_sets_the_variable_that_the_template_reads(thinking):
    renamed = choose_format(TEMPLATES["hermes"].replace("enable_thinking", "thinking"))
    assert family("hermes").format.prepare(ROUND, None, thinking)["enable_thinking"] is thinking
    assert renamed.prepare(ROUND, None, thinking)["thinking"] is thinking


@pytest.mark.parametrize(("name", "reasons"), [("llama3", False), ("gpt-oss", True), ("qwen-xml", True)])
def test_without_a_switch_only_what_the_model_does_anyway_can_be_asked_for(name, reasons):
    format = family(name).format
    assert format.prepare(ROUND, None, reasons) == format.prepare(ROUND, None, None)
    with pytest.raises(ValueError, match=f"cannot switch thinking {'off' if reasons else 'on'}"):
        format.prepare(ROUND, None, not reasons)


@pytest.mark.parametrize("name", TEMPLATES)
def test_preparing_changes_nothing_that_it_was_given(name):
    before = copy.deepcopy((ROUND, TOOLS))
    prepared(name)
    assert before == (ROUND, TOOLS)


def test_results_get_the_name_id_and_place_of_their_call():
    results = [(message["name"], message["tool_call_id"]) for message in prepared("hermes")[2:]]
    assert results == [("forecast", "call_a"), ("fore", "call_b")]


def test_mistral_gets_ids_of_nine_characters_that_still_match():
    _, calling, first, second = prepared("mistral")
    ids = [call["id"] for call in calling["tool_calls"]]
    assert ids == [first["tool_call_id"], second["tool_call_id"]]
    assert all(re.fullmatch("[A-Za-z0-9]{9}", identifier) for identifier in ids)


def test_llama_gets_each_call_on_its_own_before_its_result():
    shape = [len(message.get("tool_calls", ())) or message["content"] for message in prepared("llama3")[1:]]
    assert shape == [1, "first", 1, "second"]


def test_gpt_oss_gets_text_before_a_call_as_thinking():
    calling = prepared("gpt-oss")[1]
    assert (calling["content"], calling["thinking"]) == ("", "Hm.\n\nLooking.")


def test_the_generic_format_puts_tools_calls_and_results_in_plain_messages():
    system, _, calling, results = prepared("generic")
    assert system["role"] == "system"
    assert '"name": "forecast"' in system["content"]
    assert calling["content"].count("<tool_call>") == 2
    assert (results["role"], results["content"].count("<tool_response>")) == ("user", 2)


def test_the_generic_format_does_without_a_system_message_where_there_is_none():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    (message,) = choose_format(refusal + TEMPLATES["generic"]).prepare(ROUND[:1], TOOLS, None)["messages"]
    assert message["role"] == "user"
    assert re.search(r"forecast.*Rain in Oslo\?$", message["content"], re.DOTALL)
