"""When the Makefile would compile llama.cpp, on a machine that has never done so. Nothing is run."""

import pytest

from tests.installs.commands import attempt

COMPILE = "--no-binary llama-cpp-python"


def rehearse(cache, *arguments):
    return attempt("make", "--dry-run", *arguments, XDG_CACHE_HOME=cache, CMAKE_ARGS="")


@pytest.mark.parametrize("settings", [[], ["RELEASE=OFF"]])
def test_the_usual_checks_compile_it_once_and_not_for_release(tmp_path, settings):
    commands = rehearse(tmp_path, "lint", "test", "test-ray", *settings).stdout
    assert commands.count(COMPILE) == 1
    assert "GGML_CPU_ALL_VARIANTS" not in commands


def test_a_mistyped_prefix_is_an_error_and_no_place_to_compile_into(tmp_path):
    result = rehearse(tmp_path, "install", f"llama_ROOT={tmp_path}/mistyped")
    assert result.returncode != 0
    assert f"{tmp_path}/mistyped" in result.stderr
    assert COMPILE not in result.stdout
