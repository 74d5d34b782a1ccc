"""Converted models, each written once.

A file is written as `.partial` under a lock, and renamed when whole. The system releases the lock
of a process that dies, so a partial file whose lock is free is litter.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from llama_actors.errors import LoadError
from llama_actors.progress import Progress
from llama_actors.sources.checkpoint import Checkpoint
from llama_actors.sources.files import check_gguf

HEARTBEAT_SECONDS = 0.1


def cache_root() -> Path:
    """The folder for everything that can be made again."""
    chosen = os.environ.get("LLAMA_ACTORS_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("llama_actors")


def converted(checkpoint: Checkpoint, quantization: str | None, report: Callable[[Progress], None]) -> Path:
    """The checkpoint as a GGUF file, converted now unless that has been done."""
    conversion_type = checkpoint.conversion_type(quantization)
    fingerprint = checkpoint.fingerprint()
    label = re.sub(r"[^\w.-]+", "-", checkpoint.name, flags=re.ASCII)[-100:]
    target = cache_root() / "models" / f"{label}-{conversion_type}-{_key(fingerprint)}.gguf"
    for partial in target.parent.glob("*.partial"):
        remove_abandoned(partial, lock=_lock_for(partial))
    if _is_finished(target):
        return target

    from llama_actors.sources.conversion import convert

    with _locked(_lock_for(target), while_waiting=lambda: report(Progress("convert", 0, 0))):
        if _is_finished(target):
            return target
        partial = target.with_suffix(".partial")
        try:
            convert(checkpoint, conversion_type, partial, report)
            if checkpoint.fingerprint() != fingerprint:
                raise LoadError(f"{checkpoint.folder} changed during conversion; try again once it is saved")
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    return target


def remove_abandoned(partial: Path, *, lock: Path) -> None:
    """Delete a partial file, unless its writer still holds `lock` or the cache is read-only."""
    from filelock import FileLock, Timeout

    with suppress(Timeout, OSError), FileLock(lock, timeout=0):
        partial.unlink()


def _key(fingerprint: str) -> str:
    # The converter's own code is part of the key, so there is no version number to forget.
    digest = hashlib.sha256(fingerprint.encode())
    for module in sorted(Path(__file__).with_name("conversion").glob("*.py")):
        digest.update(module.read_bytes())
    return digest.hexdigest()[:16]


def _is_finished(target: Path) -> bool:
    try:
        check_gguf(target)
    except LoadError:
        return False
    return True


def _lock_for(path: Path) -> Path:
    return path.parent / "locks" / f"{path.stem}.lock"


@contextmanager
def _locked(path: Path, while_waiting: Callable[[], None]) -> Iterator[None]:
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=HEARTBEAT_SECONDS)
        except Timeout:
            while_waiting()
    try:
        yield
    finally:
        lock.release()
