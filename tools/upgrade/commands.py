"""Runs other programs, never through a shell."""

import os
import subprocess
from pathlib import Path

# An outer make's command line, and the maintainer's own choice of library and source, would override ours.
_NOT_INHERITED = (
    "MAKEFLAGS",
    "MFLAGS",
    "MAKELEVEL",
    "MAKEOVERRIDES",
    "llama_ROOT",
    "PYTHONPATH",
    "VIRTUAL_ENV",
)


class UpgradeError(Exception):
    """Its text is for the maintainer."""


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}


def output(*command: str | Path, folder: Path | None = None, given: str = "") -> str:
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            input=given,
            env=environment(),
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise UpgradeError(f"cannot run {command[0]}: {error.strerror}") from None
    if result.returncode:
        raise UpgradeError(f"{Path(command[0]).name} ended with status {result.returncode}:\n{result.stderr}")
    return result.stdout


def project_files(root: Path) -> list[Path]:
    """Committed or not, but for those that git ignores. They are relative to the root."""
    names = output("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", folder=root)
    return sorted({Path(name) for name in names.split("\0") if (root / name).is_file()})
