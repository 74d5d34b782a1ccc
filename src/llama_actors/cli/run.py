"""`llama-actors run`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from llama_actors import Message
from llama_actors.cli import options
from llama_actors.cli.replies import open_for_one, show
from llama_actors.cli.terminal import aside, utf8_input
from llama_actors.messages import MOST_CHARACTERS


def run(
    model: options.Source,
    prompt: Annotated[str, Argument(help="The message to answer. Piped input is added after it.")] = "",
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    seed: options.Seed = None,
    thinking: options.Thinking = None,
    stop: Annotated[list[str] | None, Option(help="Ends the reply. It can be repeated.")] = None,
    json_schema: Annotated[Path | None, Option(help="A file with a schema for the reply.")] = None,
    regex: Annotated[str | None, Option(help="A pattern for the whole reply.")] = None,
    choice: Annotated[list[str] | None, Option(help="One allowed reply. Repeat it for each.")] = None,
    context_size: options.ContextSize = None,
    threads: options.Threads = None,
    gpu_layers: options.GpuLayers = None,
    rpc_servers: options.RpcServers = None,
) -> None:
    """Stream the reply to one prompt, which can come from standard input."""
    schema = _read_schema(json_schema) if json_schema else None
    messages = [*([Message("system", system)] if system else []), Message("user", _message(prompt))]
    with (
        open_for_one(
            model, context_size=context_size, threads=threads, gpu_layers=gpu_layers, rpc_servers=rpc_servers
        ) as opened,
        opened.stream(
            messages,
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
            thinking=thinking,
            stop=stop,
            json_schema=schema,
            regex=regex,
            choices=choice,
        ) as stream,
    ):
        if show(stream).finish_reason == "length" and max_tokens is None:
            aside("llama-actors: the reply filled the context and was cut; raise --context-size")


def _message(prompt: str) -> str:
    piped = ""
    if sys.stdin and (prompt == "-" or not sys.stdin.isatty()):
        with utf8_input() as file:
            piped = file.read(MOST_CHARACTERS + 1)
        if len(piped) > MOST_CHARACTERS:
            raise ValueError(f"standard input is longer than the limit of {MOST_CHARACTERS:,} characters")
    parts = [part for part in ("" if prompt == "-" else prompt, piped.rstrip("\n")) if part.strip()]
    if not parts:
        raise ValueError("there is no prompt; give one as an argument, or pipe it in")
    return "\n\n".join(parts)


def _read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return schema
