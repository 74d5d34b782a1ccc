"""Turns whatever names a model into the path of a local GGUF file, and finds its projector and its head.

Nothing heavy is imported until a source needs it, so a model that is already here opens at once.
"""

import difflib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from llama_actors.errors import LoadError
from llama_actors.progress import Progress, Report
from llama_actors.sources import hub
from llama_actors.sources.cache import cache_root, converted, converted_projector
from llama_actors.sources.checkpoint import Checkpoint, choose_gguf, gguf_files, has_tag, models_among
from llama_actors.sources.files import check_gguf, first_part
from llama_actors.sources.heads import head_beside
from llama_actors.sources.projectors import NotAModel, is_named_as_projector, is_projector, projector_beside

__all__ = ["cache_root", "check_gguf", "resolve", "resolve_head", "resolve_projector"]

Result = TypeVar("Result")

_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin")


class _Interrupted(BaseException):
    """Carries an exception of the caller's past our own handlers, whatever its type."""


class _Found(NamedTuple):
    model: Path | Checkpoint
    tag: str | None
    """From the source or from the option."""
    download: hub.Download | None = None


def resolve(
    source: str | os.PathLike[str],
    *,
    quantization: str | None = None,
    report: Report = lambda progress: None,
) -> Path:
    """Return the GGUF file for `source`, downloading and converting as needed.

    This blocks. `report` is called on this thread several times a second, even while nothing
    moves, and raising from it cancels the work. Any other failure is a `LoadError`.
    """
    return _run(_model, source, quantization, report)


def resolve_projector(
    source: str | os.PathLike[str],
    *,
    quantization: str | None = None,
    report: Report = lambda progress: None,
) -> Path | None:
    """Return the projector of the model that `resolve` gives, or None if it has none.

    A source that names a projector's own file gives that file. This downloads, converts, blocks,
    reports and fails as `resolve` does, and it is also a `LoadError` if several projectors could be meant.
    """
    return _run(_projector, source, quantization, report)


def resolve_head(
    source: str | os.PathLike[str],
    *,
    quantization: str | None = None,
    report: Report = lambda progress: None,
    is_needed: Callable[[], bool] = lambda: True,
) -> Path | None:
    """Return the drafting head beside the model that `resolve` gives, or None. It works as `resolve` does.

    `is_needed` is asked only if there is one, and before it is downloaded.
    """
    return _run(partial(_head, is_needed=is_needed), source, quantization, report)


def _run(
    work: Callable[[str | os.PathLike[str], str | None, Report], Result],
    source: str | os.PathLike[str],
    tag: str | None,
    report: Report,
) -> Result:
    def guarded(progress: Progress) -> None:
        try:
            report(progress)
        except Exception as error:
            raise _Interrupted(error) from None

    try:
        return work(source, tag, guarded)
    except OSError as error:
        raise LoadError(
            f"cannot open {os.fspath(source)}: {error}; check permissions and free space, "
            "or move the cache with LLAMA_ACTORS_CACHE"
        ) from error
    except _Interrupted as interrupted:
        cause: Exception = interrupted.args[0]
    raise cause


def _model(source: str | os.PathLike[str], tag: str | None, report: Report) -> Path:
    model, tag, _ = _find(source, tag, report, takes_projector=False)
    if isinstance(model, Checkpoint):
        return converted(model, tag, report)
    if is_projector(model):
        raise _not_a_model(model)
    return model


def _projector(source: str | os.PathLike[str], tag: str | None, report: Report) -> Path | None:
    model, tag, download = _find(source, tag, report, takes_projector=True)
    if isinstance(model, Checkpoint):
        model.conversion_type(tag)  # A type that `resolve` refuses gives no model to have a projector.
        return converted_projector(model, report)
    if is_projector(model):
        return model
    return download.projector() if download else projector_beside(model)


def _head(
    source: str | os.PathLike[str], tag: str | None, report: Report, is_needed: Callable[[], bool]
) -> Path | None:
    model, _, download = _find(source, tag, report, takes_projector=False)
    if isinstance(model, Checkpoint):
        return None
    name = download.head_name() if download else head_beside(model)
    if name is None or not is_needed():
        return None
    return first_part(download.fetch(name) if download else model.with_name(name))


def _find(
    source: str | os.PathLike[str], tag: str | None, report: Report, *, takes_projector: bool
) -> _Found:
    text = os.fspath(source)
    address = hub.parse_address(text) if isinstance(source, str) else None
    if not text.strip() or ("://" in text and address is None):
        raise LoadError(
            f"{text!r} names no model; give a GGUF file, a checkpoint folder or 'org/repo', or a hub link"
        )
    # Path.expanduser raises for an unknown user, where this leaves a path that is simply missing.
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111
    if path.is_dir():
        return _Found(_from_folder(path, tag), tag)
    if path.exists():
        return _Found(_from_file(path, tag), tag)

    if address is None or (address.repository == text and text.lower().endswith(_FILE_SUFFIXES)):
        raise LoadError(f"{_missing(path)} A model on the Hugging Face hub is named by a string, 'org/repo'.")
    if tag and address.tag and not has_tag(address.tag, tag):
        raise LoadError(f"{text} and quantization={tag!r} disagree; give only one of them")
    tag = address.tag or tag
    if tag and is_named_as_projector(tag) and not takes_projector:
        raise _not_a_model(tag)
    try:
        download = hub.Download(address._replace(tag=tag), report)
    except hub.Unavailable as error:
        # "models/lama" has the form of a repository, but beside a folder "models" it is likelier a typo.
        if path.parent.is_dir():
            raise LoadError(f"{_missing(path)} It was also tried as a repository: {error}") from None
        raise LoadError(f"{error}. There is no local path {path} either.") from None
    return _Found(download.model, tag, download)


def _from_file(path: Path, tag: str | None) -> Path:
    first = first_part(path)
    if tag and not has_tag(first.name, tag):
        raise LoadError(
            f"{path} is a GGUF file already, and quantization={tag!r} cannot change it; "
            "leave the option out, or requantize the file with llama-quantize"
        )
    return first


def _from_folder(folder: Path, tag: str | None) -> Path | Checkpoint:
    names = sorted(entry.name for entry in folder.iterdir())
    # Not every projector is named as one.
    projectors = {name for name in gguf_files(names) if name != tag and is_projector(folder / name)}
    names = [name for name in names if name not in projectors]
    if tag is None and len(models := models_among(names)) > 1:
        raise LoadError(f"{folder} holds several models ({', '.join(models)}); name one of the files")
    if parts := choose_gguf(names, tag, where=str(folder)):
        return first_part(folder / parts[0])
    return Checkpoint(folder, name=folder.resolve().name)


def _not_a_model(name: object) -> NotAModel:
    return NotAModel(f"{name} is a projector, not a model; open its model, and pass this file as projector=")


def _missing(path: Path) -> str:
    if path.is_symlink():
        return f"{path} is a link to {path.readlink()}, which does not exist; restore that file."
    neighbours = {entry.name.removesuffix(".gguf"): entry.name for entry in path.parent.glob("*")}
    if similar := difflib.get_close_matches(path.name.removesuffix(".gguf"), neighbours, n=1):
        return f"{path} does not exist; did you mean {neighbours[similar[0]]}?"
    return f"{path} does not exist; check the path."
