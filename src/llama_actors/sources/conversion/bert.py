"""BERT encoders: embedding models, and cross-encoders with their classifier."""

from typing import Any

import gguf
import msgspec
from gguf import PoolingType

from llama_actors.sources.checkpoint import Checkpoint, is_settings
from llama_actors.sources.conversion.plan import BaseConfig, Plan, Positive, Size, Tensor, layer
from llama_actors.sources.conversion.vocabulary import Vocabulary, steps, summary

_ENCODERS = ("BertModel", "BertForMaskedLM", "BertForPreTraining")
_CLASSIFIER = "BertForSequenceClassification"
_MODES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class _Config(BaseConfig, kw_only=True):
    """The defaults are those of transformers."""

    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: Positive = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    is_decoder: bool = False
    id2label: dict[str, str] = msgspec.field(default_factory=dict)
    num_labels: Size = 2

    @property
    def labels(self) -> list[str]:
        """Empty for an embedding model."""
        if _CLASSIFIER not in (self.architectures or []):
            return []
        count = len(self.id2label) or self.num_labels
        return [self.id2label.get(str(index), f"LABEL_{index}") for index in range(count)]


class _SentenceConfig(msgspec.Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Prompts(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


def describe(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.read("config.json", _Config)
    _check(checkpoint, config)
    writer = config.start_metadata("bert", checkpoint)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_token_type_count(config.type_vocab_size)
    writer.add_causal_attention(False)
    _add_pooling(writer, checkpoint, config.labels)
    sentence_config = checkpoint.read("sentence_bert_config.json", _SentenceConfig, _SentenceConfig())
    if sentence_config.max_seq_length:  # llama.cpp ignores this. It is for the code that feeds it.
        writer.add_uint32("sentence_transformers.max_seq_length", sentence_config.max_seq_length)
    vocabulary = Vocabulary(checkpoint, config.vocab_size)
    # A cross-encoder tells the query from the document by segment embeddings, and llama.cpp gives
    # every token the first. So each token gets a twin with the second folded in, for documents.
    if paired := bool(config.labels) and config.type_vocab_size > 1:
        writer.add_uint32("llama_actors.second_segment_offset", config.vocab_size)
        vocabulary.size *= 2
    _add_wordpiece(writer, vocabulary, sentence_config)
    # "cls." is the pre-training head. The pooler matters only to a classifier.
    unused = r"embeddings\.(position|token_type)_ids|pooler\.dense\..*|cls\..*"
    return Plan(writer, _tensors(config, paired), unused, rename=_modern_name)


def _check(checkpoint: Checkpoint, config: _Config) -> None:
    for architecture in config.architectures or []:
        if architecture not in (*_ENCODERS, _CLASSIFIER):
            raise checkpoint.refusal(f"architecture, {architecture}")
    if config.is_decoder:
        raise checkpoint.refusal("causal attention (is_decoder)")
    if config.hidden_act not in ("gelu", "gelu_new", "gelu_pytorch_tanh"):
        raise checkpoint.refusal(f"activation, {config.hidden_act!r}")
    if config.position_embedding_type != "absolute":
        raise checkpoint.refusal(f"position embeddings, {config.position_embedding_type!r}")
    if config.hidden_size % config.num_attention_heads:
        raise checkpoint.refusal("uneven attention heads")


def _modern_name(name: str) -> str:
    return name.removeprefix("bert.").replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _tensors(config: _Config, paired: bool) -> dict[str, Tensor]:
    width, inner = config.hidden_size, config.intermediate_size
    segments = Tensor("token_types.weight", (config.type_vocab_size, width), "full")
    tensors = {
        "embeddings.word_embeddings.weight": Tensor(
            "token_embd.weight", (config.vocab_size, width), "high", segments=segments if paired else None
        ),
        "embeddings.position_embeddings.weight": Tensor(
            "position_embd.weight", (config.max_position_embeddings, width), "full"
        ),
        "embeddings.token_type_embeddings.weight": segments,
        **layer("embeddings.LayerNorm", "token_embd_norm", (width,), bias=True),
    }
    for index in range(config.num_hidden_layers):
        for source, target, shape in [
            ("attention.self.query", "attn_q", (width, width)),
            ("attention.self.key", "attn_k", (width, width)),
            ("attention.self.value", "attn_v", (width, width)),
            ("attention.output.dense", "attn_output", (width, width)),
            ("attention.output.LayerNorm", "attn_output_norm", (width,)),
            ("intermediate.dense", "ffn_up", (inner, width)),
            ("output.dense", "ffn_down", (width, inner)),
            ("output.LayerNorm", "layer_output_norm", (width,)),
        ]:
            tensors |= layer(f"encoder.layer.{index}.{source}", f"blk.{index}.{target}", shape, bias=True)
    if labels := len(config.labels):
        tensors |= {
            "pooler.dense.weight": Tensor("cls.weight", (width, width), "full"),
            "pooler.dense.bias": Tensor("cls.bias", (width,)),
            "classifier.weight": Tensor("cls.output.weight", (labels, width), "full"),
            "classifier.bias": Tensor("cls.output.bias", (labels,)),
        }
    return tensors


def _add_wordpiece(writer: gguf.GGUFWriter, vocabulary: Vocabulary, sentence_config: _SentenceConfig) -> None:
    tokenizer, settings, checkpoint = vocabulary.tokenizer, vocabulary.settings, vocabulary.checkpoint
    model = tokenizer.model
    if model.continuing_subword_prefix != "##" or model.merges or model.unk_token not in vocabulary.ids:
        raise checkpoint.refusal(f"tokenizer, {model.type} (BERT's own WordPiece converts)")
    if summary(tokenizer.pre_tokenizer) != "BertPreTokenizer":
        raise checkpoint.refusal(f"pre-tokenizer, {summary(tokenizer.pre_tokenizer)}")
    match steps(tokenizer.normalizer), settings.tokenize_chinese_chars:
        case [
            {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True} as normalizer
        ], True:
            # transformers lets tokenizer_config.json overrule the normalizer.
            lowercase = _first(settings.do_lower_case, normalizer.get("lowercase"))
            strip_accents = _first(settings.strip_accents, normalizer.get("strip_accents"), lowercase)
        case _:
            raise checkpoint.refusal(f"normalizer, {summary(tokenizer.normalizer)} with these options")
    before, after = vocabulary.frame()
    if len(before) != 1 or len(after) != 1:
        raise checkpoint.refusal("tokenizer's post-processor, which does not add one [CLS] and one [SEP]")

    writer.add_tokenizer_model("bert")
    # WordPiece marks the pieces that continue a word, and llama.cpp those that begin one.
    vocabulary.add_tokens(writer, lambda text: text[2:] if text.startswith("##") and text[2:] else f"▁{text}")
    if vocabulary.id_for("unk_token") is None:
        writer.add_unk_token_id(vocabulary.ids[model.unk_token])
    writer.add_bos_token_id(before[0])
    writer.add_sep_token_id(after[0])
    # llama.cpp's convention for a pair of texts is BOS query [EOS] [SEP] document EOS, by these flags.
    writer.add_eos_token_id(after[0])
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase or sentence_config.do_lower_case)
    writer.add_bool("tokenizer.ggml.normalizer.strip_accents", strip_accents)


def _first(*choices: bool | None) -> bool:
    return next((bool(choice) for choice in choices if choice is not None), False)


def _add_pooling(writer: gguf.GGUFWriter, checkpoint: Checkpoint, labels: list[str]) -> None:
    """How the tokens' vectors become one result, as sentence-transformers configures it."""
    modules = checkpoint.read("modules.json", list[_Module], [])
    kinds = [module.type.rpartition(".")[2] for module in modules]
    if modules and modules[0].path:
        raise checkpoint.refusal(f"encoder in the subfolder {modules[0].path}")
    match kinds:
        case [] | ["Transformer"] if labels:
            writer.add_pooling_type(PoolingType.RANK)
            writer.add_classifier_output_labels(labels)
        case []:  # sentence-transformers does the same with a bare encoder.
            writer.add_pooling_type(PoolingType.MEAN)
        case ["Transformer", "Pooling"] | ["Transformer", "Pooling", "Normalize"] if not labels:
            writer.add_pooling_type(_mode(checkpoint, f"{modules[1].path}/config.json"))
        case _:
            raise checkpoint.refusal(f"sentence-transformers modules, {' + '.join(kinds)}")

    prompts = checkpoint.read("config_sentence_transformers.json", _Prompts, _Prompts())
    if prompts.prompts.get(prompts.default_prompt_name or ""):
        raise checkpoint.refusal("default prompt, which goes before every text")

    # llama.cpp ignores this. It is for the code that reads its vectors.
    writer.add_bool("sentence_transformers.normalize", "Normalize" in kinds)


def _mode(checkpoint: Checkpoint, name: str) -> PoolingType:
    if not is_settings(name):
        raise checkpoint.refusal(f"pooling settings in {name}")
    config = checkpoint.read(name, dict[str, Any])
    # Older versions save a flag for each mode, and newer ones a name or a list of names.
    flagged = [
        key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]
    ]
    named = config.get("pooling_mode") or flagged
    mode = " + ".join(map(str, named)) if isinstance(named, list) else str(named)
    if mode not in _MODES:
        raise checkpoint.refusal(f"pooling, {mode or 'none'} (mean, CLS and last-token convert)")
    if not config.get("include_prompt", True):
        raise checkpoint.refusal("pooling that leaves out the prompt")
    return _MODES[mode]
