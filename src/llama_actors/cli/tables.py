"""Reads one column of a CSV file, as spreadsheets save them.

The column's name settles what would otherwise be a guess. The header is the first row that has it, and the
delimiter is the one that makes it a cell there.
"""

import csv
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from llama_actors.messages import MOST_CHARACTERS

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
"""For a lone column, whose commas are quoted only in those countries where the comma is the delimiter."""
_LINES_SEARCHED = 50
_QUOTING_ADVICE = 'put such a cell in quotes, and write each quote inside it as ""'


class Cell(NamedTuple):
    line: int
    """Where its row begins."""
    text: str
    id: str | None


class _Row(NamedTuple):
    last_line: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]


class LineError(ValueError):
    """A fault of the input, to which the file's name has yet to be added."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: {reason}")


def read_column(lines: Iterator[str], name: str | None) -> Iterator[Cell]:
    """A cell for each row under the header, but for empty rows and repeats of the header."""
    csv.field_size_limit(MOST_CHARACTERS)
    lines = (f"{line}\n" for line in lines)
    top = list(islice(lines, _LINES_SEARCHED))
    if not "".join(top).strip() and len(top) < _LINES_SEARCHED:
        return
    header, column = _find_header(top, name)
    id_column = next(iter(_columns_called("id", header)), None)
    delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
    rows = csv.reader(
        chain(top[header.last_line :], lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line = header.last_line + 1
    try:
        for cells in rows:
            row = _Row(header.last_line + rows.line_num, delimiter, cells)
            if "".join(cells[len(header.cells) :]).strip():
                raise LineError(
                    line,
                    f"it has {len(cells)} cells, and the header has {len(header.cells)}; "
                    f"if a text has {delimiter!r} in it, {_QUOTING_ADVICE}",
                )
            if row.names and not (len(row.names) > 1 and row.names == header.names):
                given = dict(enumerate(cells))
                identity = "" if id_column is None else given.get(id_column, "").strip()
                yield Cell(line, given.get(column, ""), identity or None)
            line = row.last_line + 1
    except csv.Error as error:
        raise LineError(
            line, f"it is not CSV ({error}); if a text has a quote in it, {_QUOTING_ADVICE}"
        ) from None


def _find_header(top: list[str], name: str | None) -> tuple[_Row, int]:
    """Return it, and the column's place in it."""
    rows = sorted(_readings(top), key=lambda row: (row.last_line, -len(row.cells)))
    found = [row for row in rows if _columns_called(name, row)] if name else []
    if not (name and found):
        guess = _likeliest_header(rows)
        names = ", ".join(repr(each[:40]) for each in guess.names[:12])
        wanted = f"there is no column {name!r}; choose" if name else "choose the column to embed"
        raise LineError(
            guess.last_line, f"{wanted} with --column (it has {names}), or whole lines with --format text"
        )
    header = found[0]
    if len(header.names) == 1 and (wider := next((row for row in found if len(row.names) > 1), None)):
        raise LineError(
            header.last_line,
            f"this or line {wider.last_line} could be the header; delete the one that is not",
        )
    column, *others = _columns_called(name, header)
    if others:
        raise LineError(
            header.last_line, f"{len(others) + 1} columns are called {name!r}; rename all but one"
        )
    return header, column


def _readings(top: list[str]) -> Iterator[_Row]:
    """Each row that is not empty, by each delimiter."""
    for delimiter in _DELIMITERS:
        rows = csv.reader(top, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # By the wrong delimiter, a quote can seem to open one enormous cell.
            yield from (row for cells in rows if (row := _Row(rows.line_num, delimiter, cells)).names)


def _likeliest_header(rows: list[_Row]) -> _Row:
    """The first row of the commonest shape. It only goes into a message."""
    shapes = Counter((row.delimiter, len(row.names)) for row in rows if len(row.names) > 1)
    lines = len({row.last_line for row in rows})
    usual = [shape for shape, count in shapes.most_common(1) if 2 * count >= lines]
    candidates = (
        row
        for row in rows
        for delimiter, width in usual
        if row.delimiter == delimiter and len(row.names) >= width
    )
    return next(chain(candidates, rows), _Row(1, _NO_DELIMITER, []))


def _columns_called(name: str, row: _Row) -> list[int]:
    """Case and spacing count only where they tell two columns apart."""

    def plain(text: str) -> str:
        return " ".join(unicodedata.normalize("NFKC", text).casefold().split())

    alike = [at for at, cell in enumerate(row.cells) if plain(cell) == plain(name)]
    return [at for at in alike if row.cells[at].strip() == name] or alike
