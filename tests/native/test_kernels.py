"""Our CPU kernels by themselves, against a float64 reference."""

import subprocess
from pathlib import Path

import pytest

from llama_actors import _native
from tools import upstream

pytestmark = [pytest.mark.kernels, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def build(program, source, *flags, compiler="c++"):
    options = ["-std=c++20", "-O1", "-ffp-contract=fast", "-pthread", f"-I{CSRC}"]
    subprocess.run(
        [compiler, *options, source, *CSRC.glob("kernels/*.cpp"), *flags, "-o", program], check=True
    )
    return program


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def sets_that_are_right(*command):
    *names, error = run(*command).split()
    assert float(error) < 1e-4
    return names


def test_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    program = build(tmp_path / "kernels", HERE / "kernels.cpp", *SANITIZED)
    assert sets_that_are_right(program, "200")[0] == _native.kernel_set()


def test_under_the_thread_sanitizer(tmp_path):
    """It cannot start where addresses are randomized as widely as newer kernels do it."""
    program = build(tmp_path / "kernels", HERE / "kernels.cpp", "-fsanitize=thread")
    assert sets_that_are_right("setarch", "--addr-no-randomize", program, "40")


def test_on_arm(tmp_path):
    program = build(
        tmp_path / "kernels", HERE / "kernels.cpp", "-O3", "-static", compiler="aarch64-linux-gnu-g++"
    )
    assert sets_that_are_right("qemu-aarch64", program, "100") == ["neon"]


def test_as_built_and_on_older_cpus(tmp_path):
    program = build(tmp_path / "kernels", HERE / "kernels.cpp", "-O3")
    assert sets_that_are_right(program, "1000")[0] == _native.kernel_set()
    assert sets_that_are_right("qemu-x86_64", "-cpu", "Haswell", program, "10") == ["avx2"]
    assert sets_that_are_right("qemu-x86_64", "-cpu", "Nehalem", program, "1") == []


def test_the_check_at_load_notices_each_thing_that_a_kernel_could_misread(tmp_path):
    prefix = upstream.libraries()
    folder = next(prefix.glob("lib*/libggml.*")).parent
    flags = [
        *CSRC.glob("core/own_kernels*.cpp"),
        f"-I{prefix / 'include'}",
        f"-L{folder}",
        "-lggml",
        "-lggml-base",
    ]
    program = build(tmp_path / "check", HERE / "kernel_check.cpp", "-O0", *flags)
    said = run(program, env=upstream.server_environment(), cwd=next(prefix.glob("bin"), None))
    faults = ["scale", "softcap", "cells", "mask", "heads", "slices", "weights"]
    assert said.splitlines() == [
        "right passes",
        *(f"the {fault} kernels disagree with llama.cpp's on f16" for fault in faults),
    ]
