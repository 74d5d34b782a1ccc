import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import pytest

from llama_actors.errors import LoadError
from llama_actors.sources import cache as cache_module
from llama_actors.sources import resolve, resolve_projector
from llama_actors.sources.checkpoint import CONVERSION_TYPES
from tests.sources.checkpoints import Contents, edit, save_bert, save_llama, save_modules

PAUSING_CONVERSION = """
import sys
from llama_actors.sources import resolve

def pause(progress):
    if progress.done:
        print(flush=True)
        sys.stdin.read()

resolve(sys.argv[1], report=pause)
"""


@contextmanager
def paused_conversion(folder):
    """Another process, part-way through converting. It goes on when its stdin closes."""
    command = [sys.executable, "-c", PAUSING_CONVERSION, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process
        process.stdin.close()
        process.stdout.read()


def files(cache):
    return {path for path in cache.iterdir() if path.is_file()}


def test_a_checkpoint_is_converted_once_with_rising_progress(llama):
    readings = []
    path = resolve(llama, report=readings.append)
    assert [reading.done for reading in readings] == sorted({reading.done for reading in readings})
    assert readings[-1].done == readings[-1].total > 0
    assert resolve(llama, quantization="q8_0", report=lambda progress: pytest.fail("converted again")) == path


def test_opening_a_converted_model_imports_nothing_heavy(llama):
    resolve(llama)
    script = "import sys; from llama_actors.sources import resolve; resolve(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, llama], text=True).split()
    assert {"gguf", "huggingface_hub", "numpy", "safetensors"}.isdisjoint(modules)


def test_changed_weights_give_a_new_file_even_with_the_old_size_and_time(llama):
    first = resolve(llama)
    weights = llama / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert resolve(llama) != first


def test_new_settings_give_a_new_file(llama):
    first = resolve(llama)
    edit(llama / "generation_config.json", top_k=5)
    assert resolve(llama) != first


def test_only_a_new_converter_version_gives_a_new_file(llama, tmp_path, monkeypatch):
    first = resolve(llama)
    package = shutil.copytree(Path(cache_module.__file__).parent, tmp_path / "package")
    monkeypatch.setattr(cache_module, "__file__", str(package / "cache.py"))
    (package / "conversion" / "llama.py").write_text("")
    assert resolve(llama) == first
    monkeypatch.setattr(cache_module, "CONVERTER_VERSION", cache_module.CONVERTER_VERSION + 1)
    assert resolve(llama) != first


def test_the_converter_version_is_raised_when_its_output_changes(llama, bert, tmp_path):
    """Add an entry for the new version. Never change the digest of one that was released."""
    digests = {2: "8fbb495a716ca42a"}
    folders = [llama, bert, save_bert(tmp_path / "ranker", classifier=True), save_llama(tmp_path / "tuned")]
    save_modules(bert, "Pooling", "Normalize", pooling_mode="cls")
    edit(bert / "sentence_bert_config.json", max_seq_length=32)
    rope = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32}
    edit(folders[-1] / "config.json", rope_scaling={"rope_type": "llama3", **rope})
    edit(folders[-1] / "generation_config.json", eos_token_id=[1, 2], temperature=0.5, top_k=5, top_p=0.9)
    outputs = (resolve(folder, quantization=kind) for folder in folders for kind in (None, *CONVERSION_TYPES))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in outputs)).hexdigest()[:16]
    assert digest == digests[cache_module.CONVERTER_VERSION], "raise CONVERTER_VERSION in sources/cache.py"


def test_the_converter_version_is_raised_when_a_vision_models_files_change(idefics3):
    digests = {2: "94e88ca5ea6fdc5e"}
    digest = hashlib.sha256(resolve(idefics3).read_bytes() + resolve_projector(idefics3).read_bytes())
    assert digest.hexdigest()[:16] == digests[cache_module.CONVERTER_VERSION]


def test_a_checkpoint_that_changes_meanwhile_is_not_cached(llama, cache):
    with pytest.raises(LoadError, match="changed during conversion"):
        resolve(llama, report=lambda progress: edit(llama / "config.json", step=progress.done))
    assert files(cache) == set()


def test_an_emptied_cache_file_is_made_again(llama):
    resolve(llama).write_bytes(b"")
    assert "output_norm.weight" in Contents(resolve(llama)).tensors


@pytest.mark.parametrize("error", [OSError("mine"), ValueError("mine"), KeyboardInterrupt()])
def test_the_exception_that_cancels_arrives_unchanged_and_leaves_nothing(error, llama, cache):
    def cancel(progress):
        if progress.done:
            raise error

    with pytest.raises(type(error)) as raised:
        resolve(llama, report=cancel)
    assert raised.value is error
    assert error.__context__ is None
    assert files(cache) == set()


def test_a_second_process_waits_cancellably_and_shares_the_result(llama, cache):
    def cancel(progress):
        raise InterruptedError

    def only_wait(progress):
        assert progress.done == 0
        waiting.set()

    waiting = Event()
    with ThreadPoolExecutor() as pool, paused_conversion(llama) as process:
        with pytest.raises(InterruptedError):
            resolve(llama, report=cancel)
        result = pool.submit(resolve, llama, report=only_wait)
        assert waiting.wait(10)
    assert process.returncode == 0
    assert files(cache) == {result.result()}


def test_what_a_killed_process_leaves_is_cleared_by_any_later_conversion(llama, bert, cache):
    with paused_conversion(llama) as process:
        process.kill()
    assert [path.suffix for path in files(cache)] == [".partial"]
    other = resolve(bert)
    assert files(cache) == {other}
    assert "output_norm.weight" in Contents(resolve(llama)).tensors


def test_an_unusable_cache_folder_names_the_remedy(llama, cache):
    cache.parent.write_text("a file")
    with pytest.raises(LoadError, match="LLAMA_ACTORS_CACHE"):
        resolve(llama)
