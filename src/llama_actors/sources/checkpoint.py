"""The model in a folder or a repository: a checkpoint as transformers saves it, or one of its GGUF files."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar

import msgspec

from llama_actors.errors import LoadError
from llama_actors.sources.files import SPLIT_SUFFIX, part_names, read_start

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
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    INDEX,
    "modules.json",
    "*_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "processor_config.json",
    "preprocessor_config.json",
)
"""Patterns for every file that a conversion reads, apart from the weights."""

_DEFAULT_TYPES = {"llama": "Q8_0", "mistral": "Q8_0", "idefics3": "Q8_0", "bert": "F16"}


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

    @property
    def title(self) -> str:
        """The name for a GGUF file's metadata."""
        return self.name.rpartition("/")[2].encode(errors="replace").decode()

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
            raise self.refusal(f"architecture, {identity.model_type!r} ({', '.join(_DEFAULT_TYPES)} convert)")
        if identity.quantization_config or identity.quantization:
            raise self.refusal("already quantized weights")
        if identity.auto_map:
            raise self.refusal("custom model code (auto_map)")
        return identity.model_type

    def has_projector(self) -> bool:
        return self.model_type() == "idefics3"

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


# Q4_K_M is the usual balance of size and quality. From there: any other of four bits, then better, then
# worse, then huge, and last the barely usable. Each is a regex for a whole word of the name.
_PREFERRED = (
    *("Q4_K_M", "Q4_K_S", "Q4_K", "Q4_0", "MXFP4", "Q4_K_XL", "IQ4_XS", r"(I?Q|MXFP|NVFP)4\w*"),
    *("Q5_K_M", "Q6_K", "Q8_0", *(rf"[IT]?Q{bits}\w*" for bits in (5, 6, 8, 3)), "F16", "BF16", "F32"),
    *(rf"[IT]?Q{bits}\w*" for bits in (2, 1)),
)

_DRAFTER = "(mtp|eagle3|dflash|dspark|draft)"
_SIDECAR = re.compile(rf"mmproj|(^|/){_DRAFTER}[-_./]", re.IGNORECASE)
_MAYBE_HEAD = re.compile(rf"[-_.]{_DRAFTER}[-_.]", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(^|[-_./])(I?Q\d|B?F16|F32)", re.IGNORECASE)


def gguf_files(names: Collection[str]) -> list[str]:
    """Each by the name of its first part."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    # Copies from macOS bring a hidden "._" twin of every file.
    return sorted({part_names(name)[0] for name in files if not PurePosixPath(name).name.startswith(".")})


def models_among(names: Collection[str]) -> list[str]:
    """The GGUF models, each by the name of its first part."""
    models = [name for name in gguf_files(names) if not _is_sidecar(name)]
    # Beside a model without "MTP" or "draft" in its name, one with it may be only a drafter.
    return [name for name in models if not _MAYBE_HEAD.search(name)] or models


def has_tag(name: str, tag: str) -> bool:
    """Whether `tag` is a whole word of `name`: F16 is not in BF16, nor Q4_K in Q4_K_M."""
    return _word_in(name, re.escape(tag)) is not None


def _word_in(name: str, pattern: str) -> str | None:
    found = re.search(rf"(?<![a-z0-9])({pattern})(?![a-z0-9_])", name, re.IGNORECASE)
    return found[0] if found else None


def choose_gguf(names: Collection[str], tag: str | None, *, where: str) -> list[str]:
    """The parts of the GGUF model that `tag` asks for, or nothing if a checkpoint is to be converted."""
    models = models_among(names)
    # A file's own path, as in a link, means that file even if it looks like a drafter.
    exact = [tag] if tag and tag.lower().endswith(".gguf") and tag in names else []
    if matches := exact or _matching(models, tag):
        parts = part_names(_only(matches, where))
        if missing := [part for part in parts if part not in names]:
            raise LoadError(f"{where} lacks {', '.join(missing)}; get every part, or choose another model")
        return parts

    has_checkpoint = WEIGHTS in names or INDEX in names
    if has_checkpoint and (not models or (tag and tag.upper() in CONVERSION_TYPES)):
        return []
    if models:
        raise LoadError(f"{where} has no {tag} model; choose from {', '.join(models)}")
    if "adapter_config.json" in names:
        raise LoadError(f"{where} is an adapter, not a model; merge it into its base model first")
    if any(name.startswith("pytorch_model") for name in names):
        raise LoadError(
            f"{where} has only pickled PyTorch weights; save them as safetensors with transformers' "
            "save_pretrained, or use a GGUF version of the model"
        )
    raise LoadError(f"{where} holds neither a GGUF model nor {WEIGHTS}; name a source that has one")


def _is_sidecar(name: str) -> bool:
    # Together with a quantization, "imatrix" only says how a whole model was calibrated.
    is_matrix = "imatrix" in name.lower() and not _QUANTIZATION.search(name)
    return is_matrix or _SIDECAR.search(name) is not None


def _matching(models: list[str], tag: str | None) -> list[str]:
    if tag is None:
        return preferred_among(models)
    exact = [name for name in models if PurePosixPath(name).name.lower() == tag.lower()]
    return exact or [name for name in models if has_tag(name, tag)]


def preferred_among(models: list[str]) -> list[str]:
    """Those of the quantization that suits most people."""
    for pattern in _PREFERRED:
        if found := sorted(filter(None, (_word_in(name, pattern) for name in models))):
            return _matching(models, found[0])
    return models


def _only(matches: list[str], where: str) -> str:
    """The plainest of several editions of one model. Different models are for the caller to choose from."""
    plainest = min(matches, key=lambda name: (len(_words(name)), bool(SPLIT_SUFFIX.search(name)), len(name)))
    if all(_words(plainest) <= _words(name) for name in matches):
        return plainest
    raise LoadError(f"{where} has several models that fit ({', '.join(matches)}); give one's name as the tag")


def _words(name: str) -> set[str]:
    return set(re.split(r"[-.]", SPLIT_SUFFIX.sub("", PurePosixPath(name).name).lower()))
