"""Upstream's tiny random model of each architecture."""

import os
import re
import shlex
import sys
import zlib
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from tests.support.tiny import finish
from tools import upstream
from tools.upgrade.commands import output
from tools.upgrade.prefix import pinned_prefix

_WRITER = Path(__file__).with_name("writer.cpp")


def names():
    """Such as `llama-dense` and `llama-moe`."""
    return output(_writer()).split()


def architecture_of(name):
    return name.rpartition("-")[0]


def write(name, folder):
    path = folder / f"{name}.gguf"
    output(_writer(), name, path)
    _amplify(path)
    return path


def with_head(path):
    """A copy whose last layer is repeated as an MTP head. Upstream's saver miscounts the layers of one."""
    reader = gguf.GGUFReader(path)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    architecture = fields.pop("general.architecture").contents()
    layers = fields.pop(f"{architecture}.block_count").contents()
    fields.pop(f"{architecture}.nextn_predict_layers", None)
    writer = gguf.GGUFWriter(path.with_stem(f"{path.stem}-with-head"), architecture)
    writer.add_block_count(layers + 1)
    writer.add_uint32(f"{architecture}.nextn_predict_layers", 1)
    for key, field in fields.items():
        value = field.contents()
        if isinstance(value, list) and len(value) == layers and "sections" not in key:
            value = [*value, value[-1]]
        if value != []:
            writer.add_key_value(key, value, *field.types)

    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    last, head, width = f"blk.{layers - 1}.", f"blk.{layers}.", tensors["token_embd.weight"].shape[1]
    repeated = [name for name in tensors if name.startswith(last) and not name.endswith("scale")]
    tensors |= {name.replace(last, head): tensors[name] for name in repeated}
    norms = ["nextn.enorm", "nextn.hnorm", *["layer_output_norm"] * (architecture == "bailingmoe2")]
    tensors |= {f"{head}{name}.weight": np.ones(width, np.float32) for name in norms}
    tensors[f"{head}nextn.eh_proj.weight"] = np.eye(width, 2 * width, dtype=np.float32)
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    finish(writer)
    return writer.path


def eagle3_for(path):
    """A head with random weights that reads the model's first and last layers."""
    fields = gguf.GGUFReader(path).fields
    architecture = fields["general.architecture"].contents()
    width, tokens, layers = (
        fields[f"{architecture}.{key}"].contents()
        for key in ("embedding_length", "vocab_size", "block_count")
    )
    writer = gguf.GGUFWriter(path.with_stem("head"), "eagle3")
    for key, field in fields.items():
        if key.startswith("tokenizer.") and field.contents() != []:
            writer.add_key_value(key, field.contents(), *field.types)
    numbers = {"block_count": 1, "context_length": 8192, "embedding_length": 64, "feed_forward_length": 64}
    numbers |= {"attention.head_count": 2, "vocab_size": tokens, "target_hidden_size": width}
    for key, value in numbers.items():
        writer.add_uint32(f"eagle3.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_array("eagle3.target_layers", [0, 1, layers - 1])
    shapes = {"fc": (64, 3 * width), "token_embd": (tokens, 64), "output": (tokens, 64), "output_norm": 64}
    shapes |= {f"blk.0.{name}": 64 for name in ("attn_norm", "attn_norm_2", "ffn_norm")}
    shapes |= {f"blk.0.attn_{name}": (64, 128) for name in "qkv"}
    shapes |= {f"blk.0.{name}": (64, 64) for name in ("attn_output", "ffn_gate", "ffn_up", "ffn_down")}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.random.default_rng(0).normal(size=shape).astype(np.float32))
    finish(writer)
    return writer.path


@cache
def _writer():
    """It reaches into llama.cpp, so it is built on the pinned one even when another is under test."""
    source, prefix = upstream.source(), pinned_prefix(upstream.ROOT).path

    def build(folder):
        libraries = next(prefix.glob("lib*/libllama.*")).parent
        output(
            *shlex.split(os.environ.get("CXX", "c++")),
            *("-std=c++17", "-O0", "-w", "-pthread", "-ffunction-sections"),
            "-Wl,-dead_strip" if sys.platform == "darwin" else "-Wl,--gc-sections",
            *(f"-I{path}" for path in (source, source / "common", source / "vendor", prefix / "include")),
            *(_WRITER, "-o", folder / "writer"),
            *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml", "-lggml-base"),
        )
        return folder / "writer"

    made_from = repr([source, prefix, _WRITER.read_text()])
    return upstream.cached(f"writer-{zlib.crc32(made_from.encode()):08x}", build)


def _amplify(path):
    """With norms and scales near zero, earlier tokens barely move the logits, and a corrupt cache passes."""
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if re.search(r"norm.*\.weight$|\.scale$", tensor.name):
            tensor.data[...] = 0.5 + tensor.data / 2
