"""Llama, and the models that share its architecture."""

import math

import gguf
import msgspec
import numpy as np

from llama_actors.sources.checkpoint import Checkpoint
from llama_actors.sources.conversion.blueprint import (
    BaseConfig,
    Blueprint,
    Positive,
    Size,
    Tensor,
    layer,
    start_metadata,
)
from llama_actors.sources.conversion.bpe import add_bpe
from llama_actors.sources.conversion.generation import add_generation_settings
from llama_actors.sources.conversion.vocabulary import Vocabulary


class _Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str = "default"  # the older spelling
    rope_theta: Positive | None = None
    partial_rotary_factor: float = 1.0
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Size | None = None


class _Config(BaseConfig, kw_only=True):
    """The defaults are those of transformers."""

    model_type: str
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    sliding_window: int | None = 4096  # read by Mistral only
    partial_rotary_factor: float | None = None
    rope_interleaved: bool = False
    rope_theta: Positive = 10_000.0
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None  # transformers 5's spelling

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def rope(self) -> _Rope:
        return self.rope_scaling or self.rope_parameters or _Rope()


def describe(checkpoint: Checkpoint) -> Blueprint:
    config = checkpoint.read("config.json", _Config)
    _check(checkpoint, config)
    writer = start_metadata("llama", checkpoint.name, config)
    writer.add_vocab_size(config.vocab_size)
    writer.add_head_count_kv(config.key_value_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    blueprint = Blueprint(writer, _tensors(config), unused=r".*\.rotary_emb\.inv_freq")
    _add_rope(blueprint, checkpoint, config)
    vocabulary = Vocabulary(checkpoint, config.vocab_size)
    add_bpe(writer, vocabulary)
    add_generation_settings(writer, vocabulary)
    return blueprint


def _check(checkpoint: Checkpoint, config: _Config) -> None:
    for architecture in config.architectures or []:
        if architecture.lower() not in ("llamaforcausallm", "mistralforcausallm"):
            raise checkpoint.refusal(f"architecture, {architecture}")
    if (checkpoint.folder / "modules.json").exists():
        raise checkpoint.refusal("sentence-transformers modules on a decoder")
    if config.hidden_act not in ("silu", "swish"):
        raise checkpoint.refusal(f"activation, {config.hidden_act!r}")
    if config.model_type == "mistral" and 0 < (config.sliding_window or 0) < config.max_position_embeddings:
        raise checkpoint.refusal("sliding-window attention")
    if config.partial_rotary_factor not in (None, 1) or config.rope.partial_rotary_factor != 1:
        raise checkpoint.refusal("partial rotary embedding")
    if config.rope_interleaved:
        raise checkpoint.refusal("interleaved rotary embedding")
    if not config.head_size or config.head_size % 2 or config.num_attention_heads % config.key_value_heads:
        raise checkpoint.refusal("uneven attention heads")


def _tensors(config: _Config) -> dict[str, Tensor]:
    width, inner, head = config.hidden_size, config.intermediate_size, config.head_size
    queries, keys = config.num_attention_heads * head, config.key_value_heads * head
    table = (config.vocab_size, width)
    tensors = {"model.embed_tokens.weight": Tensor("token_embd.weight", table, "high")}
    for index in range(config.num_hidden_layers):
        for source, target, shape, bias, rotary in [
            ("input_layernorm", "attn_norm", (width,), False, None),
            ("self_attn.q_proj", "attn_q", (queries, width), config.attention_bias, head),
            ("self_attn.k_proj", "attn_k", (keys, width), config.attention_bias, head),
            ("self_attn.v_proj", "attn_v", (keys, width), config.attention_bias, None),
            ("self_attn.o_proj", "attn_output", (width, queries), config.attention_bias, None),
            ("post_attention_layernorm", "ffn_norm", (width,), False, None),
            ("mlp.gate_proj", "ffn_gate", (inner, width), config.mlp_bias, None),
            ("mlp.up_proj", "ffn_up", (inner, width), config.mlp_bias, None),
            ("mlp.down_proj", "ffn_down", (width, inner), config.mlp_bias, None),
        ]:
            tensors |= layer(
                f"model.layers.{index}.{source}", f"blk.{index}.{target}", shape, bias=bias, rotary=rotary
            )
    tensors["model.norm.weight"] = Tensor("output_norm.weight", (width,))
    tensors["lm_head.weight"] = Tensor("output.weight", table, "high", optional=config.tie_word_embeddings)
    return tensors


def _add_rope(blueprint: Blueprint, checkpoint: Checkpoint, config: _Config) -> None:
    rope, writer = config.rope, blueprint.writer
    base = rope.rope_theta or config.rope_theta
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(base)
    match kind := rope.rope_type or rope.type, rope:
        case "default", _:
            pass
        case "linear", _Rope(factor=float(factor)):
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(factor)
        case "llama3", _Rope(
            factor=float(factor),
            low_freq_factor=float(low),
            high_freq_factor=float(high),
            original_max_position_embeddings=int(trained_length),
        ) if low < high:
            # Pairs that turn fewer than `low` times over the trained length are slowed by `factor`,
            # those that turn more than `high` times are kept, and speeds between are blended.
            frequencies = base ** -(np.arange(0, config.head_size, 2) / config.head_size)
            turns = trained_length * frequencies / math.tau
            speeds = np.interp(turns, [low, high], [1 / factor, 1])
            blueprint.computed["rope_freqs.weight"] = (1 / speeds).astype(np.float32)
        case _:
            raise checkpoint.refusal(
                f"rope scaling, {kind!r} (linear and llama3 convert, if fully specified)"
            )
