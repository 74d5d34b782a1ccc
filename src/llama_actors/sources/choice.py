"""Picks one model from the file names of a repository or a folder."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from llama_actors.errors import LoadError
from llama_actors.sources.checkpoint import CONVERSION_TYPES, INDEX, WEIGHTS
from llama_actors.sources.files import SPLIT_SUFFIX, part_names

# Q4_K_M is the usual balance of size and quality. From there: its neighbours, then better, then huge.
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_K", "Q4_0", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16", "F32")

_SIDECAR = re.compile(r"mmproj|(^|/)(mtp|eagle3|dflash|draft)[-_./]", re.IGNORECASE)
_MAYBE_HEAD = re.compile(r"[-_.]mtp[-_.]", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(^|[-_./])(I?Q\d|B?F16|F32)", re.IGNORECASE)


def models_among(names: Collection[str]) -> list[str]:
    """The GGUF models, each by the name of its first part."""
    files = (name for name in names if name.lower().endswith(".gguf") and not _is_sidecar(name))
    # Copies from macOS bring a hidden "._" twin of every file.
    models = {part_names(name)[0] for name in files if not PurePosixPath(name).name.startswith(".")}
    # Beside a model without "MTP" in its name, one with it may be only a head.
    return sorted({name for name in models if not _MAYBE_HEAD.search(name)} or models)


def has_tag(name: str, tag: str) -> bool:
    """Whether `tag` is a whole word of `name`: F16 is not in BF16, nor Q4_K in Q4_K_M."""
    word = rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])"
    return re.search(word, name, re.IGNORECASE) is not None


def choose_gguf(names: Collection[str], tag: str | None, *, where: str) -> list[str]:
    """The parts of the GGUF model that `tag` asks for, or nothing if a checkpoint is to be converted."""
    models = models_among(names)
    if matches := _matching(models, tag):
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
    if tag is not None:
        exact = [name for name in models if PurePosixPath(name).name.lower() == tag.lower()]
        return exact or [name for name in models if has_tag(name, tag)]
    return next(filter(None, (_matching(models, preferred) for preferred in _PREFERRED)), models)


def _only(matches: list[str], where: str) -> str:
    """The plainest of several editions of one model. Different models are for the caller to choose from."""
    plainest = min(matches, key=lambda name: (len(_words(name)), bool(SPLIT_SUFFIX.search(name)), len(name)))
    if all(_words(plainest) <= _words(name) for name in matches):
        return plainest
    raise LoadError(f"{where} has several models that fit ({', '.join(matches)}); give one's name as the tag")


def _words(name: str) -> set[str]:
    return set(re.split(r"[-.]", SPLIT_SUFFIX.sub("", PurePosixPath(name).name).lower()))
