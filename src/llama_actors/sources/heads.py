"""Finds the drafting head that is published beside a model, by the names of the files.

A wrong head cannot change a reply. It is refused when it loads, or its drafts miss and drafting stops.
"""

from collections.abc import Collection
from pathlib import Path

from llama_actors.sources.checkpoint import gguf_files, preferred_among
from llama_actors.sources.names import stem_of, within, words_of

_KINDS = ("mtp", "assistant", "dflash", "eagle3")
"""A model's own makers train the first two."""


def head_beside(model: Path) -> str | None:
    return choose_head(model.name, [path.name for path in model.parent.glob("*")], is_published=False)


def choose_head(model: str, names: Collection[str], *, is_published: bool) -> str | None:
    """In a repository, a head's name begins with its kind, as llama.cpp expects, and may leave the model out.

    Elsewhere in a name, "MTP" may mean a whole model that has kept its head, which must not be downloaded.
    """
    own = words_of(stem_of(model))
    others = {name: words for name in gguf_files(names) if (words := words_of(stem_of(name))) != own}
    for kind in _KINDS:
        shared_words = {}
        for name, words in others.items():
            rest = tuple(word for word in words if word != kind)
            is_of_kind = kind in (words[:1] if is_published else words)
            if is_of_kind and (within(rest, own) or (is_published and not rest)):
                shared_words[name] = len(rest)
        if shared_words:
            most = max(shared_words.values())
            return preferred_among([name for name, count in shared_words.items() if count == most])[0]
    return None
