"""Tiny projectors with random weights, one for each way in which llama.cpp puts an image into a prompt."""

import io
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from PIL import Image

from tests.support import tiny
from tests.support.driving import GREEDY, open_tiny

OPTIONS = GREEDY | {"max_tokens": 12}
_WIDTH, _FEED_FORWARD, _PATCH = 64, 96, 4
_MARKERS = ["ĊĊ", "<fake_token_around_image>", "<global-img>"]


def picture(seed=0, size=(64, 48)):
    """A PNG of coloured blocks."""
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_projector(path, kind, seed=1, *, model_width=tiny.WIDTH):
    random = np.random.default_rng(seed)

    def matrix(*shape, gain=1):
        return random.normal(scale=gain / np.prod(shape[1:]) ** 0.5, size=shape)

    side = {"idefics3": 32, "qwen2vl_merger": 32, "gemma3": 48}[kind]
    numbers = {"embedding_length": _WIDTH, "feed_forward_length": _FEED_FORWARD, "block_count": 1}
    numbers |= {"projection_dim": model_width, "attention.head_count": 2, "projector.scale_factor": 2}
    numbers |= {"image_size": side, "patch_size": _PATCH, "preproc_image_size": 64}
    tensors = {"v.patch_embd.weight": matrix(_WIDTH, 3, _PATCH, _PATCH)}
    layer = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out"], (_WIDTH, _WIDTH))
    for name, shape in (
        layer | {"ffn_up": (_FEED_FORWARD, _WIDTH), "ffn_down": (_WIDTH, _FEED_FORWARD)}
    ).items():
        tensors |= {f"v.blk.0.{name}.weight": matrix(*shape), f"v.blk.0.{name}.bias": np.zeros(shape[0])}
    for name in ("ln1", "ln2"):
        tensors |= {f"v.blk.0.{name}.weight": np.ones(_WIDTH), f"v.blk.0.{name}.bias": np.zeros(_WIDTH)}
    if kind == "qwen2vl_merger":
        tensors["v.patch_embd.weight.1"] = matrix(_WIDTH, 3, _PATCH, _PATCH)
        tensors |= {"mm.0.weight": matrix(_WIDTH, 4 * _WIDTH), "mm.0.bias": np.zeros(_WIDTH)}
        tensors |= {"mm.2.weight": matrix(model_width, _WIDTH), "mm.2.bias": np.zeros(model_width)}
    else:
        tensors["v.position_embd.weight"] = matrix((side // _PATCH) ** 2, _WIDTH)
    if kind == "idefics3":
        tensors["mm.model.fc.weight"] = matrix(model_width, 4 * _WIDTH)
    if kind == "gemma3":
        tensors["mm.input_projection.weight"] = matrix(_WIDTH, model_width, gain=12)
        tensors["mm.soft_emb_norm.weight"] = np.ones(_WIDTH)

    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_silu", True)  # GELU comes from a table of halves, which would blur comparisons.
    writer.add_string("clip.projector_type", kind)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for name, value in numbers.items():
        writer.add_uint32(f"clip.vision.{name}", value)
    for name in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{name}", [0.5] * 3)
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float32))
    tiny.finish(writer)
    return path


def _write_on_grid(path):
    """Plain attention, with M-RoPE."""
    model = tiny.Builder(path, "qwen2vl", 2, 1)
    model.writer.add_rope_dimension_sections([4, 6, 6, 0])
    for layer in range(2):
        attention = model.attention(4)
        biases = {f"attn_{name}.bias": np.zeros(len(attention[f"attn_{name}"])) for name in "qkv"}
        tensors = model.norms("attn_norm", "ffn_norm") | attention | biases | model.feed_forward(2)
        model.add(f"blk.{layer}.", tensors)
    model.finish()


KINDS = {
    "tiled": (lambda path: tiny.write_dense(path, extra_tokens=_MARKERS), "idefics3", 5),
    "M-RoPE": (_write_on_grid, "qwen2vl_merger", 1),
    "M-RoPE hybrid": (tiny.write_hybrid, "qwen2vl_merger", 1),
    "non-causal": (tiny.write_sliding_window, "gemma3", 1),
}


@dataclass
class Seeing:
    """A model, with its projector beside it."""

    path: Path
    projector: Path
    tiles: int
    """Of one `picture`."""

    @classmethod
    def write(cls, name, folder):
        write_model, kind, tiles = KINDS[name]
        write_model(folder / "model.gguf")
        return cls(folder / "model.gguf", write_projector(folder / "mmproj.gguf", kind), tiles)

    def open(self, **options):
        return open_tiny(self.path, **options)

    async def fresh(self, prompt, **options):
        async with self.open(batch_size=256) as model:
            return await model.generate(prompt, **OPTIONS | options)
