"""Tells projectors from models, and finds the one that belongs to a model.

Nothing in either file links the two, so the evidence is their names, their folders, and for files
that are already here, their metadata. A wrong projector of the right width loads and talks nonsense,
so whatever that evidence leaves open is for the user to decide.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from llama_actors.errors import LoadError
from llama_actors.sources.checkpoint import gguf_files, models_among
from llama_actors.sources.files import first_part, read_metadata
from llama_actors.sources.names import PRECISION, Words, stem_of, within, words_of

# F16 comes first, because it is exact enough and has the fastest kernels on a CPU.
_PREFERRED = ("fp?16", "bf16", "fp?32", "q8_0", r"i?q6\w*", r"i?q5\w*", r"i?q4\w*")


class NotAModel(LoadError):
    """The source names a projector."""


@dataclass(frozen=True)
class _File:
    name: str
    """Its path within the folder or the repository."""
    metadata: Mapping[str, object] = field(default_factory=dict)

    @property
    def folder(self) -> PurePosixPath:
        return PurePosixPath(self.name).parent

    @property
    def stem(self) -> str:
        return stem_of(self.name)

    @property
    def words(self) -> Words:
        """The model that the file is named after. "mmproj-model-f16.gguf" has none."""
        return words_of(self.stem)

    @property
    def title(self) -> Words:
        """The same from its metadata, where it is often only the name of the folder that was converted."""
        return () if self._is_old_projector else words_of(str(self.metadata.get("general.name", "")))

    @property
    def is_projector(self) -> bool:
        architecture = self.metadata.get("general.architecture")
        return architecture == "clip" if architecture else is_named_as_projector(self.name)

    @property
    def width(self) -> object:
        """Of a model's embeddings, or of those that a projector makes. None if it is not known."""
        if not self.is_projector:
            return self.metadata.get(f"{self.metadata.get('general.architecture')}.embedding_length")
        return None if self._is_old_projector else self.metadata.get("clip.vision.projection_dim")

    @property
    def _is_old_projector(self) -> bool:
        """Those from before `general.type` have the name and the width of their vision encoder's base."""
        return self.is_projector and "general.type" not in self.metadata

    def fits(self, model: "_File") -> bool:
        is_for_audio = self.metadata.get("clip.has_audio_encoder")
        if is_for_audio and not self.metadata.get("clip.has_vision_encoder"):
            return False
        return not self.width or not model.width or self.width == model.width

    def is_called(self, words: Words) -> bool:
        """A tuned model usually has its base's name within its own, and shares its projector."""
        return within(words, self.words) or within(words, self.title)

    def is_edition_of(self, other: "_File") -> bool:
        return self.words == other.words or self.is_called(other.words) or other.is_called(self.words)


def is_named_as_projector(name: str) -> bool:
    return "mmproj" in name.lower()


def is_projector(path: Path) -> bool:
    return _File(path.name, read_metadata(path)).is_projector


def projector_beside(model: Path) -> Path | None:
    """The projector in the model's folder, or above it if the folder is named only for a quantization."""
    folders = [model.parent]
    if PRECISION.search(model.parent.name) and not words_of(model.parent.name):
        folders.append(model.parent.parent)
    root = folders[-1]
    names = [str(path.relative_to(root)) for folder in folders for path in folder.iterdir()]
    files = [_File(name, read_metadata(root / name)) for name in gguf_files(names)]
    own = _File(str(model.relative_to(root)), read_metadata(model))
    chosen = _choose(own, files, str(root), is_published=False)
    return first_part(root / chosen) if chosen else None


def choose_projector(model: str, names: Collection[str], *, where: str, is_whole: bool = True) -> str | None:
    """The same among a repository's files, by name alone. `is_whole` says that `names` lacks none of them."""
    return _choose(_File(model), [_File(name) for name in gguf_files(names)], where, is_published=is_whole)


def _choose(model: _File, files: list[_File], where: str, *, is_published: bool) -> str | None:
    model_names = models_among([file.name for file in files if not file.is_projector])
    models = [file for file in files if file.name in model_names]
    others = [other for other in models if not other.is_edition_of(model)]
    projectors = [file for file in files if file.is_projector]
    fitting = [projector for projector in projectors if projector.fits(model)]
    if named := [projector for projector in fitting if model.is_called(projector.words)]:
        fullest = max(len(projector.words) for projector in named)
        return _best(_nearest([file for file in named if len(file.words) == fullest], model))

    # A folder with models in it keeps its projectors for them, and for those in the folders below it.
    occupied = {other.folder for other in models} - {model.folder, *model.folder.parents}
    in_reach = [projector for projector in fitting if projector.folder not in occupied]
    candidates = _nearest([projector for projector in in_reach if not projector.words], model)
    if titled := [projector for projector in candidates if model.is_called(projector.title)]:
        return _best(titled)
    candidates = [file for file in candidates if not any(other.is_called(file.title) for other in others)]
    if is_published and not candidates and not others:
        # A publisher ships a projector for the model beside it, even one that is named after a base model.
        candidates = _nearest(in_reach, model)
    if not candidates:
        return None

    if is_published:
        is_certain = len({projector.words for projector in candidates}) == 1
    else:
        rivals = [other for other in others if not any(other.is_called(file.words) for file in projectors)]
        is_certain = _is_plainly_for(model, candidates, rivals)
    if not is_certain:
        names = ", ".join(projector.name for projector in candidates)
        raise LoadError(
            f"cannot tell which projector in {where}, if any, is that of {model.name} "
            f"(found {names}); pass the right one as projector="
        )
    return _best(candidates)


def _is_plainly_for(model: _File, nameless: list[_File], rivals: list[_File]) -> bool:
    """Whether these files are one projector, which nothing suggests is another model's."""
    # The precisions of one projector differ in nothing else. Other spellings come from other publishers.
    if len({(PRECISION.sub("", file.stem).lower(), file.title) for file in nameless}) > 1:
        return False
    projector = nameless[0]
    titles_differ = model.title and projector.title and not within(model.title, projector.title)
    return not titles_differ and not any(projector.fits(rival) for rival in rivals)


def _nearest(projectors: list[_File], model: _File) -> list[_File]:
    """Those in the model's folder, or else in the closest folder above it, or else anywhere."""
    for folder in (model.folder, *model.folder.parents):
        if found := [projector for projector in projectors if projector.folder == folder]:
            return found
    return projectors


def _best(precisions: list[_File]) -> str:
    for pattern in _PREFERRED:
        for file in precisions:
            if any(re.fullmatch(pattern, found[0].lower()) for found in PRECISION.finditer(file.name)):
                return file.name
    return precisions[0].name
