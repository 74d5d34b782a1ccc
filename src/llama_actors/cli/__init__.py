"""The `llama-actors` command. Each subcommand is a thin layer over the public API."""

import sys

import typer

from llama_actors.cli.embed import embed
from llama_actors.cli.run import run
from llama_actors.cli.terminal import printable
from llama_actors.errors import LlamaError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(run)
app.command()(embed)


@app.callback()
def _describe() -> None:
    """Run language models with llama.cpp."""


def main() -> None:
    try:
        app()
    except (LlamaError, ValueError, OSError) as error:
        sys.exit(f"llama-actors: {' '.join(printable(str(error)).splitlines())}")
