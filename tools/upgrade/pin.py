"""The pin, which is a version of llama-cpp-python's source package, and the other places that name it."""

import re
from collections.abc import Iterator
from pathlib import Path

from tools.upgrade.commands import UpgradeError, project_files

PACKAGE = "llama-cpp-python"
FILE = Path("vendor/llama.cpp/pin")
VERSION = re.compile(r"[0-9]+(?:\.[0-9]+)+(?:\.post[0-9]+)?")

_NAME = r"llama[-_]cpp[-_]python"
_MENTION = re.compile(rf"{_NAME}(?:[-\s=<>~(`@v]|version)+({VERSION.pattern})", re.IGNORECASE)
_REQUIREMENT = re.compile(rf"({_NAME}\s*==\s*){VERSION.pattern}", re.IGNORECASE)


def checked(pin: str) -> str:
    if not VERSION.fullmatch(pin):
        raise UpgradeError(f"{pin!r} is not a release of {PACKAGE}, such as 1.2.3")
    return pin


def order(pin: str) -> tuple[list[int], int]:
    release, _, post = pin.partition(".post")
    return [int(number) for number in release.split(".")], int(post or -1)


def read(root: Path) -> str:
    return checked((root / FILE).read_text().strip())


def disagreements(root: Path) -> list[str]:
    """Each place that gives the package another version than the pin."""
    pin = read(root)
    return [
        f"{path}:{len(text[: match.end()].splitlines())} says {match[1]}"
        for path, text in _texts(root)
        for match in _MENTION.finditer(text)
        if match[1] != pin
    ]


def move(root: Path, pin: str) -> None:
    """Prose is left alone: it may say what was measured, which only measuring again can change."""
    (root / FILE).write_text(f"{checked(pin)}\n")
    for path, text in _texts(root):
        if (moved := _REQUIREMENT.sub(rf"\g<1>{pin}", text)) != text:
            (root / path).write_bytes(moved.encode(errors="surrogateescape"))


def _texts(root: Path) -> Iterator[tuple[Path, str]]:
    for path in project_files(root):
        if path.parts[0] != "tests":  # Tests make up versions.
            yield path, (root / path).read_bytes().decode(errors="surrogateescape")
