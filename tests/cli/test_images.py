import json

import pytest

from llama_actors import blocking
from llama_actors.cli.chat import _converse
from llama_actors.testing import Script
from tests.support.pictures import CAT, DAMAGED, DOG


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in {"cat.png": CAT, "my dog.jpg": DOG, "it's.png": CAT, "half.png": DAMAGED}.items():
        (tmp_path / name).write_bytes(data)


def test_run_puts_its_images_before_the_prompt_which_may_then_be_left_out(command):
    script = Script("Pets.")
    assert command("run", script, "Who?", "--image", "cat.png", "--image", "my dog.jpg") == (0, "Pets.\n", "")
    assert "[image 40x30][image 20x10]Who?" in script.prompts[-1]
    assert command("run", script, "--image", "cat.png") == (0, "Pets.\n", "")


@pytest.mark.parametrize("name", ["run", "chat"])
@pytest.mark.parametrize(("path", "fault"), [("half.png", "damaged"), ("absent.png", "No such file")])
def test_a_bad_image_is_refused_by_name_before_a_model_is_loaded(command, name, path, fault):
    status, output, error = command(name, "/no/such/model.gguf", "--image", path, stdin=b"hi")
    assert (status, output, error.count("\n"), path in error, fault in error) == (1, "", 1, True, True)


@pytest.mark.parametrize("name", ["run", "chat"])
def test_the_projector_goes_to_the_model(command, dense, name):
    status, _, error = command(name, dense, "--projector", "absent.gguf", "--image", "cat.png", stdin=b"hi")
    assert (status, "absent.gguf" in error) == (1, True)


def test_a_chats_images_go_with_its_first_message_and_are_shown_as_notes(command):
    assert (
        command("chat", Script("Yes."), "--session", "a", "--image", "cat.png", stdin=b"Cat?\nSure?\n")[0]
        == 0
    )
    note = f"[PNG image, {len(CAT):,} bytes]"
    shown = f"user:\n  {note}\n  Cat?\nassistant:\n  Yes.\nuser:\n  Sure?\nassistant:\n  Yes.\n"
    assert command("sessions", "show", "a")[1] == shown
    assert command("sessions", "list")[1] == f"a\t2\t{note} Cat?\n"
    exported = command("sessions", "export", "a")[1]
    assert command("sessions", "import", "-", "--name", "b", stdin=exported.encode())[0] == 0
    assert command("sessions", "show", "b")[1] == shown
    (damaged := json.loads(exported))["messages"][0]["content"][0]["image_url"] = "data:image/png;base64,AAAA"
    assert "no known format" in command("sessions", "import", "-", stdin=json.dumps(damaged).encode())[2]


def test_a_typed_image_waits_for_the_next_message(monkeypatch, capsys):
    typed = [
        *("/image cat.png", "/image", "none"),
        *("/image my dog.jpg", "/image half.png", "/image it's.png", "two", "no more"),
        *("/image 'my dog.jpg' ", r"/image my\ dog.jpg", "dropped on the terminal"),
    ]
    monkeypatch.setattr("builtins.input", lambda prompt: typed.pop(0) if typed else "/exit")
    with blocking.open_model(Script("Yes.")) as model:
        _converse(session := model.session("a"), [], {})
        sent = [[image.data for image in message.images] for message in session.history[::2]]
    assert sent == [[], [DOG, CAT], [], [DOG, DOG]]
    assert "half.png: the PNG image is damaged" in capsys.readouterr().err
