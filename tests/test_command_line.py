import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from llama_actors.cli.terminal import printable

COMMAND = Path(sys.executable).with_name("llama-actors")


def run(*arguments):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True)


def test_run_prints_only_the_reply_in_a_pipe(smollm):
    result = run("run", smollm, "What is the capital of France?", "--temperature", 0, "--max-tokens", 7)
    assert (result.returncode, result.stdout, result.stderr) == (0, "The capital of France is Paris.\n", "")


def test_run_shows_a_progress_bar_on_a_terminal(dense):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [COMMAND, "run", dense, "hi", "--max-tokens", "3"], stdout=theirs, stderr=theirs, env=environment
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


def test_the_demo_finishes_three_chats_and_cancels_one(dense):
    demo = Path(__file__).parents[1] / "examples" / "demo.py"
    output = subprocess.run([sys.executable, demo, dense], capture_output=True, text=True, check=True).stdout
    assert output.count("cancelled after") + output.count("length after 80 tokens") == 4
