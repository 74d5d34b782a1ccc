"""The commands in the manual are parsed, not run. tests/cli runs them."""

import re
import shlex
from itertools import takewhile

import pytest
import typer

from llama_actors.cli import app
from tests.docs.pages import ROOT, blocks, code_spans, each_page

COMMAND = typer.main.get_command(app)


def arguments_of(program, page):
    """The words after each use of a program, up to a pipe, a redirection or a comment."""
    script = "\n".join([*blocks(page, "sh"), *code_spans(page)]).replace("\\\n", " ")
    for rest in re.findall(rf"(?<![\w-]){program} (.+)", script):
        words = shlex.split(rest, comments=True)
        yield list(takewhile(lambda word: word[:1] not in ("|", "<", ">", "&", ";"), words))


def flags_of(command):
    own = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    return own.union({"--help"}, *map(flags_of, getattr(command, "commands", {}).values()))


def flags_in(words):
    return {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)}


@each_page
def test_each_command_exists_and_takes_the_flags_shown(page):
    for words in arguments_of("llama-actors", page):
        command, rest = COMMAND, words
        while hasattr(command, "commands") and rest and not rest[0].startswith("-"):
            assert rest[0] in command.commands, words
            command, rest = command.commands[rest[0]], rest[1:]
        assert flags_in(rest) <= flags_of(command), words


@pytest.mark.parametrize("name", ["command-line.md", "server.md", "rpc.md"])
def test_flags_in_prose_exist(name):
    shown = flags_in(span.split()[0] for span in code_spans(ROOT / "docs" / name))
    assert shown
    assert shown <= flags_of(COMMAND)


def test_every_command_is_listed():
    listed = {span.split()[0] for span in code_spans(ROOT / "docs" / "command-line.md")}
    assert COMMAND.commands.keys() <= listed


@each_page
def test_each_make_target_exists(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    shown = {word for words in arguments_of("make", page) for word in words if "=" not in word}
    assert shown <= set(targets)
