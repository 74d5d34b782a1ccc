"""Where turns begin, in a list of messages and in an export."""

import json

import pytest

from llama_actors import Message, ToolCall, TurnInfo, open_model
from llama_actors.sessions.transcript import Transcript, export_json, import_json
from llama_actors.testing import Script

MESSAGES = {
    "s": Message("system", "rule"),
    "e": Message("system", ""),
    "u": Message("user", "question"),
    "a": Message("assistant", "answer"),
    "c": Message("assistant", tool_calls=(ToolCall("f", id="1"), ToolCall("f", id="2"))),
    "1": Message("tool", "result", tool_call_id="1"),
    "2": Message("tool", "result", tool_call_id="2"),
    "t": Message("tool", "result of an unnamed call"),
}


def turns(spelling):
    """A letter for each message, and a space between turns."""
    return [TurnInfo(tuple(MESSAGES[letter] for letter in turn)) for turn in spelling.split()]


def grouping(turns):
    return [turn.messages for turn in turns]


@pytest.mark.parametrize(
    "spelling",
    [
        "",
        "ua uua",
        "a ua",
        "uc12a ua",
        "uc1u2a ua",
        "ucua1a ua",
        "ucuta ua",
        "uc12a uc12a",
        "uc12a uata",
        "t ut",
    ],
)
def test_messages_are_grouped_so_that_a_result_stays_with_its_call(spelling):
    assert grouping(Transcript.of(Transcript("", turns(spelling)).messages()).turns) == grouping(
        turns(spelling)
    )


@pytest.mark.parametrize("system", ["", "rule"])
@pytest.mark.parametrize(
    "spelling", ["", "uc 12a ua", "uaua", "u u ua", "ua sua", "sua ua", "eua", "s ua", "ua a"]
)
def test_an_export_keeps_its_turns_exactly(system, spelling):
    transcript = Transcript(system, turns(spelling), metadata='{"title": "Åre"}')
    assert import_json(export_json("alice", transcript)) == ("alice", transcript)


@pytest.mark.anyio
async def test_a_copy_rewinds_as_its_original_does():
    async with open_model(Script(["one", "two"])) as model:
        chat = await model.session("alice")
        await chat.send("hello")
        await chat.send(turns("uau")[0].messages)
        copy = await model.import_session(chat.export(), name="copy")
        await copy.rewind()
        assert [message.content for message in copy.history] == ["hello", "one"]


def test_an_export_whose_messages_were_edited_is_grouped_afresh():
    document = json.loads(export_json("alice", Transcript("rule", turns("uaua ua"))))
    del document["messages"][-1]
    imported = import_json(json.dumps(document))[1]
    assert (imported.system, grouping(imported.turns)) == ("rule", grouping(turns("ua ua u")))


def test_an_export_whose_turns_share_an_id_is_refused():
    with pytest.raises(ValueError, match="one id"):
        import_json(export_json("alice", Transcript("", turns("ua") * 2)))


@pytest.mark.parametrize(
    ("spelling", "pending"),
    [
        ("", ""),
        ("uc", "12"),
        ("uc2", "1"),
        ("uc 2", "1"),
        ("uct", "2"),
        ("uc 2 1", ""),
        ("uc u", ""),
        ("1", ""),
    ],
)
def test_the_pending_calls_are_those_that_the_history_ends_on(spelling, pending):
    assert "".join(call.id for call in Transcript("rule", turns(spelling)).pending_calls) == pending


@pytest.mark.parametrize(
    "boundaries", [[1, 4], [4], [-4, 4], [0, 2, 2, 4], [0, 9, 4], [0, 3, 1, 4], ["0", 4]]
)
def test_impossible_boundaries_are_refused(boundaries):
    document = json.loads(export_json("alice", Transcript("", turns("ua ua"))))
    with pytest.raises((ValueError, TypeError), match="turn_boundaries"):
        import_json(json.dumps(document | {"turn_boundaries": boundaries}))


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999", "-1e999"])
def test_an_import_refuses_a_number_that_would_be_stored_as_null(number):
    exported = '[{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 0.5}}}]}]'
    assert import_json(exported)[1].messages()[0].tool_calls[0].arguments == {"x": 0.5}
    with pytest.raises(ValueError, match=f"the number {number}"):
        import_json(exported.replace("0.5", number))
