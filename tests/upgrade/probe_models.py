"""Writes the models that the probes of llama.cpp's defects run on.

Usage: python -m tests.upgrade.probe_models FOLDER
"""

import sys
from pathlib import Path

import gguf
import numpy as np

from tests.support import tiny

WIDTH = 32
MARKS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
LETTERS = "가고나\u1100\u1102\u1161\u1169कन\u093e\u093f"  # Hangul is there both whole and decomposed.


def write_bert(path, *, other_segment=None, strip_accents=True):
    tokens = [*MARKS, *LETTERS, *(f"▁{letter}" for letter in LETTERS)]
    writer = gguf.GGUFWriter(path, "bert")
    sizes = {"context_length": 32, "embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 1}
    for key, value in (sizes | {"attention.head_count": 1}).items():
        writer.add_uint32(f"bert.{key}", value)
    for number, name in enumerate(["padding", "unknown", "bos", "seperator", "mask"]):
        writer.add_uint32(f"tokenizer.ggml.{name}_token_id", number)
    writer.add_bool("tokenizer.ggml.normalizer.strip_accents", strip_accents)
    writer.add_token_list(tokens)
    writer.add_token_type_count(2)
    writer.add_tokenizer_model("bert")
    writer.add_causal_attention(False)
    writer.add_layer_norm_eps(1e-12)

    rows = {"token_embd": len(tokens), "position_embd": 32, "token_types": 2}
    rows |= {
        f"blk.0.{name}": WIDTH for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
    }
    random = np.random.default_rng(1)
    for name, count in rows.items():
        values = random.normal(scale=WIDTH**-0.5, size=(count, WIDTH)).astype(np.float32)
        if name == "token_types" and other_segment is not None:
            values[other_segment] *= -1
        writer.add_tensor(f"{name}.weight", values)
    for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
        writer.add_tensor(f"{name}.bias", np.zeros(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_all(folder):
    folder.mkdir(parents=True, exist_ok=True)
    tiny.write_hybrid(folder / "hybrid.gguf")
    for name in ("gpt-4o", "tekken", "deepseek-v3"):
        tiny.write_dense(folder / f"{name}.gguf", metadata={"tokenizer.ggml.pre": name})
    write_bert(folder / "bert.gguf")
    write_bert(folder / "bert-other-first-segment.gguf", other_segment=0)
    write_bert(folder / "bert-other-second-segment.gguf", other_segment=1)


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
