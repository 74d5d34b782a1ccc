"""Running the build's tools, and programs in other environments."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

# What would let the checkout, or the choices of the `make` that started the tests, into a command.
WITHHELD = {"llama_ROOT", "MAKEFLAGS", "MAKELEVEL", "PYTHONPATH", "RELEASE"}


def environment(variables: dict[str, str | Path]) -> dict[str, str | Path]:
    return {name: value for name, value in os.environ.items() if name not in WITHHELD} | variables


def start(*command: str | Path, cwd: Path, **variables: str | Path) -> subprocess.Popen[str]:
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, cwd=cwd, env=environment(variables), text=True, **pipes)


def attempt(
    *command: str | Path, cwd: Path = ROOT, **variables: str | Path
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=cwd, env=environment(variables), input="", capture_output=True, text=True
    )


def run(*command: str | Path, cwd: Path = ROOT, **variables: str | Path) -> str:
    result = attempt(*command, cwd=cwd, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def compiled_llama(*settings: str) -> Path:
    """The Makefile's build of the pinned llama.cpp, which holds llama-cpp-python too."""
    prefix = Path(run("make", "--silent", "llama-prefix", *settings).strip())
    # Compiling it here would outlast the test's time limit, and each worker would start its own compile.
    assert prefix.is_dir(), f"llama.cpp is not compiled yet. Run: make llama {' '.join(settings)}"
    return prefix


def generate(*python: str | Path, model: Path, **variables: str | Path) -> dict[str, Any]:
    return json.loads(run(*python, HERE / "generate.py", model, cwd=model.parent, **variables))


def use(extra: str, python: Path, *arguments: str | Path) -> Any:
    return json.loads(run(python, HERE / "extras.py", extra, *arguments, cwd=python.parent))


def generate_beside(python: Path, model: Path, first: str, peer: Path) -> dict[str, Any]:
    return json.loads(run(python, HERE / "beside.py", model, first, cwd=model.parent, PYTHONPATH=peer))


def install(folder: Path, *requirements: str | Path, **variables: str | Path) -> Path:
    """Make an environment with nothing else, and return its Python. Compiling llama.cpp is a failure."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    python = folder / "bin/python"
    options = ("--no-cache-dir", "--no-compile", "--only-binary", "llama-cpp-python")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        *options,
        *requirements,
        cwd=folder,
        **variables,
    )
    return python


def symbols(library: Path, *options: str) -> set[str]:
    return {line.split()[0] for line in run("nm", "-D", "-P", *options, library).splitlines()}
