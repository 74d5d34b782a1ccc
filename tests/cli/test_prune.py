import os

from llama_actors.sources import cache, resolve, resolve_projector
from tests.sources.checkpoints import EMPTY_GGUF, edit, save_idefics3, save_llama


def test_prune_lists_and_deletes_only_what_is_out_of_date(command, tmp_path, monkeypatch):
    assert command("prune") == (0, "", "")
    llama, namesake = save_llama(tmp_path / "llama"), save_llama(tmp_path / "other" / "llama")
    folder = tmp_path / "cache" / "models"

    def converted_by(version):
        with monkeypatch.context() as patch:
            patch.setattr(cache, "CONVERTER_VERSION", version)
            return resolve(llama)

    stale = {converted_by(cache.CONVERTER_VERSION - 1), resolve(llama)}
    for path in stale:
        os.utime(path, (0, 0))
    edit(llama / "generation_config.json", top_k=5)
    first_release, foreign = folder / "llama-Q8_0-49a7871240dcdf2a.gguf", folder / "mine-Q8_0.gguf"
    for path in (first_release, foreign):
        path.write_bytes(EMPTY_GGUF)
    stale.add(first_release)
    kept = {resolve(llama), resolve(llama, quantization="F16"), resolve(namesake), foreign}
    kept.add(converted_by(cache.CONVERTER_VERSION + 1))

    status, listing, _ = command("prune", "--dry-run")
    assert (status, {line.split("\t")[0] for line in listing.splitlines()}) == (0, set(map(str, stale)))
    assert set(folder.glob("*.gguf")) == stale | kept
    assert command("prune") == (0, listing, "")
    assert set(folder.glob("*.gguf")) == kept


def test_pull_converts_a_projector_only_when_asked(command, tmp_path):
    folder = save_idefics3(tmp_path / "vision")
    assert command("pull", folder)[:2] == (0, f"{resolve(folder)}\n")
    assert list((tmp_path / "cache" / "models").glob("*.gguf")) == [resolve(folder)]
    status, paths, _ = command("pull", folder, "--projector")
    assert (status, paths) == (0, f"{resolve(folder)}\n{resolve_projector(folder)}\n")


def test_pull_says_that_a_model_has_no_projector(command, tmp_path):
    status, _, errors = command("pull", save_llama(tmp_path / "llama"), "--projector")
    assert status != 0
    assert "has no projector" in " ".join(errors.split())


def test_pull_takes_a_projector_by_its_own_name(command, tmp_path):
    (path := tmp_path / "mmproj-F16.gguf").write_bytes(EMPTY_GGUF)
    assert command("pull", path) == (0, f"{path}\n", "")


def test_prune_deletes_the_old_projector_with_the_old_model(command, tmp_path):
    folder = save_idefics3(tmp_path / "vision")

    def convert():
        return {resolve(folder, quantization="F16"), resolve_projector(folder)}

    for path in (stale := convert()):
        os.utime(path, (0, 0))
    edit(folder / "preprocessor_config.json", image_mean=[0, 0, 0])
    kept = convert()
    _, listing, _ = command("prune")
    assert {line.split("\t")[0] for line in listing.splitlines()} == set(map(str, stale))
    assert set((tmp_path / "cache" / "models").glob("*.gguf")) == kept
