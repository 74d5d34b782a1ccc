"""A tiny BERT with random weights."""

import anyio
import gguf
import numpy as np

from tests.embeddings.faults import TOKENS
from tests.support import tiny

WIDTH, POSITIONS = 32, 512
MARKS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [*TOKENS, "[", "]", "sep", *(word.strip() for word in tiny.WORDS)]


def token(word):
    return len(MARKS) + WORDS.index(word)


def mixed_texts(count, longest=60):
    lengths = np.random.default_rng(0).integers(1, longest, count)
    return [tiny.words(length, seed) for seed, length in enumerate(lengths)]


def write_encoder(path, *, classifier=False, pooling=gguf.PoolingType.MEAN):
    """The word "nan" has an embedding that lives up to it."""
    random = np.random.default_rng(1)
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(POSITIONS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_eps(1e-12)
    writer.add_token_type_count(2)
    writer.add_causal_attention(False)
    if pooling:
        writer.add_pooling_type(pooling)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([*MARKS, *(f"▁{word}" for word in WORDS)])
    writer.add_token_types([gguf.TokenType.CONTROL] * len(MARKS) + [gguf.TokenType.NORMAL] * len(WORDS))
    for number, name in enumerate(["padding", "unknown", "bos", "seperator", "mask"]):
        writer.add_uint32(f"tokenizer.ggml.{name}_token_id", number)

    tensors = {
        "token_embd.weight": random.normal(size=(len(MARKS) + len(WORDS), WIDTH)),
        "position_embd.weight": random.normal(scale=0.3, size=(POSITIONS, WIDTH)),
    }
    tensors["token_embd.weight"][token("nan")] = np.nan
    for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        tensors |= {f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}.weight"] = random.normal(scale=WIDTH**-0.5, size=(WIDTH, WIDTH))
    if classifier:
        tensors["cls.output.weight"] = random.normal(size=(1, WIDTH))
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float32))
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return path


def write_decoder(path, pooling):
    """Of Qwen3-Embedding's kind, or with rank pooling of Qwen3-Reranker's."""
    model = tiny.Builder(path, "qwen3", 1, seed=1)
    model.writer.add_pooling_type(pooling)
    model.writer.add_add_eos_token(True)
    norms = model.norms("attn_norm", "ffn_norm") | model.norms("attn_q_norm", "attn_k_norm", size=tiny.HEAD)
    model.add("blk.0.", norms | model.attention(4) | model.feed_forward(2))
    if pooling == gguf.PoolingType.RANK:
        model.writer.add_classifier_output_labels(["yes", "no"])
        model.writer.add_string("tokenizer.chat_template.rerank", "<|im_start|>{query}|{document}<|im_end|>")
        model.add("", {"cls.output": model.matrix(2, tiny.WIDTH)})
    model.finish()
    return path


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.002)
