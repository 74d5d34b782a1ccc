"""How far the opening of a model has come."""

from collections.abc import Callable
from typing import Literal

import msgspec


class Progress(msgspec.Struct, frozen=True):
    """One reading of a stage. Downloads and conversions count bytes; loading counts percent."""

    stage: Literal["download", "convert", "load"]
    done: int
    total: int


Report = Callable[[Progress], None]
