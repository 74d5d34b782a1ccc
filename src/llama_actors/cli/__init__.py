"""The `llama-actors` command. Each subcommand is a thin layer over the public API."""

import sys
from typing import NoReturn

import typer

from llama_actors.cli import sessions
from llama_actors.cli.chat import chat, run
from llama_actors.cli.embed import embed
from llama_actors.cli.models import doctor, info, prune, pull
from llama_actors.cli.rpc_worker import rpc_worker
from llama_actors.cli.serve import serve
from llama_actors.cli.terminal import complain
from llama_actors.errors import LlamaError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(chat)
app.command()(run)
app.command()(embed)
app.command()(pull)
app.command()(prune)
app.command()(info)
app.command()(doctor)
app.add_typer(sessions.app, name="sessions")
app.command()(serve)
app.command()(rpc_worker)


@app.callback()
def _describe() -> None:
    """Run language models with llama.cpp."""


def main() -> NoReturn:
    try:
        status = app(sys.argv[1:] or ["--help"], standalone_mode=False)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        complain(
            f"{error.format_message()} (see {context.command_path if context else 'llama-actors'} --help)"
        )
        status = 2
    except (LlamaError, ValueError, OSError) as error:
        complain(error)
        status = 1
    sys.exit(status)
