"""Byte-level BPE tokenizers.

A GGUF file does not describe how text is split into words; it names one of the splitters built
into llama.cpp. So the description in tokenizer.json must be one that a built-in reproduces.
"""

import gguf

from llama_actors.sources.conversion.vocabulary import Step, Vocabulary, steps, summary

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


def add_bpe(writer: gguf.GGUFWriter, vocabulary: Vocabulary) -> None:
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
