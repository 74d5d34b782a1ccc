"""`make upgrade`, on a made-up project whose Makefile only pretends to build."""

import shutil
import sys
import tarfile

import pytest

from tests.upgrade.stand_ins import HEADER, ROOT, git, write, write_prefix, write_program, write_project
from tools.upgrade import defects, pin, snapshot
from tools.upgrade.__main__ import main

MAKEFILE = """
PIN := $(shell cat vendor/llama.cpp/pin)
llama_ROOT ?= {folder}/$(PIN)
llama-prefix:
\t@echo $(llama_ROOT)
install:
\t@test -d $(llama_ROOT)/lib && ! cat $(llama_ROOT)/refusal 2> /dev/null
\tmkdir -p .venv/bin && cp python .venv/bin
"""
TESTS = """
import os
import pytest
from llama_actors import _native
from tests.embeddings.encoders import write_encoder
from tests.support import tiny

def load(write, path, **options):
    return _native.Model(bytes(write(path, **options)), load_mtp=True)

def run(model, head=None):
    _native.Context(model, _native.ContextParameters(), head).run([(0, [5], 0)])

def test_dense_and_hybrid(tmp_path):
    run(load(tiny.write_dense, tmp_path / "a"))
    run(load(tiny.write_hybrid, tmp_path / "b"))

def test_dies(tmp_path):
    model = load(tiny.write_hybrid, tmp_path / "a")
    run(model, model)
    os._exit(1)

def test_sidecar(tmp_path):
    run(load(tiny.write_hybrid, tmp_path / "a"), load(tiny.write_hybrid, tmp_path / "b", trunk=False))

def test_embedding(tmp_path):
    model = load(write_encoder, tmp_path / "a")
    _native.Embedder(model, pooling="mean", context_size=8, batch_size=8, threads=1).embed([[5]])

def test_no_model(): pass

def test_left_out(): pass

@pytest.mark.skip
def test_skipped(): pass
"""
NEW_FIELD = ("bool verify;", "bool verify; bool load_head;")


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgrade")
    for release, edits in {"1.9.0": [], "1.10.0": [NEW_FIELD]}.items():
        (
            write_prefix(folder / release, *edits, library=True) / f"llama_cpp_python-{release}.dist-info"
        ).mkdir()
    write_program(folder / "project/python", f'#!/bin/sh\nPYTHONPATH="{ROOT}" exec "{sys.executable}" "$@"\n')
    files = {"Makefile": MAKEFILE.format(folder=folder), "test_all.py": TESTS, ".venv/mine": "untouched"}
    root = write_project(folder / "project", files)
    assert main(root, ["--snapshot"]) == 0
    git(root, "add", "--all")
    git(root, "commit", "--message", "Start")
    return root


@pytest.fixture
def project(template, tmp_path, monkeypatch):
    monkeypatch.setattr(defects, "examine", lambda *_: [defects.Finding(defects.DEFECTS[0], "gone", "seen")])
    return shutil.copytree(template, tmp_path / "project")


def report_of(project):
    return (project / "build/upgrade/report.md").read_text()


def test_a_trial_counts_tests_by_kind_and_leaves_the_checkout_alone(project, monkeypatch):
    monkeypatch.setenv("llama_ROOT", "/the/maintainers/own")
    # Loading every plugin in each of three processes would take most of this test's time.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p xdist.plugin --assert=plain")
    assert main(project, ["1.10.0", "--pytest", "-n1", "-k", "not left_out"]) == 1
    report = report_of(project)
    for expected in [
        "It builds, but the test run failed (failures: 1).",
        "API changes: 1, of which the compiler might miss 1.",
        "`llama_load_params.load_head` | field added, and we never name it |  | `bool load_head = false`",
        "| dense | 1 | 0 |\n| sliding window | 0 | 0 |\n| hybrid | 1 | 0 |\n| MTP | 0 | 1 |\n"
        "| separate drafter | 1 | 0 |\n| embedding | 1 | 0 |\n| none, or in another process | 1 | 0 |",
        "| `test_all.py::test_dies` | MTP |",
        "| **gone** | `seen` |",
        "| Models of the kind sliding window |",
        "| Tests that were deselected (1) |",
        "| Tests that were skipped (1) |",
    ]:
        assert expected in report
    assert git(project, "status", "--porcelain") == ""
    assert [path.name for path in (project / ".venv").iterdir()] == ["mine"]


def test_apply_moves_the_pin_its_mentions_and_the_snapshot(project):
    write(project, {"README.md": "Measured with llama-cpp-python 1.9.0"})
    write_program(project / "python", "#!/bin/sh\n")  # Its tests pass at once.
    assert main(project, ["1.10.0", "--apply"]) == 0
    applied = snapshot.load(project / snapshot.FILE)
    assert (pin.read(project), applied.pin) == ("1.10.0", "1.10.0")
    assert applied.defaults["struct llama_load_params"]["load_head"] == "false"
    assert pin.disagreements(project) == ["README.md:1 says 1.9.0"]
    assert "- `README.md:1 says 1.9.0`" in report_of(project)


def test_when_the_build_fails_the_report_comes_from_the_headers(project, tmp_path):
    prefix = write_prefix(tmp_path / "other", NEW_FIELD)
    write(prefix, {"refusal": "noise\n" * 50 + "CMake Error: wrong version ``` @someone\n"})
    write(project, {"build/upgrade/report.md": "stale", "build/upgrade/tree/deleted.py": ""})
    assert main(project, [str(prefix)]) == 1
    report = report_of(project)
    assert "The build failed. API changes: 1," in report
    assert "Default values could not be compared.**" in report
    assert "````text\nCMake Error: wrong version ``` @someone\n" in report
    assert "| `bool load_head` | `csrc/load.cpp:5` |" in report
    assert "| The comparison of default values |" in report
    assert "MTP, separate drafter, embedding) | `the build failed` |" in report
    assert not (project / "build/upgrade/tree/deleted.py").exists()


@pytest.mark.parametrize(
    ("header", "reason"), [("#error a | b", r"#error a \| b"), ("struct {};", "a fault in tools/upgrade")]
)
def test_headers_that_cannot_be_read_still_give_a_report(project, tmp_path, header, reason):
    prefix = write(tmp_path / "broken", {"include/llama.h": header})
    assert main(project, [str(prefix)]) == 1
    assert "The build failed. The API could not be compared." in report_of(project)
    assert reason in report_of(project)


def test_a_release_that_does_not_compile_is_compared_by_its_source(project, tmp_path, monkeypatch):
    source = {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": "import os\n"
        "def prepare_metadata_for_build_wheel(folder, config_settings=None):\n"
        "    os.renames('METADATA', f'{folder}/llama_cpp_python-2.0.dist-info/METADATA')\n"
        "    return 'llama_cpp_python-2.0.dist-info'\n",
        "METADATA": "Metadata-Version: 2.1\nName: llama-cpp-python\nVersion: 2.0\n",
        "vendor/llama.cpp/include/llama.h": HEADER.replace(*NEW_FIELD),
    }
    with tarfile.open(tmp_path / "llama_cpp_python-2.0.tar.gz", "w:gz") as archive:
        archive.add(write(tmp_path / "source", source), "llama_cpp_python-2.0")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert main(project, ["2.0"]) == 1
    assert "`llama_load_params.load_head` | field added" in report_of(project)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["latest"], "neither a release of llama-cpp-python nor a prefix"),
        (["plain", "--apply"], "a prefix cannot be pinned"),
        (["with space"], "make cannot use a path that has ' ' in it"),
    ],
)
def test_a_bad_candidate_is_refused_before_any_work(
    project, tmp_path, monkeypatch, capsys, arguments, message
):
    write(tmp_path, {"plain/include/llama.h": "", "with space/include/llama.h": ""})
    monkeypatch.chdir(tmp_path)
    assert main(project, arguments) == 2
    assert message in capsys.readouterr().err
    assert not (project / "build").exists()
