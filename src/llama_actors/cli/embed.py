"""`llama-actors embed`. Every line of the input, blank or not, or every row of a table, is one row of
the output.

Both are handled a row at a time, so that no file is too large.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Literal, NamedTuple

import anyio
import msgspec
from typer import Argument, Context, Option

from llama_actors import Embedder, EmbedderOptions, TextOverflow, open_embedder
from llama_actors.cli import options
from llama_actors.cli.tables import LineError, read_column
from llama_actors.cli.terminal import complain, counting_bar, progress_bars
from llama_actors.embeddings.embedder import Array
from llama_actors.messages import MOST_CHARACTERS
from llama_actors.validation import checked_text

_ARRAY_ADVICE = "`jq -c '.[]'` turns an array into lines"
_ENCODING_ADVICE = "name the file's encoding, such as --encoding utf-16 or --encoding cp1252"


class Format(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"
    CSV = "csv"


_FORMATS = dict.fromkeys((".jsonl", ".ndjson", ".json"), Format.JSONL) | dict.fromkeys(
    (".csv", ".tsv"), Format.CSV
)


class Line(NamedTuple):
    number: int
    text: str
    """Empty if the line is blank."""
    id: object = None


def read_lines(
    path: Path, kind: Format | None, field: str | None, encoding: str, column: str | None = None
) -> Iterator[Line]:
    kind = (
        kind
        or _FORMATS.get(path.suffix.lower())
        or (Format.CSV if column else Format.JSONL if field else None)
    )
    lines = _checked(_decoded(path, encoding))
    try:
        if kind == Format.CSV:
            yield from (
                Line(cell.line, _tidy(cell.text), cell.id) for cell in read_column(lines, column or field)
            )
        elif kind == Format.JSONL:
            yield from _records(lines, field or column or "text")
        else:
            yield from _texts(lines, in_doubt=kind is None)
    except LineError as error:
        raise ValueError(f"{path}, {error}") from None


def _checked(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if len(line) > MOST_CHARACTERS:
            raise LineError(number, f"it is longer than the limit of {MOST_CHARACTERS:,} characters")
        if "\0" in line:
            raise LineError(number, f"it has a NUL character; if this is text, {_ENCODING_ADVICE}")
        yield line


def _texts(lines: Iterable[str], *, in_doubt: bool) -> Iterator[Line]:
    for number, line in enumerate(lines, 1):
        if in_doubt and line.lstrip().startswith('{"'):
            raise LineError(number, "it looks like JSON; choose with --format jsonl or --format text")
        in_doubt = in_doubt and not line.strip()
        yield Line(number, _tidy(line))


def _records(lines: Iterable[str], field: str) -> Iterator[Line]:
    for number, line in enumerate(lines, 1):
        try:
            yield _record(number, line, field) if line.strip() else Line(number, "")
        except ValueError as error:
            raise LineError(number, str(error)) from None


def _decoded(path: Path, encoding: str) -> Iterator[str]:
    try:
        with path.open(encoding=encoding) as file:
            while line := file.readline(MOST_CHARACTERS + 2):
                # Files that were joined with `cat` have byte order marks in the middle too.
                yield line.removesuffix("\n").removeprefix("\ufeff")
    except UnicodeError:
        raise ValueError(f"{path} is not {encoding} text; {_ENCODING_ADVICE}") from None
    except LookupError:
        raise ValueError(f"there is no text encoding called {encoding!r}") from None


def _record(number: int, line: str, field: str) -> Line:
    try:
        value = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        advice = _ARRAY_ADVICE if line.startswith("[") else "JSON Lines has one whole value on each line"
        raise ValueError(f"it is not JSON ({error.msg} at column {error.colno}); {advice}") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    record = {field: value} if isinstance(value, str) or value is None else value
    if not isinstance(record, dict):
        raise ValueError(f"it must be an object or a string; {_ARRAY_ADVICE}")
    if field not in record:
        known = ", ".join(f"{name[:40]!r}" for name in list(record)[:12]) or "none"
        raise ValueError(f"it has no field {field!r}; choose with --field (it has {known})")
    text, identity = record[field], record.get("id")
    if not isinstance(text, str | None):
        raise ValueError(f"its {field!r} must be a string or null, not {json.dumps(text)[:40]}")
    return Line(number, _tidy(checked_text(f"its {field!r}", text or "")), identity)


def _tidy(text: str) -> str:
    """Texts that look the same should get the same vector, and some tokenizers would tell them apart."""
    return unicodedata.normalize("NFC", text.strip())


_SUFFIXES = (".npy", ".jsonl", ".ndjson")


class JsonWriter:
    def __init__(self, file: IO[bytes], dimensions: int) -> None:
        self._file = file

    def write(self, line: Line, vector: Array | None, *, truncated: bool = False) -> None:
        record: dict[str, object] = {"line": line.number}
        if line.id is not None:
            record["id"] = msgspec.Raw(json.dumps(line.id))  # Which can write back whatever it has read.
        if truncated:
            record["truncated"] = True
        record["embedding"] = None if vector is None else vector.tolist()
        self._file.write(msgspec.json.encode(record) + b"\n")

    def finish(self) -> None:
        self._file.flush()


class NumpyWriter:
    """NumPy pads a header so that the number of rows can be written over once it is known."""

    def __init__(self, file: IO[bytes], dimensions: int) -> None:
        self._file = file
        self._dimensions = dimensions
        self._rows = 0
        self._write_header()

    def write(self, line: Line, vector: Array | None, *, truncated: bool = False) -> None:
        self._file.write(bytes(4 * self._dimensions) if vector is None else vector.astype("<f4").tobytes())
        self._rows += 1

    def finish(self) -> None:
        self._file.seek(0)
        self._write_header()

    def _write_header(self) -> None:
        from numpy.lib.format import write_array_header_1_0

        header = {"descr": "<f4", "fortran_order": False, "shape": (self._rows, self._dimensions)}
        write_array_header_1_0(self._file, header)


def writer_for(output: Path | None) -> type[JsonWriter | NumpyWriter]:
    if output and output.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"the output's name must end in .npy or .jsonl, and {output} does not")
    return NumpyWriter if output and output.suffix.lower() == ".npy" else JsonWriter


@contextmanager
def open_output(output: Path | None) -> Iterator[IO[bytes]]:
    """The file appears whole when the block ends well. Otherwise whatever was there stays."""
    if output is None:
        yield sys.stdout.buffer
        return
    target = output.resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{output} is not a file, so it cannot be replaced")
    unfinished = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        file = unfinished.open("wb")
    except OSError as error:
        raise ValueError(f"cannot write {output}: {error.strerror}") from None

    def tidy_and_die(number: int, frame: object) -> None:
        unfinished.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    usual = signal.signal(signal.SIGTERM, tidy_and_die)
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)
    finally:
        signal.signal(signal.SIGTERM, usual)
        unfinished.unlink(missing_ok=True)


_LINES_NAMED = 10


def embed(
    context: Context,
    model: Annotated[str, Argument(help="An embedding model: a GGUF file, a checkpoint folder or org/repo.")],
    file: Annotated[Path, Argument(help="Lines of text, JSON Lines or CSV. - is standard input.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .npy or .jsonl file. The default is standard output.")
    ] = None,
    format: Annotated[Format | None, Option(help="The default follows the file's name.")] = None,
    field: Annotated[str | None, Option(help="The JSON field to embed. The default is text.")] = None,
    column: Annotated[str | None, Option(help="The CSV column to embed, by its name in the header.")] = None,
    encoding: Annotated[str, Option(help="The file's encoding.")] = "utf-8",
    prefix: Annotated[str | None, Option(help="Goes before each text, as some models need.")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Cut texts that are too long.")] = False,
    context_size: Annotated[int | None, Option(min=1, help="Most tokens in one text.")] = None,
    dimensions: Annotated[int | None, Option(min=1, help="Keep only the first dimensions.")] = None,
    normalize: Annotated[bool, Option(help="Scale each vector to length 1.")] = True,
    pooling: Annotated[
        Literal["mean", "cls", "last"] | None, Option(help="The default is the model's.")
    ] = None,
    workers: Annotated[int | None, Option(min=1, help="Batches computed at once.")] = None,
    replicas: Annotated[int | None, Option(min=1, help="Processes, each with that many workers.")] = None,
    threads: Annotated[
        int | None, Option(min=1, help="CPU threads for each replica. The default divides the cores.")
    ] = None,
    gpu_layers: options.GpuLayers = None,
    rpc_servers: options.RpcServers = None,
) -> None:
    """Write a vector for each line of a file, or each row of a CSV file. A blank one gets zeros, or null."""
    path = Path("/dev/stdin") if str(file) == "-" else file
    make_writer = writer_for(output)
    if field and column:
        raise ValueError("give either --field or --column")
    if output and output.exists() and output.samefile(path):
        raise ValueError(f"{output} is the input; give the output another name")
    lines = partial(read_lines, path, format, field, encoding, column)
    can_be_read_twice = path == file and not (path.is_fifo() or path.is_char_device())
    # Counting also shows a fault on the last line now, and not after an hour.
    total = sum(1 for _ in lines()) if can_be_read_twice else None

    async def work() -> list[int]:
        async with AsyncExitStack() as stack:
            destination = stack.enter_context(open_output(output))
            with progress_bars() as show:
                own = {"document_prefix": prefix, "overflow": "truncate" if truncate else "raise"}
                flags = options.flags_among(context, EmbedderOptions) | own
                pool = await stack.enter_async_context(open_embedder(model, progress=show, **flags))
            bar = stack.enter_context(counting_bar(hidden=output is None and sys.stdout.isatty()))
            task = bar.add_task("Embedding", total=total)
            writer = make_writer(destination, pool.info.dimensions)
            return await _transfer(pool, lines(), writer, lambda done: bar.update(task, completed=done))

    if cut := anyio.run(work):
        named = ", ".join(map(str, cut[:_LINES_NAMED])) + (", ..." if len(cut) > _LINES_NAMED else "")
        complain(f"lines truncated: {len(cut)} ({named})")


async def _transfer(
    pool: Embedder, lines: Iterable[Line], writer: JsonWriter | NumpyWriter, show: Callable[[int], None]
) -> list[int]:
    """Return the numbers of the lines that were truncated."""
    unwritten: deque[Line] = deque()
    cut = []

    def texts() -> Iterator[str]:
        for line in lines:
            unwritten.append(line)
            yield line.text

    async with pool.stream(texts()) as stream:
        try:
            async for chunk in stream:
                for index, vector in enumerate(chunk.vectors, chunk.start):
                    line = unwritten.popleft()
                    if truncated := index in chunk.truncated:
                        cut.append(line.number)
                    writer.write(line, vector if line.text else None, truncated=truncated)
                show(stream.done)
        except TextOverflow as error:
            line = unwritten[error.index - stream.done]
            raise ValueError(
                f"line {line.number} has {error.prompt_tokens} tokens, and the limit is "
                f"{error.context_size}; split it, or pass --truncate"
            ) from None
    writer.finish()
    return cut
