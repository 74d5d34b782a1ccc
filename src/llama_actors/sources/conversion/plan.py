"""The plan of a GGUF file, and how a checkpoint's tensors are checked against it and written."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import msgspec
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from llama_actors.errors import LoadError
from llama_actors.progress import Progress, Report
from llama_actors.sources.checkpoint import Checkpoint
from llama_actors.sources.files import read_start

# Bounds both the memory in use and the wait for a cancellation.
_CHUNK_VALUES = 1 << 20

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

    def start_metadata(self, architecture: str, checkpoint: Checkpoint) -> gguf.GGUFWriter:
        writer = gguf.GGUFWriter(None, architecture)
        # llama.cpp changes how it tokenizes when it finds one of these in a model's name.
        if not re.search("phi-?3|modern-bert", checkpoint.name, re.IGNORECASE):
            writer.add_name(checkpoint.title)
        writer.add_context_length(self.max_position_embeddings)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_block_count(self.num_hidden_layers)
        writer.add_head_count(self.num_attention_heads)
        return writer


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
class Plan:
    """What a GGUF file will hold, worked out from a checkpoint's settings alone."""

    writer: gguf.GGUFWriter
    """Holds the metadata."""
    tensors: dict[str, Tensor]
    """By their names in the checkpoint."""
    unused: str
    """A pattern for the tensors that a checkpoint may have and inference does not need."""
    rename: Callable[[str], str] = str
    """Maps other spellings of a name to the one in `tensors`."""
    computed: dict[str, NDArray[np.float32]] = field(default_factory=dict)


def layer(
    source: str, target: str, shape: tuple[int, ...], *, bias: bool, rotary: int | None = None
) -> dict[str, Tensor]:
    """The weight of a projection or a norm, and its bias if it has one."""
    shapes = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
    return {
        f"{source}.{part}": Tensor(f"{target}.{part}", part_shape, rotary_head_size=rotary)
        for part, part_shape in shapes.items()
    }


Locations = dict[Tensor, tuple[Path, str]]


def _locate(checkpoint: Checkpoint, plan: Plan) -> Locations:
    """Find each tensor's shard and name there. Every tensor must be accounted for, on both sides."""
    found: Locations = {}
    for shard in (checkpoint.folder / name for name in checkpoint.shard_names()):
        with _open(shard) as file:
            for stored_name in file.keys():  # noqa: SIM118  (not a mapping)
                name = plan.rename(stored_name)
                if tensor := plan.tensors.get(name):
                    _check(checkpoint, stored_name, file.get_slice(stored_name), tensor)
                    found[tensor] = shard, stored_name
                elif not re.fullmatch(plan.unused, name):
                    raise checkpoint.refusal(f"unknown tensor {stored_name}")
    for name, tensor in plan.tensors.items():
        if tensor not in found and not tensor.optional:
            raise LoadError(f"{checkpoint.name} lacks the tensor {name}; download or save it again")
    return {tensor: found[tensor] for tensor in plan.tensors.values() if tensor in found}


def write(checkpoint: Checkpoint, plan: Plan, conversion_type: str, target: Path, report: Report) -> None:
    locations = _locate(checkpoint, plan)
    types = {tensor: _storage_type(tensor, Type[conversion_type]) for tensor in locations}
    _write_header(plan, types, conversion_type, target)
    done, total = 0, sum(_size_bytes(tensor, storage) for tensor, storage in types.items())
    with target.open("ab") as file:
        for values in plan.computed.values():
            _align(file)
            file.write(values.tobytes())
        for tensor, storage in types.items():
            _align(file)
            for rows in _written_rows(tensor, locations):
                done += file.write(_encode(rows, storage, tensor.name))
                report(Progress("convert", done, total))
        _align(file)
        file.flush()
        # Otherwise a power cut could leave the final name on a file whose data never reached the disk.
        os.fsync(file.fileno())


def _open(shard: Path) -> Any:
    read_start(shard)
    try:
        return safe_open(shard, framework="numpy")
    except SafetensorError as error:
        raise LoadError(f"{shard} is truncated or damaged ({error}); download or save it again") from error


def _check(checkpoint: Checkpoint, name: str, stored: Any, tensor: Tensor) -> None:
    if stored.get_dtype() not in ("F32", "F16", "BF16"):
        raise checkpoint.refusal(f"{stored.get_dtype()} tensor {name}")
    if tuple(stored.get_shape()) != tensor.shape:
        raise LoadError(
            f"{name} in {checkpoint.name} has shape {tuple(stored.get_shape())}, where config.json implies "
            f"{tensor.shape}; use the config.json that was saved with these weights"
        )


def _storage_type(tensor: Tensor, asked: Type) -> Type:
    if len(tensor.shape) == 1 or tensor.precision == "full":
        return Type.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[asked]
    if tensor.shape[-1] % block_size:
        return Type.F16
    return Type.Q8_0 if tensor.precision == "high" and block_size > 1 else asked


def _size_bytes(tensor: Tensor, storage: Type) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(tensor.written_shape, storage))


def _write_header(plan: Plan, types: dict[Tensor, Type], conversion_type: str, target: Path) -> None:
    with closing(plan.writer) as writer:
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if conversion_type == "F32" else f"MOSTLY_{conversion_type}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for name, values in plan.computed.items():
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
        for tensor, storage in types.items():
            size_bytes = _size_bytes(tensor, storage)
            writer.add_tensor_info(
                tensor.name, tensor.written_shape, np.dtype(np.float32), size_bytes, storage
            )
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _align(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _written_rows(tensor: Tensor, locations: Locations) -> Iterator[NDArray[np.float32]]:
    yield from _chunks(tensor, *locations[tensor])
    if tensor.segments:
        first, second, *_ = np.concatenate(list(_chunks(tensor.segments, *locations[tensor.segments])))
        yield from (rows + (second - first) for rows in _chunks(tensor, *locations[tensor]))


def _chunks(tensor: Tensor, shard: Path, stored_name: str) -> Iterator[NDArray[np.float32]]:
    """The tensor in llama.cpp's layout, some whole rows (and whole heads) at a time."""
    head_size = tensor.rotary_head_size or 1
    row_count, row_shape = tensor.shape[0], tensor.shape[1:]
    step = max(1, _CHUNK_VALUES // (head_size * math.prod(row_shape))) * head_size
    # Opened for each tensor, so that the pages already read leave this process's memory.
    with _open(shard) as file:
        stored = file.get_slice(stored_name)
        for start in range(0, row_count, step):
            rows = stored[start : min(start + step, row_count)].astype(np.float32)
            if tensor.rotary_head_size:
                # transformers rotates dimension i with i + half; llama.cpp rotates neighbours.
                rows = rows.reshape(-1, 2, head_size // 2, *row_shape).swapaxes(1, 2).reshape(rows.shape)
            yield rows


def _encode(rows: NDArray[np.float32], storage: Type, name: str) -> bytes:
    if not np.isfinite(rows).all():
        raise LoadError(f"the weights for {name} include NaN or infinity; use an undamaged checkpoint")
    try:
        with np.errstate(all="ignore", over="raise"):
            # A block of vanishing weights overflows the reciprocal of its scale, which rounds to 0 anyway.
            is_blocked = gguf.GGML_QUANT_SIZES[storage][0] > 1
            values = np.where(abs(rows) < 1e-20, np.float32(0), rows) if is_blocked else rows
            return gguf.quantize(values, storage).tobytes()
    except FloatingPointError:
        raise LoadError(
            f"the weights for {name} are too large for {storage.name}; use quantization='BF16' or 'F32'"
        ) from None
