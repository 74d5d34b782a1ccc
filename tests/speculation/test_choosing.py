"""Which drafter a model gets, and which are refused."""

import pytest

from llama_actors import MTP, Draft, LoadError, PromptLookup, _native
from tests.embeddings.encoders import write_encoder
from tests.speculation.drafters import write_assistant, write_dflash, write_eagle3, write_gemma4
from tests.support import tiny
from tests.support.driving import open_tiny

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("speculation", "loads_head", "drafter"),
    [
        ("auto", True, "mtp"),
        (MTP(), True, "mtp"),
        ("off", False, None),
        (PromptLookup(), False, "prompt_lookup"),
    ],
)
async def test_a_models_own_head_is_loaded_exactly_when_it_is_needed(
    hybrid, monkeypatch, speculation, loads_head, drafter
):
    loads, load = [], _native.Model
    monkeypatch.setattr(
        _native, "Model", lambda path, **options: loads.append(options) or load(path, **options)
    )
    async with open_tiny(hybrid, speculation=speculation) as model:
        assert (loads[-1]["load_mtp"], model.info.drafter) == (loads_head, drafter)


def write_trunk(path):
    return tiny.write_hybrid(path, head=False)


def write_sidecar(path, **options):
    return tiny.write_hybrid(path, trunk=False, **options)


def write_rubbish(path):
    path.write_bytes(b"GGUF")
    return path


@pytest.mark.parametrize(
    ("write_model", "name", "write_head", "drafter"),
    [
        (write_trunk, "mtp-Tiny-1B-Q8_0.gguf", write_sidecar, "mtp"),
        (write_gemma4, "Tiny-1B-assistant-F16.gguf", write_assistant, "mtp"),
        (tiny.write_dense, "eagle3-Tiny-1B-BF16.gguf", write_eagle3, "eagle3"),
        (tiny.write_dense, "Tiny-1B-DFlash.gguf", write_dflash, "dflash"),
        (write_trunk, "notes.gguf", write_sidecar, "prompt_lookup"),
        (tiny.write_dense, "eagle3-Other-1B.gguf", write_eagle3, "prompt_lookup"),
        (write_trunk, "Tiny-1B-MTP.gguf", tiny.write_hybrid, "prompt_lookup"),
        (tiny.write_dense, "Tiny-1B-assistant.gguf", write_assistant, "prompt_lookup"),
        (tiny.write_dense, "mtp-Tiny-1B.gguf", write_rubbish, "prompt_lookup"),
    ],
)
async def test_auto_takes_a_head_that_is_beside_its_model(tmp_path, write_model, name, write_head, drafter):
    write_head(tmp_path / name)
    async with open_tiny(write_model(tmp_path / "Tiny-1B-Q4_K_M.gguf"), speculation="auto") as model:
        assert model.info.drafter == drafter
        assert (await model.generate("hi", max_tokens=9)).usage.completion_tokens == 9


@pytest.mark.parametrize(
    ("write_model", "write_head", "message"),
    [
        (tiny.write_dense, None, "no MTP head.*speculation='auto'"),
        (write_trunk, None, "no MTP head.*sidecar"),
        (write_sidecar, None, "only an MTP head"),
        (write_trunk, tiny.write_dense, "holds no MTP head"),
        (write_trunk, write_eagle3, r"holds no MTP head.*Draft\(\.\.\.\)"),
        (write_trunk, lambda path: write_sidecar(path, width=64), "64 wide.*own head"),
        (write_trunk, lambda path: write_sidecar(path, extra_tokens=["odd"]), "another vocabulary.*own head"),
        (write_trunk, write_assistant, "assistant of a Gemma 4 model"),
    ],
)
async def test_mtp_that_cannot_work_is_refused_at_open(tmp_path, write_model, write_head, message):
    head = write_head and write_head(tmp_path / "head.gguf")
    with pytest.raises(LoadError, match=message):
        async with open_tiny(write_model(tmp_path / "model.gguf"), speculation=MTP(head=head)):
            pass


@pytest.mark.parametrize(
    ("write_model", "write_drafter", "message"),
    [
        (tiny.write_dense, lambda path: tiny.write_dense(path, extra_tokens=["odd"]), "another vocabulary"),
        (lambda path: tiny.write_dense(path, extra_tokens=["odd"]), write_eagle3, "another vocabulary"),
        (tiny.write_dense, write_encoder, "is an embedding model"),
        (tiny.write_dense, lambda path: path, "drafter.gguf"),
        (tiny.write_dense, write_rubbish, "drafter.gguf"),
        (lambda path: tiny.write_dense(path, width=64), write_dflash, "128 wide, and this one is 64"),
        (tiny.write_dense, lambda path: write_eagle3(path, (0, 1, 7)), "reads layer 7"),
        (tiny.write_dense, lambda path: write_dflash(path, (0, 2)), "reads layer 2"),
        (tiny.write_sliding_window, write_eagle3, "layers of a gemma3 model"),
        (write_eagle3, tiny.write_dense, "only a drafter"),
        (write_assistant, tiny.write_dense, "only a drafter"),
    ],
)
async def test_a_draft_that_cannot_work_is_refused_at_open(tmp_path, write_model, write_drafter, message):
    speculation = Draft(write_drafter(tmp_path / "drafter.gguf"))
    with pytest.raises(LoadError, match=message):
        async with open_tiny(write_model(tmp_path / "model.gguf"), speculation=speculation):
            pass


@pytest.mark.parametrize(
    ("arguments", "error"), [((None,), TypeError), (("a", 0), ValueError), (("a", "many"), TypeError)]
)
def test_a_draft_checks_its_arguments(arguments, error):
    with pytest.raises(error, match=r"source|draft_tokens"):
        Draft(*arguments)
