"""Converted models and projectors, each written once.

A file is written as `.partial` under a lock, and renamed when whole. The system releases the lock
of a process that dies, so a partial file whose lock is free has been abandoned.
"""

import hashlib
import os
import re
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import platformdirs

from llama_actors.errors import LoadError
from llama_actors.progress import Progress, Report
from llama_actors.sources.checkpoint import CONVERSION_TYPES, Checkpoint
from llama_actors.sources.files import check_gguf

CONVERTER_VERSION = 2
"""Raise this when the converter's output changes, so that earlier files are made again."""

HEARTBEAT_SECONDS = 0.1

# Version 1 wrote only the name, the type and the last digest.
_FILE_NAME = re.compile(
    rf"(?P<model>.*-({'|'.join(CONVERSION_TYPES)}))(-(?P<origin>[0-9a-f]{{16}})-v(?P<version>\d+))?"
    r"-[0-9a-f]{16}\.gguf"
)


def cache_root() -> Path:
    """The folder for everything that can be made again."""
    chosen = os.environ.get("LLAMA_ACTORS_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("llama_actors")


def converted(checkpoint: Checkpoint, quantization: str | None, report: Report) -> Path:
    """The checkpoint as a GGUF file, converted now unless that has been done."""
    return _converted(checkpoint, checkpoint.conversion_type(quantization), report, is_projector=False)


def converted_projector(checkpoint: Checkpoint, report: Report) -> Path | None:
    """The same for its projector, if it has one. One F16 file serves every quantization of the model."""
    return _converted(checkpoint, "F16", report, is_projector=True) if checkpoint.has_projector() else None


def _converted(checkpoint: Checkpoint, conversion_type: str, report: Report, *, is_projector: bool) -> Path:
    fingerprint = checkpoint.fingerprint()
    label = re.sub(r"[^\w.-]+", "-", checkpoint.name, flags=re.ASCII)[-100:]
    origin = checkpoint.name if checkpoint.commit else str(checkpoint.folder.resolve())
    name = f"{label}-{conversion_type}-{_digest(origin)}-v{CONVERTER_VERSION}-{_digest(fingerprint)}.gguf"
    target = cache_root() / "models" / (f"mmproj-{name}" if is_projector else name)
    for partial in target.parent.glob("*.partial"):
        remove_abandoned(partial, lock=_lock_for(partial))
    if _is_finished(target):
        return target

    from llama_actors.sources.conversion import describe, describe_projector, write

    with _wait_for(_lock_for(target), report):
        if _is_finished(target):
            return target
        partial = target.with_suffix(".partial")
        try:
            report(Progress("convert", 0, 0))
            plan = describe_projector(checkpoint) if is_projector else describe(checkpoint)
            write(checkpoint, plan, conversion_type, partial, report)
            if checkpoint.fingerprint() != fingerprint:
                raise LoadError(f"{checkpoint.folder} changed during conversion; try again once it is saved")
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    return target


def stale_conversions() -> list[Path]:
    """The files of an earlier converter, and those whose checkpoint has changed and been converted again.

    A later converter's files belong to another installation that shares the cache, so they are left out.
    """
    stale: list[Path] = []
    seen: set[tuple[str, ...]] = set()
    files = (cache_root() / "models").glob("*.gguf")
    for path in sorted(files, key=lambda path: path.lstat().st_mtime_ns, reverse=True):
        if name := _FILE_NAME.fullmatch(path.name):
            version, conversion = int(name["version"] or 1), name.group("model", "origin", "version")
            if version < CONVERTER_VERSION or (version == CONVERTER_VERSION and conversion in seen):
                stale.append(path)
            seen.add(conversion)
    return sorted(stale)


def remove_abandoned(partial: Path, *, lock: Path) -> None:
    """Delete a partial file, unless its writer still holds `lock` or the cache is read-only."""
    from filelock import FileLock, Timeout

    with suppress(Timeout, OSError), FileLock(lock, timeout=0):
        partial.unlink()


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _is_finished(target: Path) -> bool:
    try:
        check_gguf(target)
    except LoadError:
        return False
    return True


def _lock_for(path: Path) -> Path:
    return path.parent / "locks" / f"{path.stem}.lock"


def _wait_for(lock: Path, report: Report) -> AbstractContextManager[object]:
    from filelock import FileLock, Timeout

    lock.parent.mkdir(parents=True, exist_ok=True)
    while True:
        try:
            return FileLock(lock).acquire(timeout=HEARTBEAT_SECONDS)
        except Timeout:
            report(Progress("convert", 0, 0))
