"""Finds a model's files, and reads what the application's process needs from them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio
from msgspec.structs import replace

from llama_actors.actors.tasks import in_thread, open_bare_task_group, stop_if_abandoned
from llama_actors.engine.protocol import ProjectorFile, WeightsSettings
from llama_actors.errors import LoadError
from llama_actors.hosting.options import Hosting
from llama_actors.llama.drafters import has_mtp_head, is_only_a_head
from llama_actors.llama.projector import check_projector
from llama_actors.llama.tokenizer import Tokenizer
from llama_actors.llama.weights import (
    Vocabulary,
    header_values,
    identity,
    load_vocabulary,
    pin_files,
    signature,
    tensor_sizes,
)
from llama_actors.log import Logger
from llama_actors.progress import Progress, Report
from llama_actors.sources import check_gguf, resolve, resolve_head, resolve_projector
from llama_actors.sources.files import part_names
from llama_actors.validation import StrPath, absolute

log = Logger("llama_actors.model")

PROGRESS_SECONDS = 0.05
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Origin:
    """How a machine that may not share the application's disk comes by the same model."""

    source: str | Path
    quantization: str | None
    draft_source: str | Path | None = None

    def find(self, weights: WeightsSettings) -> WeightsSettings:
        """With the application's own paths if they exist here. If not, with copies that it may download."""
        if not all(map(os.path.exists, weights.parts)):
            weights = replace(weights, parts=parts_of(resolve(self.source, quantization=self.quantization)))
        return weights if all(map(os.path.exists, weights.drafter_parts)) else self.with_drafter(weights)

    def with_drafter(
        self, weights: WeightsSettings, report: Report = lambda progress: None
    ) -> WeightsSettings:
        """With a `Draft`'s files, or under "auto" with those of any head. It may download them."""
        if weights.drafting == "auto":
            head = find_head(self.source, self.quantization, weights.parts, report)
            return replace(weights, drafter_parts=parts_of(head) if head else ())
        if self.draft_source is not None and tensor_sizes(weights.parts):  # A script has no tensors.
            return replace(weights, drafter_parts=parts_of(resolve(self.draft_source, report=report)))
        return weights


def find_head(
    source: StrPath, quantization: str | None, parts: tuple[bytes, ...], report: Report
) -> Path | None:
    """The head beside a model that has none of its own. One that cannot be had is only logged."""

    def is_needed() -> bool:
        return not has_mtp_head(tensor_sizes(parts))

    try:
        if head := resolve_head(source, quantization=quantization, report=report, is_needed=is_needed):
            architecture = header_values(absolute(head)).get("general.architecture", "")
            if is_only_a_head(architecture, tensor_sizes(parts_of(head))):
                return head
            raise LoadError(f"{head} is a whole model, and not only a head")
    except LoadError as error:
        log.info("drafter not used", reason=str(error))
    return None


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
    return await _reporting(partial(_read, hosting), on_progress)


async def find_projector(
    files: ModelFiles, named: bytes | None, on_progress: Callable[[Progress], object]
) -> tuple[ProjectorFile, str] | None:
    """The one that was named, or else any beside the model, and its `identity`. It is not loaded."""

    def find(report: Report) -> tuple[ProjectorFile, str] | None:
        source, quantization = files.origin.source, files.origin.quantization
        if named:
            check_gguf(os.fsdecode(path := named))
        elif found := resolve_projector(source, quantization=quantization, report=report):
            path = absolute(found)
        else:
            return None
        check_projector(path, files.metadata)
        return ProjectorFile(
            path, signature(path), None if named else os.fsencode(source), quantization
        ), identity(path)

    return await _reporting(find, on_progress)


async def _reporting(work: Callable[[Report], Result], on_progress: Callable[[Progress], object]) -> Result:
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
        result = await in_thread(lambda: work(report))
        group.cancel_scope.cancel()
    pass_on()
    return result


def _read(hosting: Hosting, report: Report) -> ModelFiles:
    parts = parts_of(resolve(hosting.source, quantization=hosting.quantization, report=report))
    draft_source = None if hosting.draft_source is None else _portable(hosting.draft_source)
    origin = Origin(_portable(hosting.source), hosting.quantization, draft_source)
    weights = replace(hosting.weights, parts=parts)
    for part in weights.drafter_parts:
        check_gguf(os.fsdecode(part))
    weights = pin_files(origin.with_drafter(weights, report))
    vocabulary = load_vocabulary(parts[0])
    return ModelFiles(weights, vocabulary.metadata(), Tokenizer(vocabulary), vocabulary, origin)


def _portable(source: StrPath) -> str | Path:
    """The same source from any working directory."""
    local = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (pathlib raises for an unknown user)
    return local if local.exists() else os.fspath(source)


def parts_of(first: Path) -> tuple[bytes, ...]:
    return tuple(absolute(first.with_name(name)) for name in part_names(first.name))
