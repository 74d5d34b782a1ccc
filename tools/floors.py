"""Prints pip constraints that hold each dependency to the lowest version that pyproject.toml allows."""

import tomllib
from itertools import chain
from pathlib import Path


def floors(pyproject: Path) -> list[str]:
    project = tomllib.loads(pyproject.read_text())["project"]
    requirements = list(chain(project["dependencies"], *project["optional-dependencies"].values()))
    if unbounded := [requirement for requirement in requirements if ">=" not in requirement]:
        raise SystemExit(f"{unbounded[0]} declares no lowest version")
    return [requirement.replace(">=", "==") for requirement in requirements]


if __name__ == "__main__":
    print(*floors(Path(__file__).parent.parent / "pyproject.toml"), sep="\n")
