import sys
from pathlib import Path

import pytest

from llama_actors import _native
from tests.installs.commands import generate_beside, symbols


@pytest.mark.parametrize("first", ["llama_cpp", "llama_actors._native"])
def test_each_binding_generates_with_its_own_llama_cpp(first, dense, pinned, expected_text):
    report = generate_beside(Path(sys.executable), dense, first, peer=pinned)
    assert report["ours"] == [expected_text] * 2
    assert report["their_tokens"] == 8
    assert report["lines_of_ours"] == 0
    assert report["lines_of_theirs"] > 0


def test_no_symbol_of_another_llama_cpp_can_stand_in_for_a_bundled_one(pinned):
    theirs = set()
    for name in ("llama", "mtmd", "ggml", "ggml-base"):
        theirs |= symbols(pinned / f"llama_cpp/lib/lib{name}.so", "--defined-only")
    assert {"llama_backend_init", "mtmd_tokenize", "ggml_init"} <= theirs

    extension = Path(_native.__file__)
    libraries = list(extension.parent.glob("libs/*.so"))
    assert len(libraries) >= 4
    for binary in [extension, *libraries]:
        # The standard library's templates are the same code in every copy.
        shared = {name for name in symbols(binary) & theirs if not name.startswith("_Z") or "llama" in name}
        assert not shared, binary.name
