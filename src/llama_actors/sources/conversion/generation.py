"""How a decoder is prompted, sampled and stopped."""

from pathlib import Path
from typing import Annotated

import gguf
import msgspec

from llama_actors.errors import LoadError
from llama_actors.sources.conversion.vocabulary import Vocabulary
from llama_actors.sources.files import read_start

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


def add_generation_settings(writer: gguf.GGUFWriter, vocabulary: Vocabulary) -> None:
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
