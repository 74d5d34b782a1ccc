"""Imports point down, and importing the package costs little and does nothing."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "llama_actors"
LAYERS = [
    "actors",
    "sources",
    "engine",
    "llama",
    "hosting",
    "constraints",
    "chat",
    "generation",
    "sessions",
    "embeddings",
    "model",
    "blocking",
    "testing",
    "server",
    "cli",
]


NATIVE = "llama_actors._native"
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(path):
    """Wherever they stand, so also in functions and under TYPE_CHECKING."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def packages(path):
    return {name.removeprefix("llama_actors.").partition(".")[0] for name in imports(path)}


@pytest.mark.parametrize("folder", sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py")))
def test_a_layer_imports_only_those_below_it(folder):
    forbidden = set(LAYERS[LAYERS.index(folder) + 1 :])
    forbidden |= set() if folder == "llama" else {"_native"}
    forbidden |= {"anyio", "actors"} if folder == "engine" else set()
    assert {
        path.name: found for path in (PACKAGE / folder).rglob("*.py") if (found := packages(path) & forbidden)
    } == {}


def test_no_files_import_each_other_in_a_cycle():
    graph = {
        module: {name if name in MODULES else name.rpartition(".")[0] for name in imports(path) - {NATIVE}}
        & MODULES.keys()
        for module, path in MODULES.items()
    }
    assert set(TopologicalSorter(graph).static_order()) == MODULES.keys()


@pytest.mark.parametrize("name", ["scheduler", "speculation", "job"])
def test_scheduling_has_no_clock_or_io(name):
    assert not packages(PACKAGE / "engine" / f"{name}.py") & {"time", "os", "threading", "socket"}


def test_importing_the_package_is_light_and_has_no_side_effects():
    program = """
import logging, signal, sys, threading
import anyio, msgspec, structlog
handlers, loaded = [signal.getsignal(number) for number in (2, 15)], set(sys.modules)
import llama_actors
heavy = {"gguf", "huggingface_hub", "jinja2", "llguidance", "numpy", "starlette", "typer", "llama_cpp"}
assert not heavy & (sys.modules.keys() - loaded), heavy & sys.modules.keys()
assert handlers == [signal.getsignal(number) for number in (2, 15)]
assert not logging.root.handlers and not structlog.is_configured() and threading.active_count() == 1
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
