import sys

import pytest

from llama_actors.cli import main


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ACTORS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LLAMA_ACTORS_STORE", str(tmp_path / "store.db"))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in this process, where a script can be the model. Gives the status, stdout and stderr."""

    def command(*arguments, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        with (tmp_path / "stdin").open() as file, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", file)
            patch.setattr(sys, "argv", ["llama-actors", *map(str, arguments)])
            with pytest.raises(SystemExit) as ending:
                main()
        return ending.value.code or 0, *capsys.readouterr()

    return command
