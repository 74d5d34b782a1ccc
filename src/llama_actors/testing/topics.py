"""An embedding model that knows only the words that a test gives it."""

import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from llama_actors.feeds import check_many
from llama_actors.validation import checked_text, converted

_MARKS = {"padding": "[PAD]", "unknown": "[UNK]", "bos": "[CLS]", "seperator": "[SEP]", "mask": "[MASK]"}
"""By their names in a GGUF, which has that spelling."""
_POSITIONS = 512
_OTHER_WORDS_WEIGHT = 1e-6
"""Too little to count beside a topic, yet it gives a text with no topic a direction."""


class Topics(os.PathLike[str]):
    """A source for `open_embedder` or `EmbedderSpec`. Texts are as alike as the topics that they mention.

    `str(topics)` is the path of a real GGUF file, which lasts for as long as the object is referred to.

    Args:
        topics: For each topic, the words that stand for it, in ASCII letters and digits.
        dimensions: The length of a vector. Each topic takes two, and so do all other words together.

    Raises:
        ValueError: A word is in two topics or has other characters, or there are too many topics.

    Example:
        async with open_embedder(Topics(["bike bicycle", "rain"])) as embedder:
            bike, bicycle, rain = await embedder.embed(["my bike", "a bicycle", "more rain"])
    """

    def __init__(self, topics: Iterable[str], *, dimensions: int = 384) -> None:
        check_many("topics", topics)
        dimensions = converted("dimensions", dimensions, Annotated[int, Meta(ge=2, le=4096)])
        axes = _axes(topics, most=dimensions // 2 - 1)
        folder = tempfile.mkdtemp(prefix="llama-actors-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._path = Path(folder, "topics.gguf")
        _write_encoder(self._path, axes, dimensions)

    def __fspath__(self) -> str:
        return str(self._path)

    __str__ = __fspath__


def _axes(topics: Iterable[str], most: int) -> dict[str, int]:
    """Each word's topic, counted from 1. Axis 0 is for all other words."""
    axes: dict[str, int] = {}
    for axis, topic in enumerate(topics, start=1):
        if axis > most:
            raise ValueError(f"these vectors have room for {most} topics; raise dimensions")
        if not re.fullmatch(r"[A-Za-z0-9 ]+", checked_text("a topic", topic)) or topic.isspace():
            raise ValueError(f"a topic must be words of ASCII letters and digits, not {topic!r}")
        for word in topic.lower().split():
            if axes.setdefault(word, axis) != axis:
                raise ValueError(f"the word {word!r} is in two topics")
    return axes


def _write_encoder(path: Path, axes: Mapping[str, int], width: int) -> None:
    """A BERT whose one layer adds nothing, so that a text's vector is the mean of its words' own."""
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(path, "bert")
    writer.add_name("topics")
    writer.add_context_length(_POSITIONS)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(1)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_layer_norm_eps(1)  # So large that a norm does not inflate the other words.
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(2)
    writer.add_token_list([*_MARKS.values(), *(f"▁{word}" for word in axes)])
    writer.add_token_types([gguf.TokenType.CONTROL] * len(_MARKS) + [gguf.TokenType.NORMAL] * len(axes))
    for token, name in enumerate(_MARKS):
        writer.add_uint32(f"tokenizer.ggml.{name}_token_id", token)

    # A norm subtracts the mean, so an axis is two dimensions that cancel.
    words = np.zeros((len(_MARKS) + len(axes), width))
    words[: len(_MARKS), :2] = _OTHER_WORDS_WEIGHT, -_OTHER_WORDS_WEIGHT
    for token, axis in enumerate(axes.values(), start=len(_MARKS)):
        words[token, 2 * axis : 2 * axis + 2] = 1, -1
    tensors: dict[str, np.ndarray] = {
        "token_embd.weight": words,
        "position_embd.weight": np.zeros((_POSITIONS, width)),
        "blk.0.ffn_up.weight": np.zeros((1, width)),
        "blk.0.ffn_down.weight": np.zeros((width, 1)),
    }
    for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
        tensors[f"blk.0.{name}.weight"] = np.zeros((width, width))
    for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        tensors |= {f"{name}.weight": np.ones(width), f"{name}.bias": np.zeros(width)}
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
