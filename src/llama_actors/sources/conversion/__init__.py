"""Converts safetensors checkpoints to GGUF, without torch.

Settings become a `Blueprint`: the metadata, and every tensor that such a model must have. The
weights are checked against it and then streamed. Whatever has no exact counterpart in llama.cpp
is refused, because a model that is slightly wrong still loads and still talks.
"""

from collections.abc import Callable
from pathlib import Path

from llama_actors.progress import Progress
from llama_actors.sources.checkpoint import Checkpoint
from llama_actors.sources.conversion import bert, llama
from llama_actors.sources.conversion.blueprint import Blueprint
from llama_actors.sources.conversion.weights import locate, write


def describe(checkpoint: Checkpoint) -> Blueprint:
    """Read the settings, and refuse what cannot be converted. The weights need not be there yet."""
    family = bert if checkpoint.model_type() == "bert" else llama
    blueprint: Blueprint = family.describe(checkpoint)
    return blueprint


def convert(
    checkpoint: Checkpoint, conversion_type: str, target: Path, report: Callable[[Progress], None]
) -> None:
    report(Progress("convert", 0, 0))
    blueprint = describe(checkpoint)
    write(blueprint, locate(checkpoint, blueprint), conversion_type, target, report)
