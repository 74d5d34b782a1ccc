"""Llama, and the models that share its architecture: their tensors, tokenizer and generation settings."""

import math
from pathlib import Path
from typing import Annotated

import gguf
import msgspec
import numpy as np

from llama_actors.errors import LoadError
from llama_actors.sources.checkpoint import Checkpoint
from llama_actors.sources.conversion.plan import BaseConfig, Plan, Positive, Size, Tensor, layer
from llama_actors.sources.conversion.vocabulary import Step, Vocabulary, steps, summary
from llama_actors.sources.files import read_start

_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# By how words are split, and whether a word that is a token skips the merges.
_BUILT_IN = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_LLAMA_3_WORDS, "bytes"), True): "llama-bpe",
    ((_LLAMA_3_WORDS, "bytes"), False): "dbrx",
    ((_LLAMA_3_WORDS.replace("{1,3}", ""), "bytes"), False): "qwen2",
}


# A GGUF file can mark three tokens as ending generation. llama.cpp knows these ones by their text.
_KNOWN_ENDINGS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
)

_Number = Annotated[float, msgspec.Meta(ge=0, lt=1e38)]


class _Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str = "default"  # the older spelling
    rope_theta: Positive | None = None
    partial_rotary_factor: float = 1.0
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Size | None = None


class Config(BaseConfig, kw_only=True):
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


class _Generation(msgspec.Struct):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: _Number | None = None
    top_k: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = None
    top_p: _Number | None = None
    min_p: _Number | None = None
    repetition_penalty: _Number | None = None
    suppress_tokens: list[int] | None = None


def describe(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.read("config.json", Config)
    for architecture in config.architectures or []:
        if architecture.lower() not in ("llamaforcausallm", "mistralforcausallm"):
            raise checkpoint.refusal(f"architecture, {architecture}")
    return describe_decoder(checkpoint, config, prefix="model")


def describe_decoder(
    checkpoint: Checkpoint, config: Config, *, prefix: str, template: str | None = None
) -> Plan:
    """The decoder whose tensors are under `prefix`. `template` takes the place of tokenizer_config.json's."""
    _check(checkpoint, config)
    writer = config.start_metadata("llama", checkpoint)
    writer.add_vocab_size(config.vocab_size)
    writer.add_head_count_kv(config.key_value_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    plan = Plan(writer, _tensors(config, prefix), unused=r".*\.rotary_emb\.inv_freq")
    _add_rope(plan, checkpoint, config)
    vocabulary = Vocabulary(checkpoint, config.vocab_size)
    vocabulary.settings.chat_template = template or vocabulary.settings.chat_template
    _add_bpe(writer, vocabulary)
    _add_generation_settings(writer, vocabulary)
    return plan


def _check(checkpoint: Checkpoint, config: Config) -> None:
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


def _tensors(config: Config, prefix: str) -> dict[str, Tensor]:
    width, inner, head = config.hidden_size, config.intermediate_size, config.head_size
    queries, keys = config.num_attention_heads * head, config.key_value_heads * head
    table = (config.vocab_size, width)
    tensors = {f"{prefix}.embed_tokens.weight": Tensor("token_embd.weight", table, "high")}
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
                f"{prefix}.layers.{index}.{source}", f"blk.{index}.{target}", shape, bias=bias, rotary=rotary
            )
    tensors[f"{prefix}.norm.weight"] = Tensor("output_norm.weight", (width,))
    tensors["lm_head.weight"] = Tensor("output.weight", table, "high", optional=config.tie_word_embeddings)
    return tensors


def _add_rope(plan: Plan, checkpoint: Checkpoint, config: Config) -> None:
    rope, writer = config.rope, plan.writer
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
            plan.computed["rope_freqs.weight"] = (1 / speeds).astype(np.float32)
        case _:
            raise checkpoint.refusal(
                f"rope scaling, {kind!r} (linear and llama3 convert, if fully specified)"
            )


def _add_bpe(writer: gguf.GGUFWriter, vocabulary: Vocabulary) -> None:
    """A GGUF file does not describe how text is split into words; it names one of the splitters built
    into llama.cpp. So the description in tokenizer.json must be one that a built-in reproduces."""
    tokenizer, refusal = vocabulary.tokenizer, vocabulary.checkpoint.refusal
    model = tokenizer.model
    if model.byte_fallback:
        raise refusal("SentencePiece tokenizer")
    if model.type not in ("BPE", None):
        raise refusal(f"tokenizer, {model.type!r} (byte-level BPE converts)")
    if not model.merges:
        raise refusal("BPE tokenizer without merges")
    if model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
        raise refusal("BPE dropout or word affixes")
    if steps(tokenizer.normalizer):
        raise refusal(f"normalizer, {summary(tokenizer.normalizer)}")
    splits = tuple(_split(step) for step in steps(tokenizer.pre_tokenizer))
    built_in = _BUILT_IN.get((splits, model.ignore_merges))
    if built_in is None or vocabulary.settings.add_prefix_space:
        raise refusal(f"pre-tokenizer, {summary(tokenizer.pre_tokenizer)}")

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(built_in)
    vocabulary.add_tokens(writer)
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in model.merges])
    # Some built-ins would otherwise drop the space before punctuation when they detokenize.
    writer.add_bool("tokenizer.ggml.clean_spaces", False)


def _split(step: Step) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(words)}, "behavior": "Isolated", "invert": False}:
            return words
        case _:
            return "unknown"


def _add_generation_settings(writer: gguf.GGUFWriter, vocabulary: Vocabulary) -> None:
    """How the model is prompted, sampled and stopped."""
    config = vocabulary.checkpoint.read("config.json", _Generation)
    generation = vocabulary.checkpoint.read("generation_config.json", _Generation, config)
    endings = _endings(vocabulary, generation, config)
    for add, ending in zip(
        [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id], endings, strict=False
    ):
        add(ending)
    _add_frame(writer, vocabulary, config, eos=endings[0])
    _add_sampling(writer, generation)
    if suppressed := [id_ for id_ in generation.suppress_tokens or [] if id_ in vocabulary.texts]:
        writer.add_array("tokenizer.ggml.suppress_tokens", suppressed)
    if templates := _chat_templates(vocabulary):
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])


def _endings(vocabulary: Vocabulary, *configs: _Generation) -> list[int]:
    """The tokens to mark. The tokenizer's own comes first, since templates call it `eos_token`."""
    named = [vocabulary.id_for("eos_token")]
    for config in configs:
        named += config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    endings = list(dict.fromkeys(id_ for id_ in named if id_ is not None and id_ in vocabulary.texts))
    if not endings:
        raise LoadError(
            f"{vocabulary.checkpoint.name} names no token that ends generation; "
            "set eos_token in its tokenizer_config.json"
        )
    endings[1:] = [id_ for id_ in endings[1:] if vocabulary.texts[id_] not in _KNOWN_ENDINGS]
    if len(endings) > 3:
        raise vocabulary.checkpoint.refusal(f"{len(endings)} end-of-generation tokens, where GGUF holds 3")
    return endings


def _add_frame(writer: gguf.GGUFWriter, vocabulary: Vocabulary, config: _Generation, eos: int) -> None:
    before, after = vocabulary.frame()
    # Without any BOS llama.cpp would assume token 11, which is ordinary text.
    candidates = [vocabulary.id_for("bos_token"), *before, config.bos_token_id, eos]
    bos = next(id_ for id_ in candidates if id_ is not None and id_ in vocabulary.texts)
    if before not in ([], [bos]) or after not in ([], [eos]):
        raise vocabulary.checkpoint.refusal("tokenizer's post-processor, which adds more than BOS and EOS")
    writer.add_bos_token_id(bos)
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(bool(after))


def _add_sampling(writer: gguf.GGUFWriter, generation: _Generation) -> None:
    if generation.top_k is not None:
        writer.add_sampling_top_k(max(generation.top_k, 0))
    for add, value in [
        (writer.add_sampling_temp, 0.0 if generation.do_sample is False else generation.temperature),
        (writer.add_sampling_top_p, generation.top_p),
        (writer.add_sampling_min_p, generation.min_p),
        (writer.add_sampling_penalty_repeat, generation.repetition_penalty),
    ]:
        if value is not None:
            add(value)


def _chat_templates(vocabulary: Vocabulary) -> dict[str, str]:
    """By name. As in transformers, template files win over tokenizer_config.json."""
    folder = vocabulary.checkpoint.folder
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: _read_template(path) for name, path in files.items()}
    configured = vocabulary.settings.chat_template
    if isinstance(configured, str):
        return {"default": configured}
    return {named.name: named.template for named in configured or []}


def _read_template(path: Path) -> str:
    read_start(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 ({error}); save it as UTF-8") from error
