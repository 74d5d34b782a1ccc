"""What a GGUF file will hold, worked out from a checkpoint's settings alone."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal

import gguf
import msgspec
import numpy as np
from numpy.typing import NDArray

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]


class BaseConfig(msgspec.Struct, kw_only=True):
    """What the config.json of every family has."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    architectures: list[str] | None = None


@dataclass(frozen=True)
class Tensor:
    name: str
    """In the GGUF file."""
    shape: tuple[int, ...]
    precision: Literal["asked", "high", "full"] = "asked"
    """"high" is at least 8 bits, and "full" is F32. Vectors are always F32."""
    rotary_head_size: int | None = None
    """Set if the rows are attention heads whose two rotary halves must be interleaved."""
    optional: bool = False
    segments: "Tensor | None" = None
    """Set if a second copy of the rows follows, moved by the difference between this table's first two."""

    @property
    def written_shape(self) -> tuple[int, ...]:
        return (2 * self.shape[0], *self.shape[1:]) if self.segments else self.shape


@dataclass
class Blueprint:
    writer: gguf.GGUFWriter
    """Holds the metadata."""
    tensors: dict[str, Tensor]
    """By their names in the checkpoint."""
    unused: str
    """A pattern for the tensors that a checkpoint may have and inference does not need."""
    rename: Callable[[str], str] = str
    """Maps other spellings of a name to the one in `tensors`."""
    computed: dict[str, NDArray[np.float32]] = field(default_factory=dict)


def start_metadata(architecture: str, name: str, config: BaseConfig) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, architecture)
    # llama.cpp changes how it tokenizes when it finds one of these in a model's name.
    if not re.search("phi-?3|modern-bert", name, re.IGNORECASE):
        writer.add_name(name.rpartition("/")[2].encode(errors="replace").decode())
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    return writer


def layer(
    source: str, target: str, shape: tuple[int, ...], *, bias: bool, rotary: int | None = None
) -> dict[str, Tensor]:
    """The weight of a projection or a norm, and its bias if it has one."""
    shapes = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
    return {
        f"{source}.{part}": Tensor(f"{target}.{part}", part_shape, rotary_head_size=rotary)
        for part, part_shape in shapes.items()
    }
