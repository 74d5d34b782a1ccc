import os

from llama_actors.sources import cache, resolve
from tests.sources.checkpoints import EMPTY_GGUF, edit, save_llama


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
