import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from llama_actors import Message
from llama_actors.cli.terminal import printable
from llama_actors.testing import Script

COMMAND = Path(sys.executable).with_name("llama-actors")


def run(*arguments):
    return subprocess.run([COMMAND, *map(str, arguments)], input="", capture_output=True, text=True)


def test_run_prints_only_the_reply_in_a_pipe(smollm):
    result = run("run", smollm, "What is the capital of France?", "--temperature", 0, "--max-tokens", 7)
    assert (result.returncode, result.stdout, result.stderr) == (0, "The capital of France is Paris.\n", "")


def test_run_shows_a_progress_bar_on_a_terminal(dense):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [COMMAND, "run", dense, "hi", "--max-tokens", "3"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=environment,
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert b"Loading" in shown


def test_an_error_is_one_line_and_a_failing_exit():
    result = run("run", "/no/such/model.gguf", "hi")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "does not exist" in result.stderr


def test_a_terminal_is_never_sent_a_models_escape_sequences():
    assert printable("a\x1b[2J\x9b\r\n\tb") == "a\\x1b[2J\\x9b\n\tb"


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ([], b"\xef\xbb\xbfpiped\r\ncaf\xc3\xa9\n", "piped\ncafé"),
        (["-"], b"piped", "piped"),
        (["Summarise:"], b"piped\n", "Summarise:\n\npiped"),
        (["alone"], b"", "alone"),
    ],
)
def test_the_prompt_comes_from_the_argument_and_the_pipe(command, arguments, stdin, message):
    script = Script(Message("assistant", "a\x1b", reasoning="hidden"))
    assert command("run", script, *arguments, "--system", "s", stdin=stdin) == (0, "a\x1b\n", "")
    assert script.prompts[0].messages == [Message("system", "s"), Message("user", message)]


def test_a_reply_can_be_constrained(command, dense, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"const": [1]}')
    assert command("run", dense, "hi", "--json-schema", schema) == (0, "[1]\n", "")
    assert command("run", dense, "hi", "--choice", "yes", "--choice", "no")[1] in ("yes\n", "no\n")


def test_a_reply_that_fills_the_context_is_said_to_be_cut(command):
    assert "raise --context-size" in command("run", Script("a" * 99), "hi", "--context-size", 64)[2]


@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "cause"),
    [
        (["run"], b"", 2, "Missing argument"),
        (["rnu"], b"", 2, "No such command"),
        (["sessions"], b"", 2, "Missing command"),
        (["run", "m", "--max-tokens", "0"], b"", 2, "--max-tokens"),
        (["run", "m", "--bad\n\x1b"], b"", 2, "No such option"),
        (["run", "m"], b" \n", 1, "no prompt"),
        (["run", "m"], b"\xff\xfe", 1, "not UTF-8"),
        pytest.param(["run", "m"], b"a" * (1 << 24), 1, "limit", id="huge"),
        (["run", "m", "hi", "--json-schema", __file__], b"", 1, "not valid JSON"),
        (["chat", "m", "--session", ""], b"", 1, "session's name"),
        (["info", __file__], b"", 1, "not a GGUF"),
    ],
)
def test_each_mistake_is_one_line_that_names_it(command, arguments, stdin, status, cause):
    got, output, errors = command(*arguments, stdin=stdin)
    assert (got, output, errors.count("\n"), "\x1b" in errors) == (status, "", 1, False)
    assert cause in errors


@pytest.mark.parametrize(("ending", "status"), [("close", 1), ("interrupt", 130)])
def test_a_closed_pipe_and_ctrl_c_end_it_quietly(dense, ending, status):
    with subprocess.Popen(
        [COMMAND, "run", dense, "hi", "--threads", "1", "--temperature", "0"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.read(1)
        process.stdout.close() if ending == "close" else process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", status)


def test_info_shows_what_was_detected(command, hybrid):
    rows = dict(line.split("\t") for line in command("info", hybrid, "--probe")[1].splitlines())
    expected = {
        "system role": "anywhere",
        "developer role": "as system",
        "tool calls": "generic",
        "reasoning": "none",
        "drafter": "mtp",
        "cache": "recurrent",
        "cache rewinds": "no",
        "cache shares": "yes",
    }
    assert rows.items() >= expected.items()
    assert rows["call format"].startswith(r"<tool_call>\n{")


def test_pull_info_and_doctor_describe_what_is_here(command, dense, tmp_path):
    assert command("pull", dense) == (0, f"{dense}\n", "")
    assert {"architecture\tllama", "trained context\t8192"} <= {*command("info", dense)[1].splitlines()}
    assert "llama.block_count\t2\n" in command("info", dense, "--metadata")[1]
    assert command("info", dense, "--template")[1].startswith("{% for")
    report = dict(line.split("\t") for line in command("doctor")[1].splitlines())
    assert report.keys() >= {"llama.cpp", "backend CPU", "device CPU"}
    assert report["snapshots"] == f"{tmp_path}/cache/snapshots (not created yet)"
