import ml_dtypes
import numpy as np
import pytest
from gguf import PoolingType, TokenType
from safetensors.numpy import load_file, save_file

from llama_actors.sources import resolve
from llama_actors.sources.conversion import plan
from tests.sources.checkpoints import (
    BYTE_LEVEL,
    TEMPLATE,
    Contents,
    edit,
    edit_weights,
    framing,
    save_bert,
    save_modules,
)


def convert(folder, quantization=None):
    return Contents(resolve(folder, quantization=quantization))


@pytest.mark.parametrize(
    ("quantization", "error"),
    {
        "F32": 0,
        "F16": 1e-3,
        "BF16": 4e-3,
        "Q8_0": 0.01,
        "Q5_1": 0.04,
        "Q5_0": 0.07,
        "Q4_1": 0.07,
        "Q4_0": 0.13,
    }.items(),
)
def test_weights_survive_within_the_precision_of_their_type(quantization, error, llama):
    stored = load_file(llama / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    model = convert(llama, quantization)
    assert model.types["blk.0.ffn_up.weight"] == quantization
    assert abs(model.tensors["blk.0.ffn_up.weight"] - stored).max() <= error


def test_norms_embeddings_and_odd_rows_keep_more_precision(llama):
    types = convert(llama, "Q4_0").types
    assert [types[f"{name}.weight"] for name in ["output_norm", "token_embd", "blk.0.ffn_down"]] == [
        "F32",
        "Q8_0",
        "F16",
    ]


def test_vanishing_weights_quantize_to_zero(llama):
    edit_weights(llama, {"model.embed_tokens.weight": np.full((16, 32), 1e-38, np.float32)})
    assert not convert(llama).tensors["token_embd.weight"].any()


def test_rotary_halves_are_interleaved_in_each_head_across_chunks(llama, monkeypatch):
    monkeypatch.setattr(plan, "_CHUNK_VALUES", 100)
    rows = np.arange(16).repeat(32).reshape(16, 32).astype(ml_dtypes.bfloat16)
    edit_weights(llama, {f"model.layers.0.self_attn.{name}_proj.weight": rows for name in "kv"})
    tensors = convert(llama, "F32").tensors
    assert tensors["blk.0.attn_k.weight"][:, 0].tolist() == [
        0,
        4,
        1,
        5,
        2,
        6,
        3,
        7,
        8,
        12,
        9,
        13,
        10,
        14,
        11,
        15,
    ]
    assert tensors["blk.0.attn_v.weight"][:, 0].tolist() == list(range(16))


def test_shards_give_the_same_file(llama):
    whole = resolve(llama).read_bytes()
    weights = load_file(llama / "model.safetensors")
    (llama / "model.safetensors").unlink()
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, llama / shard)
    edit(llama / "model.safetensors.index.json", weight_map=shards)
    assert resolve(llama).read_bytes() == whole


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_on_windows_give_the_same_file(encoding, llama):
    plain = resolve(llama).read_bytes()
    for path in llama.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    (llama / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    assert resolve(llama).read_bytes() == plain


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama_3_scaling_keeps_fast_pairs_slows_slow_ones_and_blends_between(key, llama):
    rope = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 128}
    edit(llama / "config.json", **{key: {"rope_type": "llama3", **rope}})
    assert convert(llama).tensors["rope_freqs.weight"] == pytest.approx([1, 2.3392, 8, 8], abs=1e-3)


def test_linear_scaling_is_recorded(llama):
    edit(llama / "config.json", rope_scaling={"type": "linear", "factor": 4})
    assert convert(llama).under("llama.rope.scaling.") == {"type": "linear", "factor": 4}


def test_tokens_keep_their_kinds_and_the_table_is_padded(llama):
    tokenizer = convert(llama).under("tokenizer.ggml.")
    assert tokenizer["tokens"][5:11] == ["<|im_end|>", "a", "b", "ab", "<tool_call>", "[PAD10]"]
    kinds = [TokenType(kind).name for kind in tokenizer["token_type"][5:11]]
    assert kinds == ["CONTROL", "NORMAL", "NORMAL", "NORMAL", "USER_DEFINED", "UNUSED"]
    assert (tokenizer["merges"], tokenizer["pre"], tokenizer["add_bos_token"]) == (["a b"], "gpt-2", False)


def test_llama_3s_tokenizer_is_recognized(llama):
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    edit(
        llama / "tokenizer.json",
        model={"vocab": {"a": 6, "b": 7, "ab": 8}, "merges": ["a b"], "ignore_merges": True},
        pre_tokenizer={"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]},
        post_processor={"type": "Sequence", "processors": [BYTE_LEVEL, framing("<s>", "A")]},
    )
    tokenizer = convert(llama).under("tokenizer.ggml.")
    assert (tokenizer["pre"], tokenizer["add_bos_token"], tokenizer["bos_token_id"]) == ("llama-bpe", True, 0)


def test_endings_and_sampling_defaults_carry_over(llama):
    edit(llama / "generation_config.json", eos_token_id=[5, 2, 3], temperature=0.5, top_k=20, top_p=0.75)
    model = convert(llama)
    assert [model.metadata[f"tokenizer.ggml.{name}_token_id"] for name in ["eos", "eot", "eom"]] == [1, 2, 3]
    assert model.under("general.sampling.") == {"temp": 0.5, "top_k": 20, "top_p": 0.75}


def test_a_model_that_does_not_sample_is_greedy(llama):
    edit(llama / "generation_config.json", do_sample=False, temperature=0.5)
    assert convert(llama).under("general.sampling.") == {"temp": 0}


def test_named_templates_carry_over_and_a_template_file_wins(llama):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    edit(llama / "tokenizer_config.json", chat_template=named)
    assert convert(llama).under("tokenizer.chat_template") == {
        "": "plain",
        ".tool_use": "tools",
        "s": ["tool_use"],
    }
    (llama / "chat_template.jinja").write_text("file")
    assert convert(llama).under("tokenizer.chat_template") == {"": "file"}


def test_bert_is_a_mean_pooled_f16_encoder_by_default(bert):
    model = convert(bert)
    assert model.metadata["bert.pooling_type"] == PoolingType.MEAN
    assert model.metadata["bert.attention.causal"] is False
    assert model.metadata["tokenizer.ggml.tokens"][:5] == ["[UNK]", "[CLS]", "[SEP]", "▁play", "ing"]
    assert (model.types["blk.0.attn_q.weight"], model.types["position_embd.weight"]) == ("F16", "F32")
    assert "cls.weight" not in model.types


@pytest.mark.parametrize(
    "pooling", [{"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, {"pooling_mode": "cls"}]
)
def test_sentence_transformers_settings_carry_over(pooling, bert):
    save_modules(bert, "Pooling", "Normalize", **pooling)
    edit(bert / "sentence_bert_config.json", max_seq_length=48)
    model = convert(bert)
    assert model.metadata["bert.pooling_type"] == PoolingType.CLS
    assert model.under("sentence_transformers.") == {"normalize": True, "max_seq_length": 48}


@pytest.mark.parametrize("lowercase", [True, False])
def test_accents_are_stripped_only_by_an_uncased_tokenizer(lowercase, bert):
    edit(bert / "tokenizer_config.json", do_lower_case=lowercase)
    assert convert(bert).under("tokenizer.ggml.normalizer.") == {
        "lowercase": lowercase,
        "strip_accents": lowercase,
    }


def test_a_cross_encoder_keeps_its_head_and_ranks(tmp_path, cache):
    folder = save_bert(tmp_path / "ranker", classifier=True)
    stored, model = load_file(folder / "model.safetensors"), convert(folder)
    assert model.metadata["bert.pooling_type"] == PoolingType.RANK
    assert model.metadata["bert.classifier.output_labels"] == ["relevance"]
    assert np.array_equal(model.tensors["cls.weight"], stored["bert.pooler.dense.weight"])
    assert np.array_equal(model.tensors["cls.output.weight"], stored["classifier.weight"])


def test_a_cross_encoders_tokens_have_twins_in_the_second_segment(tmp_path, cache):
    folder = save_bert(tmp_path / "ranker", classifier=True)
    words = load_file(folder / "model.safetensors")["bert.embeddings.word_embeddings.weight"]
    model = convert(folder, "F32")
    offset = model.metadata["llama_actors.second_segment_offset"]
    first, second = model.tensors["token_types.weight"]
    embedded = model.tensors["token_embd.weight"] + first
    assert len(model.metadata["tokenizer.ggml.tokens"]) == len(embedded)
    assert embedded[:offset] == pytest.approx(words + first, abs=1e-6)
    assert embedded[offset:] == pytest.approx(words + second, abs=1e-6)
