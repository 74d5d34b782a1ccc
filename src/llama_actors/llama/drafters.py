"""Tells what kind of drafter a file holds, and refuses the pairs on which llama.cpp would abort."""

from collections.abc import Collection
from typing import NamedTuple

from llama_actors import _native

ASSISTANT = "gemma4-assistant"
HEAD_ARCHITECTURES = (ASSISTANT, "eagle3", "dflash")
"""Each reads another model's memory or layers, and is of no use alone."""

EXPOSING_LAYERS = frozenset(
    """
    bailingmoe3 clover_moe deepseek4 deepseek41 flint gemma4 gpt-oss granite granite_swa granitehybrid
    granitemoe hunyuan-dense hunyuan_vl k2-horizon lfm2 lfm2moe lfm3 llama maion-coder mimo2 minicpm
    minimax-01 minimax-m2 minimax-m3 mistral-large4 muse-glimmer muse-spark nanbeige nemotron_h nemotron_h_moe
    qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3vl qwen4exp ricursive zaya1
    """.split()  # noqa: SIM905 (a list would have a line for each)
)
"""The architectures whose graphs give out the inputs of their layers."""
_EXPOSING_OUTPUT = {"deepseek4", "mimo2", "minimax-m3", "mistral-large4", "nemotron_h", "nemotron_h_moe"}
"""Those that also give out the last layer's output, as if it were the input of one more."""


class Drafter(NamedTuple):
    model: _native.Model
    """The target itself, if the head is in its file."""
    tensors: Collection[str]
    is_head: bool
    """If not, it is a whole model."""

    @property
    def architecture(self) -> str:
        return self.model.metadata()["general.architecture"]


def has_mtp_head(tensors: Collection[str]) -> bool:
    return any("nextn." in name for name in tensors)


def lacks_trunk(tensors: Collection[str]) -> bool:
    """Whether it is only the MTP head of a model."""
    return has_mtp_head(tensors) and not any(name.startswith("blk.0.") for name in tensors)


def is_only_a_head(architecture: str, tensors: Collection[str]) -> bool:
    return architecture in HEAD_ARCHITECTURES or lacks_trunk(tensors)


def check_pair(model: _native.Model, drafter: Drafter) -> None:
    """Raise `ValueError` for what the files' metadata shows. The native context checks the rest."""
    target, head = _facts(model), _facts(drafter.model)
    kind, architecture = drafter.architecture, target["general.architecture"]
    if kind == ASSISTANT:
        keys = ("attention.key_length", "attention.key_length_swa")
        if architecture != "gemma4" or any(target.get(key) != head.get(key) for key in keys):
            raise ValueError("the drafter is the assistant of a Gemma 4 model, and not of this one")
    elif kind in HEAD_ARCHITECTURES:
        if architecture not in EXPOSING_LAYERS:
            raise ValueError(f"llama.cpp does not let a drafter read the layers of a {architecture} model")
        widths = {head.get("target_hidden_size", head["embedding_length"])}
        if not {"token_embd.weight", "output.weight"} <= set(drafter.tensors):  # It borrows the model's.
            widths.add(head["embedding_length"])
        if other := widths - {target["embedding_length"]}:
            raise ValueError(
                f"the drafter is for a model that is {other.pop()} wide, and this one is "
                f"{target['embedding_length']} wide"
            )
        if not (layers := drafter.model.target_layers):
            raise ValueError("the drafter does not say which layers it reads")
        if max(layers) >= model.layers + (kind == "eagle3" or architecture in _EXPOSING_OUTPUT):
            raise ValueError(f"the drafter reads layer {max(layers)}, and the model has {model.layers}")


def _facts(model: _native.Model) -> dict[str, str]:
    """Its metadata, without the architecture's name before the keys."""
    metadata = model.metadata()
    prefix = f"{metadata['general.architecture']}."
    return {key.removeprefix(prefix): value for key, value in metadata.items()}
