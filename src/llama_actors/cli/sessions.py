"""`llama-actors sessions`. These work on the store itself, with no model."""

import json
import sys
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Annotated, TypeAlias, TypeVar

import anyio
from typer import Argument, FileBinaryRead, Option, Typer

from llama_actors import Message
from llama_actors.cli import options
from llama_actors.cli.terminal import write, write_table
from llama_actors.engine.cache.disk import erase_snapshots
from llama_actors.images import kind_of
from llama_actors.messages import pieces_of
from llama_actors.sessions.options import checked_name
from llama_actors.sessions.store import Store, open_store
from llama_actors.sessions.store.address import PostgresUrl, parse_address
from llama_actors.sessions.transcript import Transcript, export_json, import_json
from llama_actors.sources import cache_root

_PREVIEW_CHARACTERS = 50

Result = TypeVar("Result")
Name: TypeAlias = Annotated[str, Argument(help="The session's name.")]

app = Typer(help="List, show, export, import and delete stored conversations.")


@app.command("list")
def list_(store: options.Store = options.DEFAULT_STORE) -> None:
    """Each session's name, number of turns and first words, oldest first."""

    async def read(opened: Store) -> list[tuple[object, ...]]:
        rows: list[tuple[object, ...]] = []
        for name in await opened.names():
            if transcript := await opened.load(name):
                opening = " ".join(_pieces(transcript.turns[0].messages[0])) if transcript.turns else ""
                rows.append((name, len(transcript.turns), opening[:_PREVIEW_CHARACTERS]))
        return rows

    heading = [("NAME", "TURNS", "BEGINS")] if sys.stdout.isatty() else []
    write_table([*heading, *_use(store, read)])


@app.command()
def show(name: Name, store: options.Store = options.DEFAULT_STORE) -> None:
    """Print a conversation for reading."""
    write_messages(_load(store, name).messages())


@app.command()
def export(name: Name, store: options.Store = options.DEFAULT_STORE) -> None:
    """Print a conversation as JSON, which Model.import_session reads."""
    write(export_json(name, _load(store, name)) + "\n")


@app.command("import")
def import_(
    file: Annotated[
        FileBinaryRead, Argument(help="An export, or a JSON list of messages. - is standard input.")
    ],
    name: Annotated[str | None, Option(help="The new session's name. The default is the export's.")] = None,
    store: options.Store = options.DEFAULT_STORE,
) -> None:
    """Store a conversation from JSON, as a new session."""
    try:
        own_name, transcript = import_json(file.read())
    except TypeError as error:  # Here it is the file's fault, and no bug.
        raise ValueError(error) from None
    if (given := own_name if name is None else name) is None:
        raise ValueError("the exported session has no name; give one with --name")
    chosen = checked_name(given)
    if not _use(store, lambda opened: opened.create(chosen, transcript), create=True):
        raise ValueError(f"there is already a session called {chosen!r}; give another with --name")


@app.command()
def delete(
    name: Name,
    store: options.Store = options.DEFAULT_STORE,
    cache_dir: Annotated[Path | None, Option(help="The model's cache_dir, if it was given one.")] = None,
) -> None:
    """Erase a conversation, and the model state that was saved for it."""
    # The snapshots go first: once the transcript is gone, nothing says which of them were its own.
    identifier = _load(store, name).id
    snapshots = (cache_dir or cache_root() / "snapshots").expanduser()
    if cache_dir and not snapshots.is_dir():
        raise ValueError(f"{cache_dir} is not a folder")
    erase_snapshots(snapshots, identifier)
    _use(store, lambda opened: opened.delete(name, identifier))


def write_messages(messages: Iterable[Message]) -> None:
    """What was said is indented, so that it cannot pass for another speaker."""
    for message in messages:
        calls = [
            f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in message.tool_calls
        ]
        lines = [f"  {line}" for text in (*_pieces(message), *calls) for line in text.splitlines()]
        write("\n".join([f"{message.role}:", *lines, ""]))


def _pieces(message: Message) -> list[str]:
    return [
        piece if isinstance(piece, str) else f"[{kind_of(piece.data)} image, {len(piece.data):,} bytes]"
        for piece in pieces_of(message)
    ]


def _load(store: str, name: str) -> Transcript:
    async def load(opened: Store) -> Transcript:
        if (transcript := await opened.load(checked_name(name))) is None:
            where = opened.database.name if isinstance(parse_address(store), PostgresUrl) else store
            raise ValueError(
                f"there is no session called {name!r} in {where}; see llama-actors sessions list"
            )
        return transcript

    return _use(store, load)


def _use(store: str, work: Callable[[Store], Awaitable[Result]], *, create: bool = False) -> Result:
    """Opening a store creates it, so an empty one in memory stands in for a default that is not there yet."""
    address = parse_address(store)
    is_missing = not (create or isinstance(address, PostgresUrl) or Path(address).exists())
    if is_missing and store != options.DEFAULT_STORE:
        raise ValueError(f"there is no store at {store}")

    async def opening() -> Result:
        async with open_store(None if is_missing else address) as opened:
            return await work(opened)

    return anyio.run(opening)
