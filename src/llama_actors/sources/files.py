"""Cheap checks that say what is wrong with a file before llama.cpp sees it."""

import os
import re
import struct
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from llama_actors.errors import LoadError

SPLIT_SUFFIX = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)", re.IGNORECASE)

_HEADER = struct.Struct("<4sIQQ")  # magic, version, tensors, metadata entries
_SMALLEST_TENSOR_RECORD_BYTES = 24
_SMALLEST_METADATA_RECORD_BYTES = 13
_SUPPORTED_VERSIONS = (2, 3)
_LFS_POINTER = b"version https://git-lfs"
_METADATA_BYTES = 1 << 16
_NUMBER_FORMATS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # by GGUF's value type
_STRING, _ARRAY = 8, 9


def check_gguf(path: str | os.PathLike[str]) -> None:
    """Raise `LoadError` unless the file begins as a GGUF does. The rest is for llama.cpp to judge."""
    path = Path(path)
    start = read_start(path)
    if not b"GGUF".startswith(start[:4]):
        raise LoadError(f"{path} is not a GGUF file; {_advice_for(start)}")
    truncated = f"{path} is truncated: it ends inside its header; download or copy it again"
    if len(start) < _HEADER.size:
        raise LoadError(truncated)
    _, version, tensors, entries = _HEADER.unpack_from(start)
    if version not in _SUPPORTED_VERSIONS:
        raise LoadError(
            f"{path} has GGUF version {version}, and only little-endian versions 2 and 3 can be read; "
            "get a current conversion of the model"
        )
    records_bytes = tensors * _SMALLEST_TENSOR_RECORD_BYTES + entries * _SMALLEST_METADATA_RECORD_BYTES
    if path.stat().st_size < _HEADER.size + records_bytes:
        raise LoadError(truncated)


def read_start(path: Path) -> bytes:
    """The first bytes of a file, which must be there and hold real content."""
    try:
        if not path.is_file():
            problem = "is not a file" if path.exists() else "does not exist"
            raise LoadError(f"{path} {problem}; check the path, or download the file again")
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}; check its permissions") from error
    if not start:
        raise LoadError(f"{path} is empty; download or copy it again")
    if start.startswith(_LFS_POINTER):
        raise LoadError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its clone")
    return start


def read_metadata(path: Path) -> dict[str, object]:
    """The values near the start of a GGUF file, which say what it is. A damaged file gives few or none."""
    metadata: dict[str, object] = {}
    with suppress(LoadError, OSError, KeyError, OverflowError, RecursionError, struct.error):
        check_gguf(path)
        with path.open("rb") as file:
            start = BytesIO(file.read(_METADATA_BYTES))
        *_, entries = _HEADER.unpack(start.read(_HEADER.size))
        for _ in range(entries):
            key = str(_read_value(start, _STRING))
            metadata[key] = _read_value(start, _read_number(start, "I"))
    return metadata


def _read_value(file: BytesIO, value_type: int) -> object:
    if value_type == _STRING:
        (text,) = struct.unpack(f"{(size := _read_number(file, 'Q'))}s", file.read(size))
        return text.decode(errors="replace")
    if value_type == _ARRAY:
        item_type, count = _read_number(file, "I"), _read_number(file, "Q")
        return [_read_value(file, item_type) for _ in range(count)]
    return _read_number(file, _NUMBER_FORMATS[value_type])


def _read_number(file: BytesIO, format: str) -> Any:
    return struct.unpack(f"<{format}", file.read(struct.calcsize(f"<{format}")))[0]


def part_names(name: str) -> list[str]:
    """The names of all the parts of a split model, from that of any one. A whole file is its only part."""
    split = SPLIT_SUFFIX.search(name)
    if split is None or int(split["count"]) == 0:
        return [name]
    count = int(split["count"])
    return [SPLIT_SUFFIX.sub(f"-{part:05}-of-{count:05}", name) for part in range(1, count + 1)]


def first_part(path: Path) -> Path:
    """Check every part of a model, and return the one that llama.cpp wants to be given."""
    parts = [path.with_name(name) for name in part_names(path.name)]
    if len(parts) > 1 and (missing := [part.name for part in parts if not part.exists()]):
        raise LoadError(
            f"{path} is one of {len(parts)} parts, and its folder lacks {', '.join(missing)}; "
            "put every part in that folder"
        )
    for part in parts:
        check_gguf(part)
    return parts[0]


def _advice_for(start: bytes) -> str:
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "it is a web page, so download the file that the page links to"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "it has the old GGML format, so get a GGUF version of the model"
    if start[8:9] == b"{" or start.startswith(b"{"):
        return "if it is part of a safetensors checkpoint, name the folder instead"
    return "give a .gguf file, a checkpoint folder or 'org/repo'"
