"""Writes what `llama-actors embed` makes, a row at a time, so that no file is too large for it."""

from __future__ import annotations

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import msgspec

from llama_actors.cli.embed_input import Line
from llama_actors.embeddings.results import Array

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
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        file = partial.open("wb")
    except OSError as error:
        raise ValueError(f"cannot write {output}: {error.strerror}") from None

    def tidy_and_die(number: int, frame: object) -> None:
        partial.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    usual = signal.signal(signal.SIGTERM, tidy_and_die)
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        signal.signal(signal.SIGTERM, usual)
        partial.unlink(missing_ok=True)
