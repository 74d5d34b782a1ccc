"""How a machine that may not share the application's disk comes by the same model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from llama_actors.errors import LoadError
from llama_actors.models import resolve
from llama_actors.models.files import part_names


@dataclass(frozen=True, slots=True)
class Origin:
    source: str | Path
    quantization: str | None
    sizes: tuple[int, ...]
    """Of the application's copy of each part."""

    @classmethod
    def of(cls, source: str | os.PathLike[str], quantization: str | None, parts: tuple[bytes, ...]) -> Self:
        local = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (pathlib raises for an unknown user)
        return cls(local if local.exists() else os.fspath(source), quantization, _sizes(parts))

    def find(self, parts: tuple[bytes, ...]) -> tuple[bytes, ...]:
        """The application's own paths if they exist here. If not, this machine's copy of the source."""
        if not all(map(os.path.exists, parts)):
            first = resolve(self.source, quantization=self.quantization)
            parts = tuple(os.fsencode(first.with_name(name)) for name in part_names(first.name))
        if _sizes(parts) != self.sizes:
            raise LoadError(
                f"{os.fsdecode(parts[0])} differs from the application's copy; give each node the same file"
            )
        return parts


def _sizes(parts: tuple[bytes, ...]) -> tuple[int, ...]:
    return tuple(map(os.path.getsize, parts))
