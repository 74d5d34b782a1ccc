import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from llama_actors.testing import Script

_SCRIPTED_COMMAND = """
import signal, sys
from llama_actors.cli import main
from llama_actors.testing import Script
signal.signal(signal.SIGINT, signal.default_int_handler)
def answer(prompt):
    said = [message.content for message in prompt.messages if message.role == "user"]
    return "la" * 8000 if said[-1] == "sing" else f"heard {said}"
script = Script(answer, tokens_per_second=50)
sys.argv[1:] = ["chat", str(script), "--session", "a"]
main()
"""


def test_a_terminal_chat_survives_ctrl_c_and_obeys_commands(command):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-c", _SCRIPTED_COMMAND],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
    )
    shown = b""

    def expect(*texts):
        nonlocal shown
        for text in texts:
            while text.encode() not in shown:
                assert select.select([ours], [], [], 60)[0], shown
                shown += os.read(ours, 4096)
            shown = shown.partition(text.encode())[2]

    try:
        expect("/help", "> ")
        os.write(ours, b"sing\n")
        expect("lala")
        process.send_signal(signal.SIGINT)
        expect("(cancelled)", "> ")
        for typed, answer in [
            ("/undo", "nothing to erase"),
            ("one \\\ntwo", r"heard ['one \ntwo']"),
            ("/etc/hosts", "'/etc/hosts']"),
            ("/undo", "erased"),
            ("/what", "/history"),
        ]:
            os.write(ours, typed.encode() + b"\n")
            expect(answer, "> ")
        os.write(ours, b"/exit\n")
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
    assert command("sessions", "list") == (0, "a\t1\tone  two\n", "")


def test_a_piped_chat_takes_a_turn_a_line_and_resumes_by_name(command, tmp_path):
    script = Script(lambda prompt: str(len(prompt.messages)))
    assert command("chat", script, stdin=b"a\n\n/undo\n") == (0, "1\n3\n", "")
    assert not (tmp_path / "store.db").exists()
    assert command("chat", script, "--session", "x", "--system", "s", stdin=b"a\n")[1] == "2\n"
    assert command("chat", script, "--session", "x", stdin=b"b\n")[1] == "4\n"


def test_sessions_are_listed_shown_and_exported_as_text(command):
    name = "a\tb\n\x1b"
    command("chat", Script("yes\nuser:"), "--session", name, stdin=b"[red]hi\n")
    assert command("sessions", "list")[1] == "a b \\x1b\t1\t[red]hi\n"
    assert command("sessions", "show", name)[1] == "user:\n  [red]hi\nassistant:\n  yes\n  user:\n"
    exported = json.loads(command("sessions", "export", name)[1])
    assert (exported["name"], len(exported["messages"])) == (name, 2)


def test_deleting_a_session_erases_its_snapshot_and_no_other(command, dense, tmp_path):
    snapshots = tmp_path / "cache" / "snapshots"
    command("chat", dense, "--session", "kept", "--max-tokens", 3, "--threads", 1, stdin=b"hi\n")
    kept = set(snapshots.iterdir())
    command("chat", dense, "--session", "gone", "--max-tokens", 3, "--threads", 1, stdin=b"hello\n")
    assert set(snapshots.iterdir()) > kept
    assert command("sessions", "delete", "gone") == (0, "", "")
    assert (set(snapshots.iterdir()), command("sessions", "list")[1]) == (kept, "kept\t1\thi\n")
    assert "no session called 'gone'" in command("sessions", "delete", "gone")[2]


def test_looking_at_a_store_never_creates_one(command, tmp_path):
    assert "no store at" in command("sessions", "list")[2]
    assert not (tmp_path / "store.db").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_session_is_imported_from_a_file_or_a_pipe_and_never_over_another(command, tmp_path, encoding):
    messages = json.dumps([{"role": "user", "content": "Åre"}], ensure_ascii=False)
    (file := tmp_path / "chat.json").write_text(messages, encoding=encoding)
    assert "--name" in command("sessions", "import", file)[2]
    assert command("sessions", "import", file, "--name", "a") == (0, "", "")
    exported = command("sessions", "export", "a")[1].encode()
    assert "already a session" in command("sessions", "import", "-", stdin=exported)[2]
    assert command("sessions", "import", "-", "--name", "b", stdin=exported) == (0, "", "")
    assert command("sessions", "list")[1] == "a\t1\tÅre\nb\t1\tÅre\n"


def test_an_export_with_a_value_of_the_wrong_type_is_refused_in_one_line(command):
    status, _, error = command("sessions", "import", "-", stdin=b'{"version": "1", "messages": []}')
    assert (status, error.count("\n"), "version" in error) == (1, 1, True)
