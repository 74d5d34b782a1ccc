import json
import struct
from contextlib import closing

import gguf
import pytest

from llama_actors.errors import LoadError
from llama_actors.progress import Progress
from llama_actors.sources import resolve, resolve_projector
from llama_actors.sources.files import read_metadata
from llama_actors.sources.projectors import choose_projector
from tests.sources.checkpoints import EMPTY_GGUF

MODEL = "Name-4B-Q4_K_M.gguf"
FILES = {MODEL: EMPTY_GGUF, "mmproj-BF16.gguf": EMPTY_GGUF, "mmproj-F16.gguf": EMPTY_GGUF + b"first"}


def save(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(EMPTY_GGUF)
    return [folder / name for name in names]


def save_header(path, architecture, metadata):
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        writer.add_tags(["an array", "before the rest"])
        for key, value in metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
    return path


def save_model(path, width=64, title=""):
    return save_header(path, "llama", {"llama.embedding_length": width, "general.name": title})


def save_projector(path, width=64, title=""):
    metadata = {"general.type": "mmproj", "clip.vision.projection_dim": width, "general.name": title}
    return save_header(path, "clip", metadata)


def never(progress):
    pytest.fail("the hub was asked")


@pytest.mark.parametrize(
    ("model", "projector", "others"),
    [
        (MODEL, "mmproj-F16.gguf", ["mmproj-BF16.gguf", "mmproj-F32.gguf", "Name-4B-UD-Q8_K_XL.gguf"]),
        (MODEL, "mmproj-model-f16.gguf", ["Name-4B.i1-IQ2_XXS.gguf", "._mmproj-F16.gguf"]),
        (MODEL, "mmproj-Name-4B-Q8_0.gguf", ["Name-8B-Q4_K_M.gguf", "mmproj-Name-8B-f16.gguf"]),
        (MODEL, "Name-4B.mmproj-f16.gguf", ["Name-4B.mmproj-Q8_0.gguf", "mmproj-F16.gguf"]),
        (MODEL, "Name-4B-mmproj-BF16.gguf", ["Name-4B-mmproj-F32.gguf", "mmproj-Name-F16.gguf"]),
        (MODEL, "name_4b_mmproj_fp16.gguf", ["name_4b_mmproj_bf16.gguf"]),
        (MODEL, "mmproj-F16.gguf", ["Other-Q4_0.gguf", "mmproj-Other-F16.gguf", "mtp-Name-Q4_0.gguf"]),
        ("org_Name-4B-tuned-Q8_0.gguf", "mmproj-Name-4B-f16.gguf", [MODEL]),
        ("ggml-model-Q4_K_M.gguf", "mmproj-model-f16.gguf", ["ggml-model-f16.gguf"]),
        ("Q8_0/Name-Q8_0.gguf", "mmproj-F16.gguf", ["Name-Q4_0.gguf"]),
        ("UD-Q4_K_XL/Name-UD-Q4_K_XL.gguf", "mmproj-Name-F16.gguf", []),
        ("4B/model.gguf", "4B/mmproj-Q8_0.gguf", ["8B/model.gguf", "8B/mmproj-F16.gguf", "mmproj-F16.gguf"]),
        (MODEL, None, []),
        (MODEL, None, ["Other-Q4_0.gguf", "mmproj-Other-F16.gguf"]),
        ("text/model.gguf", None, ["vision/model.gguf", "vision/mmproj-F16.gguf"]),
    ],
)
def test_publishers_names_give_the_same_projector_here_and_on_the_hub(model, projector, others, tmp_path):
    names = [model, *others, *filter(None, [projector])]
    save(tmp_path, *names)
    assert choose_projector(model, names, where="org/repo") == projector
    assert resolve_projector(tmp_path / model) == (projector and tmp_path / projector)


@pytest.mark.parametrize(
    ("model", "projector"),
    [
        ("Qwen3-8B-Q4_0.gguf", "mmproj-Qwen3-VL-8B-F16.gguf"),
        ("Qwen3.5-4B-Q4_0.gguf", "mmproj-Qwen3-F16.gguf"),
        ("SmolVLM-256M-Instruct-Q8_0.gguf", "mmproj-SmolVLM-Instruct-f16.gguf"),
        ("Tuned-Q4_0.gguf", "mmproj-Base-f16.gguf"),
    ],
)
def test_a_projector_with_another_name_is_taken_only_on_its_publishers_word(model, projector, tmp_path):
    assert resolve_projector(save(tmp_path, model, projector)[0]) is None
    assert choose_projector(model, [model, projector], where="org/repo") == projector
    assert choose_projector(model, [model, projector], where="org/repo", is_whole=False) is None


def test_a_repository_with_projectors_of_two_other_names_needs_a_choice():
    with pytest.raises(LoadError, match=r"org/repo.*mmproj-a.gguf, mmproj-b.gguf.*projector="):
        choose_projector(MODEL, [MODEL, "mmproj-a.gguf", "mmproj-b.gguf"], where="org/repo")


@pytest.mark.parametrize("other", ["Other-Q4_0.gguf", "mmproj-model-f16.gguf", "mmproj-F16 (1).gguf"])
def test_a_nameless_projector_that_could_be_anothers_needs_a_choice(other, tmp_path):
    model, *_ = save(tmp_path, MODEL, "mmproj-F16.gguf", other)
    with pytest.raises(LoadError, match=r"found .*mmproj-F16.gguf.*projector="):
        resolve_projector(model)


def test_a_folder_gives_the_projector_of_the_model_that_the_quantization_chooses(tmp_path):
    *_, first, second = save(
        tmp_path, "a-Q4_0.gguf", "b-Q8_0.gguf", "mmproj-a-Q8_0.gguf", "mmproj-b-Q4_0.gguf"
    )
    assert [resolve_projector(tmp_path, quantization=tag) for tag in ["Q4_0", "Q8_0"]] == [first, second]
    with pytest.raises(LoadError, match="several models"):
        resolve_projector(tmp_path)


def test_width_tells_whose_a_nameless_projector_is(tmp_path):
    narrow, wide = save_model(tmp_path / "a.gguf", 64), save_model(tmp_path / "b.gguf", 128)
    projector = save_projector(tmp_path / "mmproj-F16.gguf", 128)
    assert [resolve_projector(narrow), resolve_projector(wide)] == [None, projector]


def test_the_name_in_its_metadata_tells_whose_a_nameless_projector_is(tmp_path):
    text, vision = save_model(tmp_path / "Name-8B.gguf"), save_model(tmp_path / "x.gguf", title="Name VL 8B")
    projector = save_projector(tmp_path / "mmproj-F16.gguf", title="Name-Vl-8B")
    assert [resolve_projector(text), resolve_projector(vision)] == [None, projector]


def test_a_nameless_projector_whose_metadata_names_an_absent_model_needs_a_choice(tmp_path):
    save_projector(tmp_path / "mmproj-F16.gguf", title="Name VL 4B")
    with pytest.raises(LoadError, match=r"found mmproj-F16\.gguf.*projector="):
        resolve_projector(save_model(tmp_path / MODEL, title="Name 4B"))


def test_an_old_projectors_width_and_name_are_not_believed(tmp_path):
    metadata = {"general.name": "clip-vit-large", "clip.vision.projection_dim": 768}
    projector = save_header(tmp_path / "mmproj-model-f16.gguf", "clip", metadata)
    assert resolve_projector(save_model(tmp_path / MODEL, title="Name 4B")) == projector


def test_a_projector_for_audio_alone_is_passed_over(tmp_path):
    save_header(tmp_path / "mmproj-F16.gguf", "clip", {"clip.has_audio_encoder": True})
    assert resolve_projector(save_model(tmp_path / MODEL)) is None


@pytest.mark.parametrize("name", ["mmproj-F16.gguf", "Name-4B-vision.gguf"])
def test_a_projector_is_never_the_model_whatever_its_name(name, tmp_path):
    model, projector = save_model(tmp_path / MODEL), save_projector(tmp_path / name)
    assert resolve(tmp_path) == model
    assert resolve_projector(tmp_path) == resolve_projector(projector) == projector
    with pytest.raises(LoadError, match=f"{name} is a projector, not a model"):
        resolve(projector)


def test_a_damaged_projector_is_named_with_its_fault(tmp_path):
    model, projector = save(tmp_path, MODEL, "mmproj-F16.gguf")
    projector.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(LoadError, match=r"mmproj-F16\.gguf is a Git LFS pointer"):
        resolve_projector(model)


@pytest.mark.parametrize(
    "value",
    [
        struct.pack("<IQ", 8, 2**64 - 1),
        struct.pack("<IQ", 8, 2**40),
        struct.pack("<IIQ", 9, 0, 2**60),
        struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000,
        struct.pack("<I", 99),
    ],
    ids=["endless string", "long string", "long array", "deep array", "unknown type"],
)
def test_metadata_is_read_as_far_as_it_makes_sense(value, tmp_path):
    entries = struct.pack("<Q1sIB", 1, b"a", 0, 7) + struct.pack("<Q1s", 1, b"b") + value
    (tmp_path / MODEL).write_bytes(struct.pack("<4sIQQ", b"GGUF", 3, 0, 2) + entries)
    assert read_metadata(tmp_path / MODEL) == {"a": 7}


@pytest.mark.parametrize("source", ["org/repo", f"https://huggingface.co/org/repo/blob/main/{MODEL}"])
def test_a_projector_is_downloaded_only_on_demand_and_once(source, hub):
    hub.publish("org/repo", FILES)
    model, readings = resolve(source), []
    assert hub.downloads == [MODEL]
    assert resolve_projector(source, report=readings.append) == model.with_name("mmproj-F16.gguf")
    assert hub.downloads == [MODEL, "mmproj-F16.gguf"]
    size = len(FILES["mmproj-F16.gguf"])
    assert readings[-1] == Progress("download", size, size)
    assert resolve_projector(source, report=never) == model.with_name("mmproj-F16.gguf")


def test_a_split_model_in_a_folder_gets_the_projector_above_it(hub):
    parts = {f"Q8_0/Name-4B-Q8_0-0000{part}-of-00002.gguf": EMPTY_GGUF for part in (1, 2)}
    hub.publish("org/repo", FILES | parts)
    projector = resolve_projector("org/repo:Q8_0")
    assert projector == resolve("org/repo:Q8_0").parent.parent / "mmproj-F16.gguf"


def test_the_projector_comes_from_the_models_commit_after_the_branch_has_moved(hub):
    hub.publish("org/repo", FILES)
    resolve("org/repo")
    hub.publish("org/repo", FILES | {"mmproj-F16.gguf": EMPTY_GGUF + b"second"}, "later")
    hub.moved["main"] = "later"
    assert resolve_projector("org/repo").read_bytes().endswith(b"first")


def test_that_a_repository_has_no_projector_is_known_without_asking_again(hub):
    hub.publish("org/repo", {MODEL: EMPTY_GGUF})
    resolve("org/repo")
    assert resolve_projector("org/repo", report=never) is None


@pytest.mark.parametrize("files", [FILES, {MODEL: EMPTY_GGUF}], ids=["projector", "none"])
def test_the_hub_is_asked_once_about_a_download_of_the_first_release(files, hub, cache):
    hub.publish("org/repo", files)
    model = resolve("org/repo")
    [record] = (cache / "downloads").iterdir()
    record.write_text(json.dumps({"snapshot": str(model.parent), "files": [MODEL]}))
    expected = model.with_name("mmproj-F16.gguf") if files is FILES else None
    assert resolve_projector("org/repo") == resolve_projector("org/repo", report=never) == expected


@pytest.mark.parametrize("has_receipt", [True, False])
def test_offline_a_cached_projector_is_used_and_a_missing_one_is_explained(
    has_receipt, hub, cache, monkeypatch
):
    for repository in ("org/whole", "org/text"):
        hub.publish(repository, FILES)
    projector = resolve_projector("org/whole")
    resolve("org/text")
    if not has_receipt:
        for record in (cache / "downloads").iterdir():
            record.unlink()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert resolve_projector("org/whole") == projector
    with pytest.raises(LoadError, match=r"HF_HUB_OFFLINE is set.*pull --projector"):
        resolve_projector("org/text")


def test_a_link_to_a_projector_gives_that_projector_and_no_model(hub):
    hub.publish("org/repo", FILES)
    link = "https://huggingface.co/org/repo/blob/main/mmproj-BF16.gguf"
    with pytest.raises(LoadError, match="is a projector, not a model"):
        resolve(link)
    assert hub.downloads == []
    assert [resolve_projector(link).name] == hub.downloads == ["mmproj-BF16.gguf"]


def test_a_projectors_download_can_be_cancelled_and_tried_again(hub):
    def cancel_once_stalled(progress):
        if hub.stalled.is_set():
            raise InterruptedError

    hub.publish("org/repo", FILES)
    resolve("org/repo")
    hub.stalls = True
    with pytest.raises(InterruptedError):
        resolve_projector("org/repo", report=cancel_once_stalled)
    hub.stalls = False
    assert resolve_projector("org/repo").read_bytes() == FILES["mmproj-F16.gguf"]
