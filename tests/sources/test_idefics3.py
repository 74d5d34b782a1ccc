import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from llama_actors.errors import LoadError
from llama_actors.sources import resolve, resolve_projector
from tests.sources.checkpoints import TEMPLATE, Contents, edit, edit_weights, save_idefics3

ENCODER = "model.vision_model"


def edit_section(folder, section, **changes):
    path = folder / "config.json"
    edit(path, **{section: json.loads(path.read_bytes())[section] | changes})


def test_the_text_model_is_the_llama_within_and_no_projector_is_made(idefics3, llama, cache):
    path = resolve(idefics3)
    assert list(cache.glob("*.gguf")) == [path]
    model, plain = Contents(path), Contents(resolve(llama))
    assert model.under("llama.") == plain.under("llama.")
    assert model.types == plain.types
    assert all(np.array_equal(model.tensors[name], plain.tensors[name]) for name in plain.tensors)


def test_the_processors_template_wins_over_the_tokenizers(idefics3):
    def template():
        return Contents(resolve(idefics3)).metadata["tokenizer.chat_template"]

    assert template() == TEMPLATE
    for name in ["processor_config.json", "chat_template.json"]:
        edit(idefics3 / name, chat_template=name)
        assert template() == name
    (idefics3 / "chat_template.jinja").write_text("file")
    assert template() == "file"


def test_the_projector_describes_the_encoder_and_its_preprocessing(idefics3):
    edit(idefics3 / "preprocessor_config.json", image_mean=[0.25, 0.5, 0.75], image_std=[1, 2, 4])
    projector = Contents(resolve_projector(idefics3))
    assert projector.metadata["general.architecture"] == "clip"
    assert projector.under("clip.") == {
        "has_vision_encoder": True,
        "projector_type": "idefics3",
        "use_gelu": True,
        "vision.projection_dim": 32,
        "vision.projector.scale_factor": 2,
        "vision.image_size": 8,
        "vision.patch_size": 2,
        "vision.embedding_length": 16,
        "vision.feed_forward_length": 24,
        "vision.block_count": 1,
        "vision.attention.head_count": 2,
        "vision.attention.layer_norm_epsilon": pytest.approx(1e-6),
        "vision.preproc_image_size": 16,
        "vision.image_mean": [0.25, 0.5, 0.75],
        "vision.image_std": [1, 2, 4],
    }


def test_settings_saved_by_transformers_5_are_read_and_normalizing_can_be_off(idefics3):
    settings = json.loads((path := idefics3 / "preprocessor_config.json").read_bytes())
    path.unlink()
    edit(idefics3 / "processor_config.json", image_processor=settings | {"do_normalize": False})
    vision = Contents(resolve_projector(idefics3)).under("clip.vision.image_")
    assert (vision["mean"], vision["std"]) == ([0, 0, 0], [1, 1, 1])


@pytest.mark.parametrize(
    ("source", "target", "storage"),
    [
        (f"{ENCODER}.embeddings.patch_embedding.weight", "v.patch_embd.weight", "F32"),
        (f"{ENCODER}.embeddings.position_embedding.weight", "v.position_embd.weight", "F32"),
        (f"{ENCODER}.encoder.layers.0.self_attn.q_proj.weight", "v.blk.0.attn_q.weight", "F16"),
        (f"{ENCODER}.encoder.layers.0.mlp.fc1.weight", "v.blk.0.ffn_up.weight", "F16"),
        (f"{ENCODER}.encoder.layers.0.mlp.fc2.bias", "v.blk.0.ffn_down.bias", "F32"),
        ("model.connector.modality_projection.proj.weight", "mm.model.fc.weight", "F16"),
    ],
)
def test_the_projectors_weights_keep_their_layout(source, target, storage, idefics3):
    stored = load_file(idefics3 / "model.safetensors")[source]
    projector = Contents(resolve_projector(idefics3, quantization="Q4_0"))
    assert projector.types[target] == storage
    assert projector.tensors[target] == pytest.approx(stored, abs=1e-3)


def test_one_projector_serves_every_quantization(idefics3):
    path = resolve_projector(idefics3, quantization="F32")
    assert resolve_projector(idefics3, report=lambda progress: pytest.fail("converted again")) == path
    with pytest.raises(LoadError, match="but not to Q4_K_M"):
        resolve_projector(idefics3, quantization="Q4_K_M")


def test_a_converted_file_finds_the_projector_of_its_own_checkpoint(idefics3):
    old_model, old_projector = resolve(idefics3), resolve_projector(idefics3)
    edit(idefics3 / "preprocessor_config.json", image_mean=[0, 0, 0])
    assert resolve_projector(resolve(idefics3)) is None
    assert resolve_projector(idefics3) == resolve_projector(resolve(idefics3)) != old_projector
    assert resolve_projector(old_model) == old_projector


def test_a_text_checkpoint_has_no_projector(llama, bert):
    assert [resolve_projector(llama), resolve_projector(bert)] == [None, None]


def test_converting_a_projector_can_be_cancelled_and_leaves_nothing(idefics3, cache):
    def cancel(progress):
        if progress.done:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        resolve_projector(idefics3, report=cancel)
    assert [path for path in cache.iterdir() if path.is_file()] == []


def test_a_downloaded_checkpoint_gives_its_projector_offline(hub):
    edit(save_idefics3(hub.folder("org/vision")) / "chat_template.json", chat_template="processor")
    assert Contents(resolve("org/vision")).metadata["tokenizer.chat_template"] == "processor"
    hub.stop()
    assert Contents(resolve_projector("org/vision")).metadata["clip.vision.preproc_image_size"] == 16


@pytest.mark.parametrize(
    ("where", "changes", "message"),
    [
        ("vision_config", {"hidden_act": "quick_gelu"}, "activation, 'quick_gelu'"),
        ("vision_config", {"num_channels": 1}, "1-channel images"),
        ("vision_config", {"num_attention_heads": 3}, "uneven attention heads"),
        ("vision_config", {"intermediate_size": 16}, "square feed-forward"),
        ("config.json", {"scale_factor": 3}, "whole groups of patches"),
        ("preprocessor_config.json", {"do_image_splitting": False}, "split them into tiles"),
        ("preprocessor_config.json", {"resample": 3}, "resampling filter, 3"),
        ("preprocessor_config.json", {"rescale_factor": 1}, "pixel scale"),
        ("preprocessor_config.json", {"max_image_size": {"longest_edge": 4}}, "tiles of 4 pixels"),
        ("preprocessor_config.json", {"image_std": [0, 0, 0]}, "not valid.*image_std"),
        ("processor_config.json", {"image_seq_len": 9}, "image_seq_len .* is 9, where config.json implies 4"),
        ("tokenizer_config.json", {"added_tokens_decoder": {}}, "<fake_token_around_image> is not one token"),
    ],
)
def test_a_projector_without_an_exact_counterpart_is_refused_and_text_still_works(
    where, changes, message, idefics3
):
    if where.endswith(".json"):
        edit(idefics3 / where, **changes)
    else:
        edit_section(idefics3, where, **changes)
    with pytest.raises(LoadError, match=message):
        resolve_projector(idefics3)
    assert "output_norm.weight" in Contents(resolve(idefics3)).tensors


@pytest.mark.parametrize(
    ("changes", "feature"),
    [({"model_type": "qwen2"}, "text model, 'qwen2'"), ({"hidden_act": "gelu"}, "gelu")],
)
def test_a_text_model_that_is_no_llama_is_refused(changes, feature, idefics3):
    edit_section(idefics3, "text_config", **changes)
    with pytest.raises(LoadError, match=feature):
        resolve(idefics3)


def test_each_half_refuses_its_own_unknown_tensors(idefics3):
    names = {resolve: "model.text_model.extra", resolve_projector: "model.connector.resampler"}
    edit_weights(idefics3, {name: np.ones(8, np.float32) for name in names.values()})
    for convert, name in names.items():
        with pytest.raises(LoadError, match=f"unknown tensor {name}"):
            convert(idefics3)
