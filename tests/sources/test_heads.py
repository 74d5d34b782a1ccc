import pytest

from llama_actors.errors import LoadError
from llama_actors.sources import resolve, resolve_head
from llama_actors.sources.heads import choose_head
from tests.sources.checkpoints import EMPTY_GGUF

MODEL = "Name-4B-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("others", "on_the_hub", "here"),
    [
        (["mtp-Name-4B-Q8_0.gguf", "mtp-Name-4B-F32.gguf"], "mtp-Name-4B-Q8_0.gguf", "same"),
        (["eagle3-Name-4B.gguf", "mtp-Name-4B.gguf"], "mtp-Name-4B.gguf", "same"),
        (["dflash-Name.gguf", "dflash-Name-4B.gguf", "dflash-Name-8B.gguf"], "dflash-Name-4B.gguf", "same"),
        (["mtp-F16.gguf"], "mtp-F16.gguf", None),
        (["Name-4B-assistant-F16.gguf"], None, "Name-4B-assistant-F16.gguf"),
        (["mtp-Other-4B.gguf", "mmproj-Name-4B.gguf", "Name-4B-Q8_0.gguf"], None, None),
    ],
)
def test_a_head_is_known_by_its_name(others, on_the_hub, here):
    names = [MODEL, *others]
    assert choose_head(MODEL, names, is_published=True) == on_the_hub
    assert choose_head(MODEL, names, is_published=False) == (on_the_hub if here == "same" else here)


def test_another_quantization_of_a_model_that_kept_its_head_is_not_a_head():
    names = ["Name-MTP-Q4_0.gguf", "Name-MTP-Q8_0.gguf"]
    assert choose_head(names[0], names, is_published=False) is None


def test_a_published_head_is_downloaded_only_on_demand_and_once(hub, monkeypatch):
    head = "mtp-Name-4B-Q8_0.gguf"
    for repository in ("org/whole", "org/bare"):
        hub.publish(repository, {MODEL: EMPTY_GGUF, head: EMPTY_GGUF + b"head"})
    model = resolve("org/whole")
    assert resolve_head("org/whole", is_needed=lambda: False) is None
    assert hub.downloads == [MODEL]
    assert resolve_head("org/whole") == resolve_head("org/whole") == model.with_name(head)
    assert hub.downloads == [MODEL, head]

    resolve("org/bare")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert resolve_head("org/whole") == model.with_name(head)
    with pytest.raises(LoadError, match=f"HF_HUB_OFFLINE is set.*lacks {head}"):
        resolve_head("org/bare")
