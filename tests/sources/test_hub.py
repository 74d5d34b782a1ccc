import subprocess
import sys

import pytest

from llama_actors.errors import LoadError
from llama_actors.progress import Progress
from llama_actors.sources import resolve
from tests.sources.checkpoints import EMPTY_GGUF, Contents, edit, save_llama
from tests.sources.hub_stand_in import commit_of

PARTS = {f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf": EMPTY_GGUF + bytes(1000 * part) for part in (1, 2)}
FILES = {"m-Q4_K_M.gguf": EMPTY_GGUF, "mmproj-Q8_0.gguf": EMPTY_GGUF, "README.md": b"#", **PARTS}


@pytest.fixture(autouse=True)
def _published(hub):
    hub.publish("org/repo", FILES)


def test_only_the_tagged_parts_are_fetched_with_progress_and_in_silence(hub, capfd):
    readings = []
    path = resolve("org/repo:q8_0", report=readings.append)
    assert [part.read_bytes() for part in sorted(path.parent.iterdir())] == list(PARTS.values())
    assert path.name == "m-Q8_0-00001-of-00002.gguf"
    assert hub.downloads == list(PARTS)
    total = sum(map(len, PARTS.values()))
    assert readings[-1] == Progress("download", total, total)
    assert [reading.done for reading in readings] == sorted(reading.done for reading in readings)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("reason", ["HF_HUB_OFFLINE", "unreachable"])
def test_offline_the_cache_is_used_and_what_it_lacks_is_explained(reason, hub, monkeypatch):
    path = resolve("org/repo")
    if reason == "unreachable":
        hub.stop()
    else:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert resolve("org/repo") == resolve("org/repo:Q4_K_M") == path
    for source in ["org/repo:Q8_0", "org/other"]:
        with pytest.raises(LoadError, match=reason):
            resolve(source)


def test_the_hub_is_asked_again_only_if_the_files_have_gone(hub):
    path = resolve("org/repo")
    assert resolve("org/repo", report=lambda progress: pytest.fail("a download began")) == path
    path.resolve().unlink()
    assert resolve("org/repo").read_bytes() == EMPTY_GGUF


@pytest.mark.parametrize(
    ("source", "revision", "name"),
    [
        ("org/repo@v2", "v2", "m-Q4_K_M.gguf"),
        ("org/repo@refs/pr/7:Q8_0", "refs/pr/7", "m-Q8_0-00001-of-00002.gguf"),
        (f"org/repo@{commit_of('v2')}", "v2", "m-Q4_K_M.gguf"),
        ("hf.co/org/repo:Q8_0", "main", "m-Q8_0-00001-of-00002.gguf"),
        ("https://huggingface.co/org/repo", "main", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/org/repo/tree/v2/", "v2", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/org/repo/blob/refs%2Fpr%2F7/m-Q4_K_M.gguf", "refs/pr/7", "m-Q4_K_M.gguf"),
        (
            f"https://hf.co/org/repo/resolve/main/{[*PARTS][1]}?download=true",
            "main",
            "m-Q8_0-00001-of-00002.gguf",
        ),
    ],
)
def test_revisions_and_links_open_and_then_open_offline(source, revision, name, hub):
    for other in ("v2", "refs/pr/7"):
        hub.publish("org/repo", FILES, other)
    path = resolve(source)
    assert (path.name, commit_of(revision) in path.parts) == (name, True)
    hub.stop()
    assert resolve(source) == path


def test_each_revision_is_its_own_model_and_a_missing_one_says_so(hub):
    hub.publish("org/repo", {"m-Q4_K_M.gguf": EMPTY_GGUF + b"2"}, "v2")
    assert resolve("org/repo").read_bytes() + b"2" == resolve("org/repo@v2").read_bytes()
    with pytest.raises(LoadError, match="no such revision"):
        resolve("org/repo@v3")


def test_a_missing_repository_says_so():
    with pytest.raises(LoadError, match=r"no repository org/typo.*no local path"):
        resolve("org/typo")


def test_a_gated_repository_says_how_to_get_in(hub):
    hub.gated = True
    with pytest.raises(LoadError, match=r"is gated; accept its terms.*hf auth login"):
        resolve("org/repo")


def test_a_tag_and_a_quantization_must_agree():
    with pytest.raises(LoadError, match="disagree"):
        resolve("org/repo:Q8_0", quantization="F16")


def test_a_checkpoint_is_converted_to_its_tag_without_other_files(hub):
    folder = save_llama(hub.folder("org/checkpoint"))
    needed = {path.name for path in folder.iterdir()}
    hub.publish("org/checkpoint", {"consolidated.safetensors": b"-", "onnx/config.json": b"-"})
    assert Contents(resolve("org/checkpoint:f16")).types["blk.0.attn_q.weight"] == "F16"
    assert set(hub.downloads) == needed


def test_a_refusal_comes_before_the_weights_are_fetched(hub):
    edit(save_llama(hub.folder("org/checkpoint")) / "config.json", hidden_act="relu")
    with pytest.raises(LoadError, match="activation"):
        resolve("org/checkpoint")
    assert "model.safetensors" not in hub.downloads


def test_a_stalled_download_can_be_cancelled_and_leaves_nothing(hub, tmp_path):
    def cancel_once_stalled(progress):
        if hub.stalled.is_set():
            raise InterruptedError

    hub.stalls = True
    with pytest.raises(InterruptedError):
        resolve("org/repo", report=cancel_once_stalled)
    assert hub.hung_up.wait(10)
    # Older versions of huggingface_hub keep ETAG.incomplete, and resume from it.
    assert all(path.suffixes == [".incomplete"] for path in tmp_path.glob("huggingface/hub/*/blobs/*"))


def test_a_download_ends_with_its_killed_process_and_the_next_clears_up(hub, tmp_path):
    hub.stalls = True
    script = "from llama_actors.sources import resolve; resolve('org/repo')"
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        stalled = hub.stalled.wait(60)
        process.kill()
    assert stalled
    assert hub.hung_up.wait(10)
    hub.stalls = False
    assert resolve("org/repo").read_bytes() == EMPTY_GGUF
    assert list(tmp_path.rglob("*.incomplete")) == []


def test_a_downloader_that_dies_is_explained(hub, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(LoadError, match="ended with status 1; try again"):
        resolve("org/repo")
