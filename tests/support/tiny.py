"""Tiny models with random weights, which run llama.cpp's real graphs for each kind of memory.

Their text is gibberish, but it is exact: everything is F32, and the likeliest token leads by a wide
margin. The vocabulary is ChatML's markers, the 256 bytes and some invented words. Those words stand on
rings, and the output layer favours the next word on a ring. The layers in between push a model off
its ring now and then, for reasons that depend on the whole context, so stale or missing state shows
in the text. The MTP head keeps to the ring, and finds its place there from the trunk's hidden row alone.
"""

import itertools
from pathlib import Path

import gguf
import numpy as np

WIDTH, FEED_FORWARD, HEAD, HEADS, KV_HEADS = 128, 192, 32, 4, 2
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
USER_DEFINED = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
WORDS = [" " + "".join(pair) for pair in itertools.product(SYLLABLES[::2], SYLLABLES[1::2])][:1024]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def words(count, seed=0):
    """A text of exactly this many tokens."""
    return "".join(np.random.default_rng(seed).choice(WORDS, count))


def byte_alphabet():
    """GPT-2's printable stand-ins for the 256 bytes."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = itertools.count(256)
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


def byte_token(byte):
    return len(CONTROL) + byte


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Builder:
    def __init__(
        self,
        path,
        architecture,
        layers,
        seed,
        *,
        width=WIDTH,
        extra_tokens=(),
        add_bos=False,
        template=CHATML,
        kv_heads=KV_HEADS,
        tables=("token_embd", "output"),
    ):
        self.architecture, self.width = architecture, width
        self.random = np.random.default_rng(seed)
        self.writer = gguf.GGUFWriter(path, architecture)
        self.numbers(
            block_count=layers, context_length=8192, embedding_length=width, feed_forward_length=FEED_FORWARD
        )
        self.numbers(
            "attention.", head_count=HEADS, head_count_kv=kv_heads, key_length=HEAD, value_length=HEAD
        )
        self.writer.add_layer_norm_rms_eps(1e-6)
        if template:
            self.writer.add_chat_template(template)
        self.tables = self._add_vocabulary(extra_tokens, add_bos)
        self.add("", {name: self.tables[name] for name in tables} | self.norms("output_norm"))

    def numbers(self, prefix="", **values):
        for key, value in values.items():
            self.writer.add_uint32(f"{self.architecture}.{prefix}{key}", value)

    def matrix(self, rows, columns, gain=1.0):
        return self.random.normal(scale=gain / columns**0.5, size=(rows, columns))

    def add(self, prefix, tensors):
        for name, values in tensors.items():
            suffix = "" if name == "ssm_a" or name.endswith(".bias") else ".weight"
            self.writer.add_tensor(prefix + name + suffix, np.ascontiguousarray(values, np.float32))

    def norms(self, *names, size=None):
        return {name: np.ones(size or self.width) for name in names}

    def feed_forward(self, gain):
        up = {name: self.matrix(FEED_FORWARD, self.width) for name in ("ffn_gate", "ffn_up")}
        return up | {"ffn_down": self.matrix(self.width, FEED_FORWARD, gain)}

    def attention(self, gain, *, gated=False):
        return {
            "attn_q": self.matrix(HEAD * HEADS * (1 + gated), self.width, 2),
            "attn_k": self.matrix(HEAD * KV_HEADS, self.width),
            "attn_v": self.matrix(HEAD * KV_HEADS, self.width),
            "attn_output": self.matrix(self.width, HEAD * HEADS, gain),
        }

    def finish(self):
        finish(self.writer)

    def _add_vocabulary(self, extra_tokens, add_bos):
        alphabet = byte_alphabet()
        spelled = [word.replace(" ", alphabet[32]) for word in WORDS]
        stems = sorted(
            {word[:length] for word in spelled for length in (2, 3, 4)}, key=lambda stem: (len(stem), stem)
        )
        tokens = [*CONTROL, *alphabet, *USER_DEFINED, *stems, *spelled, *extra_tokens]
        kinds = dict.fromkeys(CONTROL, gguf.TokenType.CONTROL) | dict.fromkeys(
            USER_DEFINED, gguf.TokenType.USER_DEFINED
        )
        kinds |= {token: gguf.TokenType.UNUSED for token in extra_tokens if token.startswith("[PAD")}
        self.writer.add_tokenizer_model("gpt2")
        self.writer.add_tokenizer_pre("gpt-2")
        self.writer.add_token_list(tokens)
        self.writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in tokens])
        self.writer.add_token_merges([f"{token[:-1]} {token[-1]}" for token in [*stems, *spelled]])
        self.writer.add_bos_token_id(0)
        self.writer.add_eos_token_id(2)
        self.writer.add_add_bos_token(add_bos)

        embeddings = self.random.normal(size=(len(tokens), self.width))
        output = np.zeros_like(embeddings)
        first_word = tokens.index(spelled[0])
        for ring in first_word + self.random.permutation(len(WORDS)).reshape(-1, self.width):
            for place, token in enumerate(ring):
                embeddings[token] = np.roll(embeddings[ring[0]], place)
            output[ring] = np.roll(embeddings[ring], -1, axis=1) / 4
        return {"token_embd": embeddings, "output": output}


def write_dense(path: Path, seed=1, *, metadata=None, pooling_type=None, **options):
    model = Builder(path, "llama", 2, seed, **options)
    if pooling_type is not None:
        model.numbers(pooling_type=pooling_type)
    for key, value in (metadata or {}).items():
        model.writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for layer in range(2):
        model.add(
            f"blk.{layer}.", model.norms("attn_norm", "ffn_norm") | model.attention(4) | model.feed_forward(2)
        )
    model.finish()
    return path


def write_sliding_window(path: Path, seed=1):
    """Five layers that see the last 32 tokens, then one that sees all."""
    model = Builder(path, "gemma3", 6, seed)
    model.numbers("attention.", sliding_window=32)
    for layer in range(6):
        loud = {name: np.full(WIDTH, 9.0) for name in ("post_attention_norm", "post_ffw_norm")}
        norms = (
            model.norms("attn_norm", "ffn_norm") | model.norms("attn_q_norm", "attn_k_norm", size=HEAD) | loud
        )
        model.add(f"blk.{layer}.", norms | model.attention(1) | model.feed_forward(1))
    model.finish()
    return path


def write_hybrid(
    path: Path, seed=1, *, trunk=True, head=True, hidden_gain=1, architecture="qwen35", **options
):
    """Three recurrent layers, one of attention, and an MTP head."""
    state, key_heads, value_heads = 32, 2, 4
    channels, inner = state * (2 * key_heads + value_heads), state * value_heads
    model = Builder(path, architecture, 5, seed, **options)
    width = model.width
    model.numbers(nextn_predict_layers=1, full_attention_interval=4)
    model.numbers("rope.", dimension_count=16)
    model.numbers(
        "ssm.",
        conv_kernel=4,
        state_size=state,
        group_count=key_heads,
        time_step_rank=value_heads,
        inner_size=inner,
    )
    model.writer.add_rope_dimension_sections([3, 3, 2, 0])

    def recurrent():
        rows = {"attn_qkv": channels, "attn_gate": inner, "ssm_alpha": value_heads, "ssm_beta": value_heads}
        return {name: model.matrix(count, width) for name, count in rows.items()} | {
            "ssm_conv1d": model.matrix(channels, 4),
            "ssm_out": model.matrix(width, inner, 2),
            "ssm_norm": np.ones(state),
            "ssm_a": np.full(value_heads, -0.01),
            "ssm_dt.bias": np.zeros(value_heads),
        }

    def attention(gain):
        return model.attention(gain, gated=True) | model.norms("attn_q_norm", "attn_k_norm", size=HEAD)

    norms = model.norms("attn_norm", "post_attention_norm")
    for layer in range(4):
        tensors = norms | model.feed_forward(1) | (recurrent() if layer < 3 else attention(2))
        model.add(f"blk.{layer}.", tensors if trunk else {})
    # The hidden row points at the token that was sampled from it, so moved on one place, at the next.
    mixer = {
        "nextn.eh_proj": np.hstack(
            [np.zeros((width, width)), hidden_gain * np.roll(np.eye(width), 1, axis=0)]
        )
    }
    nextn = mixer | model.norms("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    model.add("blk.4.", norms | model.feed_forward(0.05) | attention(0.1) | nextn if head else {})
    model.finish()
    return path


def write_adapter(path: Path, seed=1, scale=0.4):
    """A LoRA for `write_dense`."""
    random = np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for name, shape in {"lora_a": (4, FEED_FORWARD), "lora_b": (WIDTH, 4)}.items():
        writer.add_tensor(
            f"blk.0.ffn_down.weight.{name}", (scale * random.normal(size=shape)).astype(np.float32)
        )
    finish(writer)
    return path
