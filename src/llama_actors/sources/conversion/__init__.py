"""Converts safetensors checkpoints to GGUF, without torch.

Settings become a `Plan`: the metadata, and every tensor that such a model must have. The
weights are checked against it and then streamed. Whatever has no exact counterpart in llama.cpp
is refused, because a model that is slightly wrong still loads and still talks.

A change to what is written needs a new `CONVERTER_VERSION` in `sources/cache.py`.
"""

from llama_actors.sources.checkpoint import Checkpoint
from llama_actors.sources.conversion import bert, idefics3, llama
from llama_actors.sources.conversion.idefics3 import describe_projector
from llama_actors.sources.conversion.plan import Plan, write

__all__ = ["describe", "describe_projector", "write"]


def describe(checkpoint: Checkpoint) -> Plan:
    """Read the settings, and refuse what cannot be converted. The weights need not be there yet."""
    match checkpoint.model_type():
        case "bert":
            return bert.describe(checkpoint)
        case "idefics3":
            return idefics3.describe(checkpoint)
        case _:
            return llama.describe(checkpoint)
