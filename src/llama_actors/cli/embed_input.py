"""Reads the file that `llama-actors embed` is given. Every line of it, blank or not, is one row."""

import json
import unicodedata
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from llama_actors.messages import MOST_CHARACTERS
from llama_actors.validation import checked_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ARRAY_ADVICE = "`jq -c '.[]'` turns an array into lines"
_ENCODING_ADVICE = "name the file's encoding, such as --encoding utf-16 or --encoding cp1252"


class Format(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"


class Line(NamedTuple):
    number: int
    text: str
    """Empty if the line is blank."""
    id: object = None


def read_lines(path: Path, kind: Format | None, field: str | None, encoding: str) -> Iterator[Line]:
    is_json = kind == Format.JSONL or (kind is None and (field or path.suffix.lower() in _JSON_SUFFIXES))
    in_doubt = kind is None and not is_json
    for number, line in enumerate(_decoded(path, encoding), 1):
        try:
            if len(line) > MOST_CHARACTERS:
                raise ValueError(f"it is longer than the limit of {MOST_CHARACTERS:,} characters")
            if "\0" in line:
                raise ValueError(f"it has a NUL character; if this is text, {_ENCODING_ADVICE}")
            if not line.strip():
                yield Line(number, "")
            elif is_json:
                yield _record(number, line, field or "text")
            elif in_doubt and line.lstrip().startswith('{"'):
                raise ValueError("it looks like JSON; choose with --format jsonl or --format text")
            else:
                in_doubt = False
                yield Line(number, _tidy(line))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None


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
