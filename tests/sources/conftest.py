import pytest

from tests.sources.checkpoints import save_bert, save_idefics3, save_llama
from tests.sources.hub_stand_in import Hub


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder of converted models, empty."""
    monkeypatch.setenv("LLAMA_ACTORS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


@pytest.fixture
def llama(tmp_path, cache):
    return save_llama(tmp_path / "tiny-llama")


@pytest.fixture
def bert(tmp_path, cache):
    return save_bert(tmp_path / "tiny-bert")


@pytest.fixture
def idefics3(tmp_path, cache):
    return save_idefics3(tmp_path / "tiny-idefics3")


@pytest.fixture
def hub(tmp_path, monkeypatch, cache):
    hub = Hub(tmp_path / "published")
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "huggingface" / "hub"))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    yield hub
    hub.stop()
