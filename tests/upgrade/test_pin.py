"""One pin: every other mention of it, the snapshot and the linked library agree with it."""

from pathlib import Path

import pytest

from llama_actors import _native
from tests.upgrade.stand_ins import ROOT, write_project
from tools.upgrade import changes, pin, snapshot
from tools.upgrade.prefix import pinned_prefix
from tools.upgrade.uses import Uses


def test_every_mention_of_the_pin_agrees_with_it():
    assert pin.disagreements(ROOT) == []
    assert f'"{pin.PACKAGE}=={pin.read(ROOT)}"' in (ROOT / "pyproject.toml").read_text()


def test_the_linked_library_is_the_pinned_one():
    recorded = snapshot.load(ROOT / snapshot.FILE)
    assert recorded.pin == pin.read(ROOT), "move the pin with: make upgrade TO=<pin> ARGS=--apply"
    assert _native.version() == recorded.version
    # Many commits share a version. This library holds its own, for ggml_commit().
    [library] = Path(_native.__file__).parent.glob("libs/*ggml-base*")
    holds_commit = recorded.commit.encode() in library.read_bytes()
    assert holds_commit, f"{library} is not from commit {recorded.commit}"


def test_the_snapshot_is_that_of_the_pinned_library_and_our_source():
    prefix, uses = pinned_prefix(ROOT), Uses(ROOT)
    assert prefix.has_headers, "the pinned llama.cpp is not compiled: run make install, without llama_ROOT"
    recorded, current = snapshot.load(ROOT / snapshot.FILE), snapshot.take(prefix, uses)
    same = recorded == current
    advice = f"{snapshot.FILE} is out of date. If that is as it should be, run: {snapshot.REGENERATE}"
    assert same, "\n".join([advice, *map(str, changes.compare(recorded, current, uses))])


@pytest.mark.parametrize(
    "mention",
    [
        "pip install llama-cpp-python==1.9.1",
        "llama_cpp_python >= 1.9.1",
        "from `llama-cpp-python` 1.9.1.",
        "llama-cpp-python (version 1.9.1)",
        "llama_cpp_python-1.9.1.tar.gz",
        "llama-cpp-python\n1.9.1",
    ],
)
def test_a_mention_of_another_version_is_found(tmp_path, mention):
    files = {".github/workflows/a.yml": f"1.9.2\n{mention}", "README.md": "2.65x llama-cpp-python. 1.5 s"}
    line = 2 + mention.count("\n")
    assert pin.disagreements(write_project(tmp_path, files)) == [f".github/workflows/a.yml:{line} says 1.9.1"]


def test_moving_the_pin_rewrites_requirements_and_leaves_prose_to_a_person(tmp_path):
    root = write_project(tmp_path, {"README.md": "Measured with llama-cpp-python 1.9.0."})
    pin.move(root, "1.10.0")
    assert pin.read(root) == "1.10.0"
    assert "==1.10.0" in (root / "pyproject.toml").read_text()
    assert pin.disagreements(root) == ["README.md:1 says 1.9.0"]


def test_releases_are_ordered_by_number():
    releases = ["0.3.9", "0.3.9.post1", "0.3.9.1", "0.3.10", "1.0"]
    assert sorted(releases, key=pin.order, reverse=True) == releases[::-1]
