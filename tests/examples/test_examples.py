"""Each example runs as a program. One that needs a reply of some shape gets it from a script."""

import json
import runpy
import sys
from pathlib import Path

import PIL.Image
import pytest

from llama_actors import ToolCall
from llama_actors.testing import Script, Topics

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_example_has_a_test():
    tests = [*Path(__file__).parent.glob("*.py"), *Path(__file__).parents[1].glob("fleet/*.py")]
    source = "".join(path.read_text() for path in tests)
    assert [path.name for path in EXAMPLES.glob("*.py") if f'"{path.name}"' not in source] == []


def test_the_demo_finishes_three_chats_and_cancels_one(run, stall_until_cancelled):
    script = Script(lambda prompt: "la" * 50 if "story" in prompt else "Fine.")
    stall_until_cancelled(script, after_tokens=79)  # The story has passed 60 characters, and not max_tokens.
    output = run("demo.py", script)
    assert (output.count("stop after"), output.count("cancelled after")) == (3, 1)


def test_concurrent_streams_each_get_their_reply(run):
    lines = run("concurrent_streams.py", Script("ok")).splitlines()
    assert sorted(line.strip() for line in lines) == [
        f"{animal}: {piece!r}" for animal in ("llama", "penguin", "whale") for piece in "ko"
    ]


def test_cancelling_stops_three_replies(run):
    lines = run("cancelling.py", Script("la" * 5000, tokens_per_second=20)).splitlines()
    assert [line.split()[0] for line in lines] == ["cancelled:", "left", "timed"]


def test_a_reply_outlives_its_worker(run, dense):
    assert run("worker_kill.py", dense).endswith(
        "[length after 200 tokens]\nmodel: running, restarts 1, mailbox 0\n"
    )


def test_retrieval_gives_the_chat_the_note_that_bears_on_the_question(run):
    script = Script("Downstairs.")
    assert run("retrieval.py", script, Topics(["bike bicycles"])) == "Downstairs.\n"
    assert "Note: Bicycles are parked" in script.prompts[0]


def test_extraction_prints_an_instance(run):
    script = Script(json.dumps({"vendor": "Andes Wool", "total": 240, "currency": "EUR"}))
    assert run("extraction.py", script) == "Invoice(vendor='Andes Wool', total=240, currency='EUR')\n"


def test_the_second_question_about_a_picture_is_cached(run, tmp_path):
    PIL.Image.new("RGB", (64, 48)).save(path := tmp_path / "cat.png")
    answer, first, _, second = run("picture.py", path, Script("A cat.")).splitlines()
    assert (answer, first.startswith("[0 of"), second.startswith("[0 of")) == ("A cat.", True, False)


def test_the_agent_answers_from_its_tool(run):
    call = ToolCall("forecast", arguments={"city": "Oslo"})
    script = Script(lambda prompt: last.content if (last := prompt.messages[-1]).role == "tool" else call)
    assert run("agent.py", script) == "[forecast {'city': 'Oslo'}]\nrain, 9 degrees\n"


def test_the_custom_actor_restarts_alone(run):
    output = run("custom_actor.py", Script(["billing", "shipping"]))
    assert [line.rpartition("-> ")[2] for line in output.splitlines()] == [
        "billing",
        "KeyError('text')",
        "shipping",
        "supervisor: running, restarts 0, mailbox 0",
        "├─ model: running, restarts 0, mailbox 0",
        "└─ triage: running, restarts 1, mailbox 0",
    ]


def test_trio_gets_three_answers(run):
    assert run("with_trio.py", Script("A city.")).count(": A city.\n") == 3
