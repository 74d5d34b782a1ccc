"""The `adapters` option, which models and dedicated sessions share."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, TypeAlias

from msgspec import Meta

from llama_actors.validation import converted

StrPath: TypeAlias = str | os.PathLike[str]
Adapters: TypeAlias = StrPath | Sequence[StrPath] | Mapping[StrPath, float]
"""LoRA files in GGUF format, with a scale each if they are given as a mapping."""


def absolute(path: StrPath) -> bytes:
    """A restart must find the same file, even if the program has changed folder since."""
    return os.fsencode(Path(path).expanduser().absolute())


def parse_adapters(adapters: Adapters) -> tuple[tuple[bytes, float], ...]:
    if not isinstance(adapters, Mapping):
        adapters = dict.fromkeys([adapters] if isinstance(adapters, str | os.PathLike) else adapters, 1.0)
    scale_type = Annotated[float, Meta(ge=-1000, le=1000)]
    return tuple(
        (absolute(path), converted("an adapter's scale", scale, scale_type))
        for path, scale in adapters.items()
    )
