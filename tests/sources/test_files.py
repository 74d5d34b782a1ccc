import struct
from pathlib import Path

import pytest

from llama_actors.errors import LoadError
from llama_actors.sources import check_gguf, resolve
from tests.sources.checkpoints import EMPTY_GGUF


def save(folder, *names):
    for name in names:
        (folder / name).write_bytes(EMPTY_GGUF)
    return [folder / name for name in names]


@pytest.mark.parametrize("source", ["~/model.gguf", "model.gguf", Path("model.gguf"), "."])
def test_a_file_is_found_however_it_is_spelt(source, tmp_path, monkeypatch):
    [model, *_] = save(tmp_path, "model.gguf", "mmproj-model.gguf", "._model.gguf")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert resolve(source) == model


@pytest.mark.parametrize("check", [resolve, check_gguf])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"GG", "truncated"),
        (EMPTY_GGUF[:20], "truncated"),
        (struct.pack("<4sIQQ", b"GGUF", 3, 272, 30) + bytes(100), "truncated"),
        (struct.pack(">4sIQQ", b"GGUF", 3, 0, 0), "little-endian"),
        (b"some notes", "not a GGUF file"),
        (b"<!DOCTYPE html>", "web page"),
        (b"tjgg\x03\0\0\0", "old GGML format"),
        (struct.pack("<Q", 2) + b"{}", "name the folder"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(check, content, message, tmp_path):
    path = tmp_path / "model.gguf"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(LoadError, match=f"model.gguf.*{message}"):
        check(path)


def test_any_part_of_a_split_model_gives_the_first(tmp_path):
    parts = save(tmp_path, "m-00001-of-00002.gguf", "m-00002-of-00002.gguf")
    assert [resolve(source) for source in [*parts, tmp_path]] == [parts[0]] * 3


def test_a_missing_part_is_named(tmp_path):
    parts = save(tmp_path, "m-00001-of-00003.gguf", "m-00003-of-00003.gguf")
    with pytest.raises(LoadError, match="lacks m-00002-of-00003"):
        resolve(parts[1])


def test_a_folder_of_several_models_needs_a_choice(tmp_path):
    _, large = save(tmp_path, "m-Q4_0.gguf", "m-Q8_0.gguf")
    assert resolve(tmp_path, quantization="q8_0") == large
    with pytest.raises(LoadError, match=r"several models \(m-Q4_0.gguf, m-Q8_0.gguf\)"):
        resolve(tmp_path)


def test_a_gguf_file_is_not_requantized(tmp_path):
    [model] = save(tmp_path, "m-Q8_0.gguf")
    assert resolve(model, quantization="Q8_0") == model
    with pytest.raises(LoadError, match="llama-quantize"):
        resolve(model, quantization="Q4_0")


@pytest.mark.parametrize("source", ["models/lama.gguf", "./models/lama", Path("models/lama"), "models/lama"])
def test_a_mistyped_path_gets_a_suggestion(source, tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    save(tmp_path / "models", "llama.gguf")
    with pytest.raises(LoadError, match=r"^\S+ does not exist; did you mean llama.gguf"):
        resolve(source)


@pytest.mark.parametrize("source", ["", "https://example.invalid/model.gguf"])
def test_other_text_is_told_what_a_source_is(source):
    with pytest.raises(LoadError, match="a GGUF file, a checkpoint folder or 'org/repo'"):
        resolve(source)
