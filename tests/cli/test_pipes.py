import pytest

from llama_actors.testing import Script, Topics


@pytest.mark.parametrize("name", ["run", "chat", "embed", "pull", "info"])
def test_a_pipe_gets_no_escape_codes_even_if_colour_is_forced(command, monkeypatch, tmp_path, name):
    for variable, value in {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(variable, value)
    (texts := tmp_path / "texts.txt").write_text("hello\n")
    arguments = [Topics(["hello"]), texts] if name == "embed" else [Script("Hi.")]
    status, output, errors = command(name, *arguments, stdin=b"hello\n")
    assert (status, bool(output), "\x1b" in output + errors) == (0, True, False)
