"""The release wheel, installed after everything that it was built from has gone."""

import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.installs.commands import HERE, ROOT, attempt, generate, generate_beside, install, run

pytestmark = [pytest.mark.installs, pytest.mark.timeout(1200)]

HOLDERS = {
    "_native": ["The llama_actors authors", "Wenzel Jakob"],
    "libactors-llama": ["The ggml authors"],
    "libactors-ggml": ["The ggml authors"],
    "libactors-backend": ["Mozilla Foundation", "Jeffrey Quesnelle"],
    "libactors-mtmd": ["Yann Collet", "Secret Labs", "William Casarin"],
    "libgomp": ["GCC RUNTIME LIBRARY EXCEPTION"],
}
"""Whose notices each binary needs, by the start of its name."""


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("environment"), wheel, "diskcache")  # For llama-cpp-python.


@pytest.fixture(scope="module")
def binaries(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    shutil.unpack_archive(wheel, folder, "zip")
    found = sorted(folder.rglob("*.so*"))
    assert found
    return found


@pytest.fixture
def decoys(release, dense, tmp_path):
    """A model in a folder that also has backends which ggml's own search would load."""
    for module in [*release.glob("bin/libggml-*.so"), *release.glob("lib*/libggml-base.so*")]:
        shutil.copy(module, tmp_path)
    return Path(shutil.copy(dense, tmp_path))


def names_of(report, start):
    return [path.name for path in map(Path, report["libraries"]) if path.name.startswith(start)]


def test_it_generates_with_nothing_but_its_own_libraries(python, decoys, expected_text):
    folder = decoys.parent
    variables = {"GGML_BACKEND_PATH": folder / "libggml-cpu-x64.so", "LD_LIBRARY_PATH": folder}
    report = generate(python, model=decoys, **variables)
    assert report["text"] == expected_text
    assert report["backends"].keys() == {"CPU", "RPC"}
    assert names_of(report, "libgomp")
    assert all(python.parents[1] in Path(library).parents for library in report["libraries"])


def test_missing_cpu_backends_are_an_error_and_no_reason_to_search(python, wheel, decoys, tmp_path_factory):
    damaged = tmp_path_factory.mktemp("damaged")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(damaged, [name for name in archive.namelist() if "backend-cpu" not in name])
    folder = decoys.parent
    result = attempt(
        python, HERE / "generate.py", decoys, cwd=folder, PYTHONPATH=damaged, LD_LIBRARY_PATH=folder
    )
    assert re.search(rf"LoadError: .*no CPU backend in {damaged}", result.stderr)


@pytest.mark.parametrize("first", ["llama_cpp", "llama_actors._native"])
def test_it_lives_beside_llama_cpp_python(first, python, dense, pinned, expected_text):
    report = generate_beside(python, dense, first, peer=pinned)
    assert report["ours"] == [expected_text] * 2
    assert report["their_tokens"] == 8
    assert report["lines_of_ours"] == 0


@pytest.mark.parametrize(
    ("cpu", "variant", "features", "kernels"),
    [
        ("Nehalem", "sse42", set(), "upstream"),
        ("SandyBridge", "sandybridge", {"AVX"}, "upstream"),
        ("Haswell", "haswell", {"AVX", "AVX2"}, "avx2"),
    ],
)
def test_each_cpu_generates_with_the_best_variant_that_it_can_run(
    cpu, variant, features, kernels, python, dense, expected_text
):
    report = generate("qemu-x86_64", "-cpu", cpu, python, model=dense)
    assert report["text"] == expected_text
    assert {name for name in report["backends"]["CPU"] if name.startswith("AVX")} == features
    assert report["kernels"] == kernels
    assert f"libactors-backend-cpu-{variant}.so" in names_of(report, "libactors-backend-cpu")


def test_only_the_cpu_variants_and_our_kernels_hold_avx_instructions(binaries):
    """Emulation proves the code that one generation runs. This covers the rest of llama.cpp."""
    for binary in binaries:
        if "backend-cpu" not in binary.name or binary.stem.endswith(("x64", "sse42", "haswell")):
            code = run("objdump", "--disassemble", "--no-show-raw-insn", binary)
            has_avx = re.search(r"\tv\w+ .*%[xyz]mm", code) is not None
            assert has_avx == ("haswell" in binary.name or "_native" in binary.name), binary.name


def test_no_binary_refers_to_where_it_was_built(binaries, wheel):
    patchelf = Path(sys.executable).with_name("patchelf")
    for binary in binaries:
        folders = run(patchelf, "--print-rpath", binary).replace(":", " ").split()
        assert all(folder.startswith("$ORIGIN") for folder in folders), binary.name
        content = binary.read_bytes()
        for place in (ROOT, wheel.parent, "/pip-install-", "/pip-build-env-"):
            assert str(place).encode() not in content, binary.name


def test_it_needs_only_what_every_linux_has(wheel):
    assert "manylinux" in wheel.name
    verdict = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert 'consistent with the following platform tag: "manylinux' in verdict


def test_everything_bundled_has_its_licence(wheel, binaries):
    with zipfile.ZipFile(wheel) as archive:
        licences = "".join(archive.read(name).decode() for name in archive.namelist() if "/licenses/" in name)
    bundled = {re.match(r"(libactors-)?[a-z_]+", binary.name)[0] for binary in binaries}
    assert bundled == HOLDERS.keys()
    assert [holder for holders in HOLDERS.values() for holder in holders if holder not in licences] == []
