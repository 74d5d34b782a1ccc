"""`llama-actors run` and `chat`, which answer one person's prompts."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from llama_actors import Done, Image, LlamaError, Message, ModelOptions, Reasoning, Reply, Text, blocking
from llama_actors.cli import options
from llama_actors.cli.sessions import write_messages
from llama_actors.cli.terminal import aside, complain, progress_bars, utf8_input, write
from llama_actors.images import as_images, check_images, size_to_read
from llama_actors.messages import MOST_CHARACTERS
from llama_actors.replies import Event
from llama_actors.sessions.options import TurnOptions, checked_name


def _open_for_one(source: str, context: Context, store: str | None = None) -> blocking.Model:
    """With one slot, all of the memory for context goes to the one conversation."""
    with progress_bars() as report:
        given = options.flags_among(context, ModelOptions) | {"slots": 1, "progress": report, "store": store}
        return blocking.open_model(source, **given)


def _show(events: Iterable[Event]) -> Reply:
    """Only the answer goes to standard output. Reasoning is for a person, if one is watching."""
    reasoning = False
    for event in events:
        match event:
            case Reasoning(text) if sys.stderr.isatty():
                aside(text, end="")
                reasoning = True
            case Text(text):
                if reasoning:
                    aside("\n")
                    reasoning = False
                write(text)
            case Done(reply):
                write("\n")
    return reply


def run(
    context: Context,
    model: options.Source,
    prompt: Annotated[str, Argument(help="The message to answer. Piped input is added after it.")] = "",
    system: options.System = None,
    image: options.ImagePaths = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    seed: options.Seed = None,
    thinking: options.Thinking = None,
    stop: Annotated[list[str] | None, Option(help="Ends the reply. It can be repeated.")] = None,
    json_schema: Annotated[Path | None, Option(help="A file with a schema for the reply.")] = None,
    regex: Annotated[str | None, Option(help="A pattern for the whole reply.")] = None,
    choice: Annotated[list[str] | None, Option(help="One allowed reply. Repeat it for each.")] = None,
    projector: options.Projector = None,
    context_size: options.ContextSize = None,
    threads: options.Threads = None,
    gpu_layers: options.GpuLayers = None,
    cpu_moe: options.CpuMoe = None,
    rpc_servers: options.RpcServers = None,
) -> None:
    """Stream the reply to one prompt, which can come from standard input."""
    schema = _read_schema(json_schema) if json_schema else None
    images = _with_files([], image or [])
    question = Message("user", _message(prompt, may_be_empty=bool(images)), images=images)
    messages = [*([Message("system", system)] if system else []), question]
    request = options.flags_among(context, TurnOptions) | {"json_schema": schema, "choices": choice}
    with _open_for_one(model, context) as opened, opened.stream(messages, **request) as stream:
        if _show(stream).finish_reason == "length" and max_tokens is None:
            aside("llama-actors: the reply filled the context and was cut; raise --context-size")


def _with_files(images: list[Image], paths: Iterable[Path]) -> list[Image]:
    """A bad file is refused by its name, and before a model is loaded for it."""
    for path in paths:
        check_images(images := [*images, *as_images(path)])
        try:
            size_to_read(images[-1].data)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return images


def _message(prompt: str, *, may_be_empty: bool) -> str:
    piped = ""
    if sys.stdin and (prompt == "-" or not sys.stdin.isatty()):
        with utf8_input() as file:
            piped = file.read(MOST_CHARACTERS + 1)
        if len(piped) > MOST_CHARACTERS:
            raise ValueError(f"standard input is longer than the limit of {MOST_CHARACTERS:,} characters")
    parts = [part for part in ("" if prompt == "-" else prompt, piped.rstrip("\n")) if part.strip()]
    if not (parts or may_be_empty):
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


_HELP = """\
/image PATH  Add an image to the next message; /image alone drops those that wait
/undo        Erase the last turn
/clear       Erase every turn
/history     Show the conversation
/exit        Leave, as Ctrl-D does
Ctrl-C cancels a reply. A line that ends in \\ goes on to the next."""


def chat(
    context: Context,
    model: options.Source = options.DEFAULT_MODEL,
    session: Annotated[str | None, Option(help="Keep the chat under this name, or resume it.")] = None,
    store: options.Store = options.DEFAULT_STORE,
    system: options.System = None,
    image: options.ImagePaths = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    seed: options.Seed = None,
    thinking: options.Thinking = None,
    projector: options.Projector = None,
    context_size: options.ContextSize = None,
    threads: options.Threads = None,
    gpu_layers: options.GpuLayers = None,
    cpu_moe: options.CpuMoe = None,
    rpc_servers: options.RpcServers = None,
) -> None:
    """Talk with a model. Nothing is kept, unless you give --session."""
    name = "chat" if session is None else checked_name(session)
    request, images = options.flags_among(context, TurnOptions), _with_files([], image or [])
    with _open_for_one(model, context, store if session else None) as opened:
        conversation = opened.session(name, system=system)
        if sys.stdin.isatty():
            aside(f"{opened.info.name}. /help lists the commands.")
            _converse(conversation, images, request)
        else:
            with utf8_input() as file:
                for line in filter(str.strip, file):
                    _answer(conversation, line.removesuffix("\n"), images, request)
                    images = []


def _converse(session: blocking.Session, images: list[Image], request: TurnOptions) -> None:
    """Images wait until a message that has them is answered."""
    if earlier := [message for message in session.history if message.role != "system"]:
        aside(f"Resuming {session.name!r}, which has {len(earlier)} messages. The last:")
        write_messages(earlier[-2:])
    for text in _typed([message.content for message in earlier if message.role == "user"]):
        try:
            if text.strip() in ("/exit", "/quit"):
                return
            if command := re.fullmatch(r"/image(?:\s+(.+))?", text.strip()):
                images = _with_files(images, [_typed_path(command[1])]) if command[1] else []
                aside(f"(images for the next message: {len(images)})")
            elif re.fullmatch(r"/[a-z?]*", text.strip()):
                _obey(session, text.strip())
            else:
                _remark_on(_answer(session, text, images, request))
                images = []
        except KeyboardInterrupt:
            aside("\n(cancelled)")
        except (LlamaError, ValueError) as error:
            complain(error)


def _typed(earlier: list[str]) -> Iterator[str]:
    """Each message, until Ctrl-D. Ctrl-C drops what has been typed."""
    with suppress(ImportError):
        import readline

        for text in earlier:
            readline.add_history(text.replace("\0", ""))
        # Otherwise each line of a paste is sent as a message of its own.
        readline.parse_and_bind("set enable-bracketed-paste on")
    while True:
        try:
            lines = [input("> ")]
            while lines[-1].endswith("\\"):
                lines[-1:] = lines[-1][:-1], input("  ")
        except KeyboardInterrupt:
            aside("\n(Ctrl-D or /exit leaves)")
        except EOFError:
            aside("")
            return
        else:
            if (text := "\n".join(lines)).strip():
                yield text


def _typed_path(text: str) -> Path:
    """A terminal quotes the path of a file that is dropped on it, as for a shell."""
    with suppress(ValueError):  # It has a lone quote, or is several words.
        [unquoted] = shlex.split(text)
        return Path(unquoted)
    return Path(text)


def _obey(session: blocking.Session, command: str) -> None:
    turns = len(session.turns)
    match command:
        case "/undo" | "/clear" if not turns:
            aside("(there is nothing to erase)")
        case "/undo":
            session.rewind()
            aside("(the last turn is erased)")
        case "/clear":
            session.rewind(turns)
            aside("(every turn is erased)")
        case "/history":
            write_messages(session.history)
        case _:
            aside(_HELP)


def _answer(session: blocking.Session, text: str, images: list[Image], request: TurnOptions) -> Reply:
    with session.stream(text, images=images, **request) as stream:
        return _show(stream)


def _remark_on(reply: Reply) -> None:
    if reply.finish_reason == "length":
        aside("(cut short by --max-tokens or --context-size)")
    if reply.trimmed_messages:
        aside(f"(the model no longer sees the first {reply.trimmed_messages} messages)")
