"""A folder as transformers saves it: which files matter, and how its settings are read."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar

import msgspec

from llama_actors.errors import LoadError
from llama_actors.sources.files import read_start

Shape = TypeVar("Shape")

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONVERSION_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    INDEX,
    "modules.json",
    "*_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
"""Patterns for every file that a conversion reads, apart from the weights."""

_DEFAULT_TYPES = {"llama": "Q8_0", "mistral": "Q8_0", "bert": "F16"}


class _Identity(msgspec.Struct):
    model_type: str
    quantization_config: object = None
    quantization: object = None  # MLX's spelling
    auto_map: object = None


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def is_settings(name: str) -> bool:
    return any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in SETTINGS)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    name: str
    commit: str | None = None
    """Set for a download, whose content it identifies."""

    def read(self, name: str, shape: type[Shape], default: Shape | None = None) -> Shape:
        """Parse and validate a JSON file. Without a `default`, the file must exist."""
        path = self.folder / name
        if not path.exists():
            if default is not None:
                return default
            raise LoadError(f"{self.folder} has no {name}; transformers' save_pretrained writes one")
        read_start(path)
        try:
            return msgspec.convert(json.loads(path.read_bytes()), shape)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise LoadError(f"{path} is not valid: {error}; correct it, or download it again") from error

    def refusal(self, feature: str) -> LoadError:
        return LoadError(
            f"{self.name} cannot be converted exactly, because of its {feature}; use a GGUF version "
            "('org/repo-GGUF:Q4_K_M'), or make one with llama.cpp's convert_hf_to_gguf.py"
        )

    def model_type(self) -> str:
        identity = self.read("config.json", _Identity)
        if identity.model_type not in _DEFAULT_TYPES:
            raise self.refusal(f"architecture, {identity.model_type!r} (llama, mistral and bert convert)")
        if identity.quantization_config or identity.quantization:
            raise self.refusal("already quantized weights")
        if identity.auto_map:
            raise self.refusal("custom model code (auto_map)")
        return identity.model_type

    def conversion_type(self, asked: str | None) -> str:
        default = _DEFAULT_TYPES[self.model_type()]
        if asked is not None and asked.upper() not in CONVERSION_TYPES:
            raise LoadError(
                f"{self.name} is a checkpoint, which converts to {', '.join(CONVERSION_TYPES)} but not to "
                f"{asked}; use a GGUF version, or convert to F16 and run llama-quantize on the result"
            )
        return (asked or default).upper()

    def shard_names(self) -> list[str]:
        if (self.folder / WEIGHTS).exists() or not (self.folder / INDEX).exists():
            return [WEIGHTS]
        return sorted(set(self.read(INDEX, _Index).weight_map.values()))

    def fingerprint(self) -> str:
        """Changes whenever a file does, and costs no reading of the weights."""
        if self.commit is not None:
            return self.commit
        paths = [path for pattern in SETTINGS for path in self.folder.glob(pattern)]
        paths += [self.folder / name for name in self.shard_names()]
        # The change time catches an edit that kept the size and restored the modification time.
        stats = {str(path.resolve()): path.stat() for path in paths if path.exists()}
        states = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
        return repr(sorted(states))
