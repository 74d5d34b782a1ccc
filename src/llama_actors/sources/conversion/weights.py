"""Checks a checkpoint's tensors against a blueprint, and streams them into a GGUF file."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from llama_actors.errors import LoadError
from llama_actors.progress import Progress
from llama_actors.sources.checkpoint import Checkpoint
from llama_actors.sources.conversion.blueprint import Blueprint, Tensor
from llama_actors.sources.files import read_start

# Bounds both the memory in use and the wait for a cancellation.
_CHUNK_VALUES = 1 << 20

Locations = dict[Tensor, tuple[Path, str]]


def locate(checkpoint: Checkpoint, blueprint: Blueprint) -> Locations:
    """Find each tensor's shard and name there. Every tensor must be accounted for, on both sides."""
    found: Locations = {}
    for shard in (checkpoint.folder / name for name in checkpoint.shard_names()):
        with _open(shard) as file:
            for stored_name in file.keys():  # noqa: SIM118  (not a mapping)
                name = blueprint.rename(stored_name)
                if tensor := blueprint.tensors.get(name):
                    _check(checkpoint, stored_name, file.get_slice(stored_name), tensor)
                    found[tensor] = shard, stored_name
                elif not re.fullmatch(blueprint.unused, name):
                    raise checkpoint.refusal(f"unknown tensor {stored_name}")
    for name, tensor in blueprint.tensors.items():
        if tensor not in found and not tensor.optional:
            raise LoadError(f"{checkpoint.name} lacks the tensor {name}; download or save it again")
    return {tensor: found[tensor] for tensor in blueprint.tensors.values() if tensor in found}


def write(
    blueprint: Blueprint,
    locations: Locations,
    conversion_type: str,
    target: Path,
    report: Callable[[Progress], None],
) -> None:
    types = {tensor: _storage_type(tensor, Type[conversion_type]) for tensor in locations}
    _write_header(blueprint, types, conversion_type, target)
    done, total = 0, sum(_size_bytes(tensor, storage) for tensor, storage in types.items())
    with target.open("ab") as file:
        for values in blueprint.computed.values():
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


def _write_header(
    blueprint: Blueprint, types: dict[Tensor, Type], conversion_type: str, target: Path
) -> None:
    with closing(blueprint.writer) as writer:
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if conversion_type == "F32" else f"MOSTLY_{conversion_type}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for name, values in blueprint.computed.items():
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
