"""`llama-actors chat`."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from typer import Option

from llama_actors import LlamaError, Reply, blocking
from llama_actors.cli import options
from llama_actors.cli.replies import open_for_one, show
from llama_actors.cli.sessions import write_messages
from llama_actors.cli.terminal import aside, complain, utf8_input
from llama_actors.sessions.options import TurnOptions, checked_name
from llama_actors.sessions.transcript import Transcript

_HELP = """\
/undo     Erase the last turn
/clear    Erase every turn
/history  Show the conversation
/exit     Leave, as Ctrl-D does
Ctrl-C cancels a reply. A line that ends in \\ goes on to the next."""


def chat(
    model: options.Source = options.DEFAULT_MODEL,
    session: Annotated[str | None, Option(help="Keep the chat under this name, or resume it.")] = None,
    store: options.Store = options.DEFAULT_STORE,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    seed: options.Seed = None,
    thinking: options.Thinking = None,
    context_size: options.ContextSize = None,
    threads: options.Threads = None,
    gpu_layers: options.GpuLayers = None,
    rpc_servers: options.RpcServers = None,
) -> None:
    """Talk with a model. Nothing is kept, unless you give --session."""
    name = "chat" if session is None else checked_name(session)
    request = TurnOptions(max_tokens=max_tokens, temperature=temperature, seed=seed, thinking=thinking)
    with open_for_one(
        model,
        store=store if session else None,
        context_size=context_size,
        threads=threads,
        gpu_layers=gpu_layers,
        rpc_servers=rpc_servers,
    ) as opened:
        conversation = opened.session(name, system=system)
        if sys.stdin.isatty():
            aside(f"{opened.info.name}. /help lists the commands.")
            _converse(conversation, request)
        else:
            with utf8_input() as file:
                for line in filter(str.strip, file):
                    _answer(conversation, line.removesuffix("\n"), request)


def _converse(session: blocking.Session, request: TurnOptions) -> None:
    if earlier := [message for message in session.history if message.role != "system"]:
        aside(f"Resuming {session.name!r}, which has {len(earlier)} messages. The last:")
        write_messages(earlier[-2:])
    for text in _typed([message.content for message in earlier if message.role == "user"]):
        try:
            if text.strip() in ("/exit", "/quit"):
                return
            if re.fullmatch(r"/[a-z?]*", text.strip()):
                _obey(session, text.strip())
            else:
                _remark_on(_answer(session, text, request))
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


def _obey(session: blocking.Session, command: str) -> None:
    turns = len(Transcript.of(session.history).turns)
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


def _answer(session: blocking.Session, text: str, request: TurnOptions) -> Reply:
    with session.stream(text, **request) as stream:
        return show(stream)


def _remark_on(reply: Reply) -> None:
    if reply.finish_reason == "length":
        aside("(cut short by --max-tokens or --context-size)")
    if reply.trimmed_messages:
        aside(f"(the model no longer sees the first {reply.trimmed_messages} messages)")
