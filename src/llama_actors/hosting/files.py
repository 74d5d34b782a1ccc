"""How a machine that may not share the application's disk comes by the same model."""

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import anyio

from llama_actors import _native
from llama_actors.actors.tasks import in_thread, open_bare_task_group
from llama_actors.errors import LoadError
from llama_actors.llama.tokenizer import Tokenizer
from llama_actors.llama.weights import load_vocabulary, only_embeds
from llama_actors.progress import Progress
from llama_actors.sources import check_gguf, resolve
from llama_actors.sources.files import part_names
from llama_actors.validation import StrPath, absolute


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


PROGRESS_SECONDS = 0.05


@dataclass(frozen=True)
class ModelFiles:
    parts: tuple[bytes, ...]
    metadata: dict[str, str]
    tokenizer: Tokenizer
    vocabulary: _native.Model
    origin: Origin

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.parts[0]))

    @property
    def name(self) -> str:
        return self.metadata.get("general.name", self.path.stem)

    @property
    def architecture(self) -> str:
        return self.metadata["general.architecture"]


class _Abandoned(BaseException):
    pass


async def find_files(
    source: StrPath,
    options: Mapping[str, Any],
    on_progress: Callable[[Progress], object],
    *,
    to_generate: bool = True,
) -> ModelFiles:
    """Cancelling returns at once. The worker thread stops, and tidies up, at its next report."""
    latest: dict[str, Progress] = {}
    abandoned = threading.Event()

    def report(progress: Progress) -> None:
        if abandoned.is_set():
            raise _Abandoned
        latest[progress.stage] = progress

    def pass_on() -> None:
        for stage in list(latest):
            on_progress(latest.pop(stage))

    async def keep_passing_on() -> None:
        while True:
            await anyio.sleep(PROGRESS_SECONDS)
            pass_on()

    def work() -> ModelFiles:
        files = _read(source, options.get("quantization"), report)
        if to_generate:
            _check_can_generate(files, options)
        return files

    async with open_bare_task_group() as group:
        group.start_soon(keep_passing_on)
        try:
            files = await in_thread(work)
        finally:
            abandoned.set()
            group.cancel_scope.cancel()
    pass_on()
    return files


def _read(source: StrPath, quantization: str | None, report: Callable[[Progress], None]) -> ModelFiles:
    path = resolve(source, quantization=quantization, report=report)
    vocabulary = load_vocabulary(absolute(path))
    parts = tuple(absolute(path.with_name(name)) for name in part_names(path.name))
    origin = Origin.of(source, quantization, parts)
    return ModelFiles(parts, vocabulary.metadata(), Tokenizer(vocabulary), vocabulary, origin)


def _check_can_generate(files: ModelFiles, options: Mapping[str, Any]) -> None:
    for extra in filter(None, [options.get("head"), *(adapter for adapter, _ in options["adapters"])]):
        check_gguf(os.fsdecode(extra))
    if only_embeds(files.metadata):
        raise LoadError(
            f"{files.path} is an embedding model, and cannot generate text; open a chat or base model, "
            "or open this one with open_embedder"
        )
