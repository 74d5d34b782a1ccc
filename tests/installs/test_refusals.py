"""A llama.cpp that cannot work is refused before anything is compiled."""

import re
import shutil
import sys
from pathlib import Path

import pybind11
import pytest

from tests.installs.commands import ROOT, attempt


@pytest.fixture
def prefix(pinned, tmp_path):
    ignored = shutil.ignore_patterns("llama_cpp", "*.so.*", "libllama-common*")
    return shutil.copytree(pinned, tmp_path / "prefix", ignore=ignored)


def declare(prefix, variable, value):
    [config] = prefix.glob("lib*/cmake/llama/llama-config.cmake")
    config.write_text(re.sub(rf"set\({variable} .*\)", f"set({variable} {value})", config.read_text()))


@pytest.fixture(scope="module")
def refusal(tmp_path_factory):
    """One build folder serves all, so that CMake examines the compiler only once."""
    cmake = [Path(sys.executable).with_name("cmake"), "-S", ROOT, "-B", tmp_path_factory.mktemp("build")]
    places = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]

    def configure(prefix):
        result = attempt(*cmake, *places, "-Ullama_*", "-Uggml_*", "-UGGML_*", llama_ROOT=prefix)
        assert result.returncode != 0
        return " ".join(result.stderr.split())

    return configure


@pytest.mark.parametrize("version", ["0.0.9222", "10.1.0"])
def test_another_major_version_is_refused(refusal, prefix, version):
    declare(prefix, "LLAMA_VERSION", version)
    assert f"needs llama.cpp 1.x, and {prefix} holds {version}" in refusal(prefix)


def test_a_static_library_is_refused(refusal, prefix):
    declare(prefix, "LLAMA_SHARED_LIB", "OFF")
    assert f"{prefix} is static. Build it with -DBUILD_SHARED_LIBS=ON" in refusal(prefix)


def test_a_folder_without_an_installation_is_refused(refusal, tmp_path):
    assert f"No llama.cpp is installed in {tmp_path / 'source'}" in refusal(tmp_path / "source")
