"""Each way of building from source, into a new environment outside the checkout."""

import sys
import tarfile
import zipfile
from email import message_from_string
from pathlib import Path

import pytest

from tests.installs.commands import ROOT, generate, install, run, use

pytestmark = [pytest.mark.installs, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def compiled_requirement(pinned, tmp_path_factory):
    """A folder with the wheel that pip would otherwise spend ten minutes compiling."""
    [metadata] = pinned.glob("llama_cpp_python-*.dist-info")
    tag = message_from_string((metadata / "WHEEL").read_text())["Tag"]
    folder = tmp_path_factory.mktemp("requirement")
    with zipfile.ZipFile(folder / f"{metadata.stem}-{tag}.whl", "w") as wheel:
        for path in pinned.rglob("*"):
            wheel.write(path, path.relative_to(pinned))
    return folder


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Built from a copy of the checkout that someone has been working in."""
    folder = tmp_path_factory.mktemp("sdist")
    files = {name: (ROOT / name).read_bytes() for name in tracked_files()}
    litter = ["model.gguf", "chats.db", "core", "docs/page.md~", "csrc/core/model.o", "src/llama_actors/x.so"]
    for name, content in (dict.fromkeys(litter, b"") | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    # If this asked for llama.cpp, it would fail here instead of compiling it.
    run(sys.executable, "-m", "build", "--sdist", folder, PIP_ONLY_BINARY="llama-cpp-python")
    [archive] = folder.glob("dist/*.tar.gz")
    return archive


@pytest.fixture
def check(dense, expected_text, image_question, expected_answers):
    def generates_on_its_own(python):
        report = generate(python, model=dense)
        assert report["text"] == expected_text
        outside = [path for path in map(Path, report["libraries"]) if python.parents[1] not in path.parents]
        assert all(path.name.startswith("libgomp") for path in outside)
        assert not list(python.parents[1].rglob("llama_cpp*.dist-info"))
        assert use("vision", python, *image_question) == expected_answers

    return generates_on_its_own


def tracked_files(*folders):
    return set(run("git", "ls-files", *folders).splitlines())


def test_the_sdist_holds_the_sources_and_nothing_untracked(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert tracked_files("src", "csrc", "vendor", "CMakeLists.txt", "LICENSE", "pyproject.toml") <= names
    assert names - tracked_files() == {"PKG-INFO"}


def test_the_sdist_installs(sdist, compiled_requirement, check, tmp_path):
    check(install(tmp_path, "--find-links", compiled_requirement, f"{sdist}[vision]"))


def test_a_git_url_installs(compiled_requirement, check, tmp_path):
    check(
        install(tmp_path, "--find-links", compiled_requirement, f"llama-actors[vision] @ git+{ROOT.as_uri()}")
    )


def test_a_build_against_llama_root_needs_no_other_llama_cpp(pinned, check, tmp_path):
    check(install(tmp_path, f"{ROOT}[vision]", llama_ROOT=pinned))
