"""What every kind of tokenizer has: a table of tokens, some of them with roles."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import gguf
import msgspec
from gguf import TokenType

from llama_actors.errors import LoadError
from llama_actors.sources.checkpoint import Checkpoint

Step = dict[str, Any]
"""A normalizer, pre-tokenizer or post-processor, as tokenizer.json describes it."""


class AddedToken(msgspec.Struct):
    content: str
    id: int = -1
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class Model(msgspec.Struct):
    vocab: dict[str, int] | list[Any]
    type: str | None = None
    merges: list[str | tuple[str, str]] = []
    unk_token: str | None = None
    dropout: float | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False


class Tokenizer(msgspec.Struct):
    model: Model
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


class NamedTemplate(msgspec.Struct):
    name: str
    template: str


class Settings(msgspec.Struct):
    """tokenizer_config.json, and the part of it that special_tokens_map.json repeats."""

    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    mask_token: str | AddedToken | None = None
    added_tokens_decoder: dict[str, AddedToken] = {}
    chat_template: str | list[NamedTemplate] | None = None
    add_prefix_space: bool | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    auto_map: object = None


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint, size: int) -> None:
        self.checkpoint = checkpoint
        self.size = size
        self.tokenizer = checkpoint.read("tokenizer.json", Tokenizer)
        self.settings = checkpoint.read("tokenizer_config.json", Settings, Settings())
        self._older_settings = checkpoint.read("special_tokens_map.json", Settings, Settings())
        if self.settings.auto_map:
            raise checkpoint.refusal("custom tokenizer code (auto_map)")
        if not isinstance(self.tokenizer.model.vocab, dict):
            raise checkpoint.refusal(f"tokenizer, {self.tokenizer.model.type or 'Unigram'}")

        self.added = {token.id: token for token in self.tokenizer.added_tokens}
        self.added |= {
            int(key): token for key, token in self.settings.added_tokens_decoder.items() if key.isdecimal()
        }
        self.texts = {id_: text for text, id_ in self.tokenizer.model.vocab.items()}
        self.texts |= {id_: token.content for id_, token in self.added.items()}
        self.ids = {text: id_ for id_, text in self.texts.items()}
        for id_, text in self.texts.items():
            if not 0 <= id_ < size:
                raise LoadError(
                    f"the token {text!r} of {checkpoint.name} has id {id_}, but the model has only {size} "
                    "embeddings; use the tokenizer that was saved with these weights"
                )
        for token in self.added.values():
            if token.lstrip or token.rstrip or token.single_word:
                raise checkpoint.refusal(f"token {token.content!r}, which depends on the spaces around it")
            if token.normalized and self.tokenizer.normalizer:
                raise checkpoint.refusal(f"token {token.content!r}, which is matched after normalization")

    def id_for(self, role: str) -> int | None:
        """The id of the token that the settings name as, say, "eos_token"."""
        token = getattr(self.settings, role) or getattr(self._older_settings, role)
        return self.ids.get(token.content if isinstance(token, AddedToken) else token)

    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after a text."""
        match [step for step in steps(self.tokenizer.post_processor) if step.get("type") != "ByteLevel"]:
            case []:
                return [], []
            case [{"type": "BertProcessing", "cls": [_, int(first)], "sep": [_, int(last)]}]:
                return [first], [last]
            case [{"type": "TemplateProcessing", "single": [*pieces]}]:
                names = [piece.get("SpecialToken", {}).get("id") for piece in pieces]
                if names.count(None) == 1 and all(name in self.ids for name in names if name is not None):
                    ids = [self.ids[name] for name in names if name is not None]
                    return ids[: names.index(None)], ids[names.index(None) :]
        raise self.checkpoint.refusal("tokenizer's post-processor")

    def add_tokens(self, writer: gguf.GGUFWriter, spell: Callable[[str], str] = str) -> None:
        """Write the table, with the ordinary tokens as `spell` gives them."""
        texts, types = zip(*(self._entry(id_, spell) for id_ in range(self.size)), strict=True)
        [(commonest, count)] = Counter(texts).most_common(1)
        if count > 1:  # llama.cpp would abort.
            raise self.checkpoint.refusal(f"two tokens that are both {commonest!r}")
        writer.add_token_list(texts)
        writer.add_token_types(types)
        for role, add in [
            ("unk_token", writer.add_unk_token_id),
            ("pad_token", writer.add_pad_token_id),
            ("mask_token", writer.add_mask_token_id),
        ]:
            if (id_ := self.id_for(role)) is not None:
                add(id_)

    def _entry(self, id_: int, spell: Callable[[str], str]) -> tuple[str, TokenType]:
        if token := self.added.get(id_):
            return token.content, TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        if id_ in self.texts:
            return spell(self.texts[id_]), TokenType.NORMAL
        # Embedding tables are often padded to a round size.
        return f"[PAD{id_}]", TokenType.UNUSED


def steps(step: Step | None) -> list[Step]:
    """A stage of the tokenizer as a flat list."""
    match step:
        case None:
            return []
        case {"normalizers": [*inner]} | {"pretokenizers": [*inner]} | {"processors": [*inner]}:
            return [leaf for child in inner for leaf in steps(child)]
        case _:
            return [step]


def summary(step: Step | None) -> str:
    return " + ".join(str(leaf.get("type")) for leaf in steps(step)) or "none"
