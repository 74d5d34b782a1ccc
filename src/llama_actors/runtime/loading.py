"""Finds a model's files, and reads what the application's process needs from them."""

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio

from llama_actors import _native
from llama_actors.actors.tasks import in_thread, open_bare_task_group
from llama_actors.chat.tokenizer import Tokenizer
from llama_actors.engine.llama_files import load_vocabulary, only_embeds
from llama_actors.errors import LoadError
from llama_actors.generation.adapters import StrPath, absolute
from llama_actors.models import check_gguf, resolve
from llama_actors.models.files import part_names
from llama_actors.progress import Progress
from llama_actors.transport.ray.origin import Origin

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
