import numpy as np
import pytest

from llama_actors.errors import LoadError
from llama_actors.sources import resolve
from tests.sources.checkpoints import BYTE_LEVEL, edit, edit_weights, framing, save_modules

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("family", "file", "changes", "feature"),
    [
        ("llama", "config", {"model_type": "qwen3"}, "architecture, 'qwen3'"),
        ("llama", "config", {"architectures": ["LlamaForSequenceClassification"]}, "architecture"),
        ("llama", "config", {"auto_map": {"AutoModel": "custom.Model"}}, "custom model code"),
        ("llama", "config", {"quantization_config": {"bits": 4}}, "already quantized"),
        ("llama", "config", {"hidden_act": "gelu"}, "activation, 'gelu'"),
        ("llama", "config", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope scaling, 'dynamic'"),
        ("llama", "config", {"rope_parameters": {"rope_type": "llama3"}}, "rope scaling, 'llama3'"),
        ("llama", "config", {"partial_rotary_factor": 0.5}, "partial rotary"),
        ("llama", "config", {"model_type": "mistral", "sliding_window": 16}, "sliding-window"),
        ("llama", "config", {"eos_token_id": [2, 3, 4]}, "4 end-of-generation tokens"),
        ("llama", "tokenizer", {"normalizer": {"type": "NFC"}}, "normalizer, NFC"),
        ("llama", "tokenizer", {"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer, Whitespace"),
        ("llama", "tokenizer", {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, "pre-tokenizer"),
        (
            "llama",
            "tokenizer",
            {"post_processor": framing("<s>", "<stop>", "A")},
            "tokenizer's post-processor",
        ),
        ("llama", "tokenizer", {"model": {"vocab": {}, "byte_fallback": True}}, "SentencePiece"),
        ("llama", "tokenizer", {"model": {"vocab": {}, "type": "WordLevel"}}, "tokenizer, 'WordLevel'"),
        ("llama", "tokenizer", {"model": {"vocab": {}, "type": "BPE"}}, "BPE tokenizer without merges"),
        (
            "llama",
            "tokenizer",
            {"added_tokens": [{"id": 0, "content": "<s>", "rstrip": True}]},
            "token '<s>'",
        ),
        ("llama", "tokenizer", {"added_tokens": [{"id": 0, "content": "a"}]}, "two tokens that are both 'a'"),
        ("bert", "config", {"architectures": ["BertForTokenClassification"]}, "architecture"),
        ("bert", "config", {"hidden_act": "relu"}, "activation"),
        ("bert", "config", {"position_embedding_type": "relative_key"}, "position embeddings"),
        ("bert", "tokenizer", {"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, "tokenizer, Unigram"),
        ("bert", "tokenizer_config", {"tokenize_chinese_chars": False}, "normalizer"),
        (
            "bert",
            "config_sentence_transformers",
            {"prompts": {"q": "Q: "}, "default_prompt_name": "q"},
            "default prompt",
        ),
    ],
)
def test_settings_without_an_exact_counterpart_are_refused(family, file, changes, feature, request):
    folder = request.getfixturevalue(family)
    edit(folder / f"{file}.json", **changes)
    with pytest.raises(LoadError, match=f"because of its {feature}.*use a GGUF version"):
        resolve(folder)


@pytest.mark.parametrize(
    ("modules", "pooling", "feature"),
    [
        (["Pooling", "Dense"], {"pooling_mode": "mean"}, "Dense"),
        (["Pooling"], {"pooling_mode_max_tokens": True}, "max_tokens"),
        (["Pooling"], {"pooling_mode": ["cls", "mean"]}, r"cls \+ mean"),
        (["Pooling"], {"pooling_mode": "mean", "include_prompt": False}, "leaves out the prompt"),
    ],
)
def test_pooling_that_llama_cpp_lacks_is_refused(modules, pooling, feature, bert):
    save_modules(bert, *modules, **pooling)
    with pytest.raises(LoadError, match=feature):
        resolve(bert)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.0.q_norm.weight": np.ones(8, np.float32)}, "unknown tensor model.layers.0.q_norm"),
        ({UP: None}, f"lacks the tensor {UP}"),
        ({UP: np.ones((48, 32), np.int8)}, "I8 tensor"),
        ({UP: np.ones((64, 32), np.float32)}, r"shape \(64, 32\), where config.json implies \(48, 32\)"),
        ({UP: np.full((48, 32), np.nan, np.float32)}, "NaN"),
        ({UP: np.full((48, 32), 1e6, np.float32)}, "too large for F16"),
    ],
)
def test_weights_that_do_not_fit_are_named(changes, message, llama):
    edit_weights(llama, changes)
    with pytest.raises(LoadError, match=message):
        resolve(llama, quantization="F16")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:-9], "truncated"),
        ("model.safetensors", lambda content: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        ("tokenizer.json", lambda content: b"", "empty"),
        ("config.json", lambda content: b"[" * 100_000, "not valid"),
        ("config.json", lambda content: content[:-9], "not valid.*line"),
        ("config.json", lambda content: content.replace(b": 32", b": 0"), "not valid.*hidden_size"),
    ],
)
def test_a_damaged_file_is_named(name, damage, message, llama):
    (llama / name).write_bytes(damage((llama / name).read_bytes()))
    with pytest.raises(LoadError, match=f"{name} is .*{message}"):
        resolve(llama)


@pytest.mark.parametrize(
    ("content", "message"), [("", "empty"), ("version https://git-lfs.github.com/spec/v1\n", "LFS pointer")]
)
def test_a_template_file_that_was_not_really_copied_is_named(content, message, llama):
    (llama / "chat_template.jinja").write_text(content)
    with pytest.raises(LoadError, match=f"chat_template.jinja is .*{message}"):
        resolve(llama)


def test_a_missing_tokenizer_is_named(llama):
    (llama / "tokenizer.json").unlink()
    with pytest.raises(LoadError, match=r"has no tokenizer\.json"):
        resolve(llama)


def test_a_type_that_needs_llama_quantize_lists_those_that_do_not(llama):
    with pytest.raises(LoadError, match=r"converts to F32, .*Q8_0.* but not to Q4_K_M"):
        resolve(llama, quantization="Q4_K_M")
