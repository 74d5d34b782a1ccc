"""How an encoder's token vectors become one result, as sentence-transformers configures it."""

from typing import Any

import gguf
import msgspec
from gguf import PoolingType

from llama_actors.sources.checkpoint import Checkpoint, is_settings
from llama_actors.sources.conversion.blueprint import Size

_MODES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class SentenceConfig(msgspec.Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Prompts(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


def add_pooling(writer: gguf.GGUFWriter, checkpoint: Checkpoint, labels: list[str]) -> None:
    modules = checkpoint.read("modules.json", list[_Module], [])
    kinds = [module.type.rpartition(".")[2] for module in modules]
    if modules and modules[0].path:
        raise checkpoint.refusal(f"encoder in the subfolder {modules[0].path}")
    match kinds:
        case [] | ["Transformer"] if labels:
            writer.add_pooling_type(PoolingType.RANK)
            writer.add_classifier_output_labels(labels)
        case []:  # sentence-transformers does the same with a bare encoder.
            writer.add_pooling_type(PoolingType.MEAN)
        case ["Transformer", "Pooling"] | ["Transformer", "Pooling", "Normalize"] if not labels:
            writer.add_pooling_type(_mode(checkpoint, f"{modules[1].path}/config.json"))
        case _:
            raise checkpoint.refusal(f"sentence-transformers modules, {' + '.join(kinds)}")

    prompts = checkpoint.read("config_sentence_transformers.json", _Prompts, _Prompts())
    if prompts.prompts.get(prompts.default_prompt_name or ""):
        raise checkpoint.refusal("default prompt, which goes before every text")

    # llama.cpp ignores these two. They are for the code that feeds it and reads its vectors.
    writer.add_bool("sentence_transformers.normalize", "Normalize" in kinds)
    if limit := checkpoint.read("sentence_bert_config.json", SentenceConfig, SentenceConfig()).max_seq_length:
        writer.add_uint32("sentence_transformers.max_seq_length", limit)


def _mode(checkpoint: Checkpoint, name: str) -> PoolingType:
    if not is_settings(name):
        raise checkpoint.refusal(f"pooling settings in {name}")
    config = checkpoint.read(name, dict[str, Any])
    # Older versions save a flag for each mode, and newer ones a name or a list of names.
    flagged = [
        key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]
    ]
    named = config.get("pooling_mode") or flagged
    mode = " + ".join(map(str, named)) if isinstance(named, list) else str(named)
    if mode not in _MODES:
        raise checkpoint.refusal(f"pooling, {mode or 'none'} (mean, CLS and last-token convert)")
    if not config.get("include_prompt", True):
        raise checkpoint.refusal("pooling that leaves out the prompt")
    return _MODES[mode]
