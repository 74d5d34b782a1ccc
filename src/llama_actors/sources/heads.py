"""Finds the drafting head that is published beside a model, by the names of the files.

A wrong head cannot change a reply. It is refused when it loads, or its drafts miss and drafting stops.
"""

from collections.abc import Collection
from pathlib import Path

from llama_actors.sources.checkpoint import gguf_files, preferred_among
from llama_actors.sources.names import stem_of, within, words_of

_KINDS = ("mtp", "assistant", "dflash", "eagle3")
"""A model's own makers train the first two."""


def head_beside(model: Path) -> Path | None:
    name = choose_head(model.name, [path.name for path in model.parent.glob("*")], is_published=False)
    return model.with_name(name) if name else None


def choose_head(model: str, names: Collection[str], *, is_published: bool) -> str | None:
    """In a repository, a head's name begins with its kind, as llama.cpp expects, and may leave the model out.

    Elsewhere in a name, "MTP" may mean a whole model that has kept its head, which must not be downloaded.
    """
    own = words_of(stem_of(model))
    for kind in _KINDS:
        found = []
        for name in gguf_files(names):
            words = words_of(stem_of(name))
            rest = tuple(word for word in words if word != kind)
            is_of_kind = words != own and kind in (words[:1] if is_published else words)
            if is_of_kind and (within(rest, own) or (is_published and not rest)):
                found.append((len(rest), name))
        if found:
            return preferred_among([name for length, name in found if length == max(found)[0]])[0]
    return None
