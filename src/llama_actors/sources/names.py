"""What the name of a GGUF file says about the model that it is, or that it belongs to."""

import re
from pathlib import PurePosixPath

from llama_actors.sources.files import SPLIT_SUFFIX

PRECISION = re.compile(
    r"(?<![a-z0-9])(b?fp?(16|32)|(mx|nv)fp4(_moe)?|[it]?q\d(_(\d|k|nl|x*[sml]))*)(?![a-z0-9])", re.IGNORECASE
)
_WORD = re.compile(r"(?:[^\W_]|(?<=\d)\.(?=\d))+")  # "Qwen3.5" is one word.
_FILLERS = frozenset(["mmproj", "projector", "vision", "model", "ggml", "gguf", "ud", "i1", "imatrix"])

Words = tuple[str, ...]


def stem_of(name: str) -> str:
    return PurePosixPath(SPLIT_SUFFIX.sub("", name)).stem


def words_of(text: str) -> Words:
    # Browsers number a second download of the same name, as in "mmproj-F16 (1).gguf".
    plain = re.sub(r"\(\d+\)$", "", PRECISION.sub(" ", text))
    return tuple(word for word in _WORD.findall(plain.lower()) if word not in _FILLERS)


def within(part: Words, whole: Words) -> bool:
    """The words must be next to each other: "SmolVLM-Instruct" is not "SmolVLM-256M-Instruct"."""
    return bool(part) and any(whole[start : start + len(part)] == part for start in range(len(whole)))
