"""Finds a model's files, and reads what the application's process needs from them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import anyio
from msgspec.structs import replace

from llama_actors.actors.tasks import in_thread, open_bare_task_group, stop_if_abandoned
from llama_actors.engine.protocol import WeightsSettings
from llama_actors.hosting.options import Hosting
from llama_actors.llama.tokenizer import Tokenizer
from llama_actors.llama.weights import Vocabulary, load_vocabulary, pin_files
from llama_actors.progress import Progress
from llama_actors.sources import check_gguf, resolve
from llama_actors.sources.files import part_names
from llama_actors.validation import absolute

PROGRESS_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Origin:
    """How a machine that may not share the application's disk comes by the same model."""

    source: str | Path
    quantization: str | None

    def find(self, parts: tuple[bytes, ...]) -> tuple[bytes, ...]:
        """The application's own paths if they exist here. If not, this machine's copy of the source."""
        if all(map(os.path.exists, parts)):
            return parts
        return _parts_of(resolve(self.source, quantization=self.quantization))


@dataclass(frozen=True)
class ModelFiles:
    weights: WeightsSettings
    metadata: dict[str, str]
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    origin: Origin

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.weights.parts[0]))

    @property
    def name(self) -> str:
        return self.metadata.get("general.name", self.path.stem)

    @property
    def architecture(self) -> str:
        return self.metadata["general.architecture"]


async def find_files(hosting: Hosting, on_progress: Callable[[Progress], object]) -> ModelFiles:
    """Cancelling returns at once. The worker thread stops, and tidies up, at its next report."""
    latest: dict[str, Progress] = {}

    def report(progress: Progress) -> None:
        stop_if_abandoned()
        latest[progress.stage] = progress

    def pass_on() -> None:
        for stage in list(latest):
            on_progress(latest.pop(stage))

    async def keep_passing_on() -> None:
        while True:
            await anyio.sleep(PROGRESS_SECONDS)
            pass_on()

    async with open_bare_task_group() as group:
        group.start_soon(keep_passing_on)
        files = await in_thread(lambda: _read(hosting, report))
        group.cancel_scope.cancel()
    pass_on()
    return files


def _read(hosting: Hosting, report: Callable[[Progress], None]) -> ModelFiles:
    parts = _parts_of(resolve(hosting.source, quantization=hosting.quantization, report=report))
    if hosting.weights.head:
        check_gguf(os.fsdecode(hosting.weights.head))
    weights = pin_files(replace(hosting.weights, parts=parts))
    vocabulary = load_vocabulary(parts[0])
    local = Path(os.path.expanduser(hosting.source)).absolute()  # noqa: PTH111 (pathlib raises for an unknown user)
    origin = Origin(local if local.exists() else os.fspath(hosting.source), hosting.quantization)
    return ModelFiles(weights, vocabulary.metadata(), Tokenizer(vocabulary), vocabulary, origin)


def _parts_of(first: Path) -> tuple[bytes, ...]:
    return tuple(absolute(first.with_name(name)) for name in part_names(first.name))
