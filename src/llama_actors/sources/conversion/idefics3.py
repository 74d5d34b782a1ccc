"""Idefics3, which SmolVLM is: a Llama, and a SigLIP vision encoder that becomes its projector."""

import math
from typing import Annotated

import gguf
import msgspec

from llama_actors.errors import LoadError
from llama_actors.sources.checkpoint import Checkpoint
from llama_actors.sources.conversion import llama
from llama_actors.sources.conversion.plan import Plan, Positive, Size, Tensor, layer
from llama_actors.sources.conversion.vocabulary import Vocabulary

_TEXT_TENSORS = r"model\.text_model\..*|lm_head\.weight"
_VISION_TENSORS = r"model\.(vision_model|connector)\..*"
_IMAGE_TOKENS = ("<fake_token_around_image>", "<global-img>")  # libmtmd puts these around the tiles.
_LANCZOS = 1  # Pillow's number for the filter that libmtmd resizes with.

_Mean = Annotated[float, msgspec.Meta(gt=-1e38, lt=1e38)]


class _Text(llama.Config, kw_only=True):
    """Here and below, the defaults are those of transformers, which leaves them out of a nested config."""

    model_type: str = "llama"
    vocab_size: Size = 32_000
    hidden_size: Size = 4096
    intermediate_size: Size = 11_008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    max_position_embeddings: Size = 2048


class _Vision(msgspec.Struct):
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 16
    num_channels: Size = 3
    image_size: Size = 224
    patch_size: Size = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size


class _Config(msgspec.Struct):
    text_config: _Text
    vision_config: _Vision = msgspec.field(default_factory=_Vision)
    architectures: list[str] | None = None
    scale_factor: Size = 2
    tie_word_embeddings: bool = False


class _Edge(msgspec.Struct, frozen=True):
    longest_edge: Size


class _Preprocessor(msgspec.Struct):
    size: _Edge = _Edge(4 * 364)
    max_image_size: _Edge = _Edge(364)
    resample: int = _LANCZOS
    rescale_factor: float = 1 / 255
    image_mean: tuple[_Mean, _Mean, _Mean] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    do_resize: bool = True
    do_image_splitting: bool = True
    do_rescale: bool = True
    do_normalize: bool = True


class _Processor(msgspec.Struct):
    """processor_config.json, and chat_template.json, which holds one field of it."""

    image_processor: _Preprocessor | None = None  # transformers 5 keeps it here.
    image_seq_len: int | None = None
    chat_template: str | None = None


def describe(checkpoint: Checkpoint) -> Plan:
    """The text model. It opens even if the projector would be refused."""
    config = _read_config(checkpoint)
    text = config.text_config
    text.tie_word_embeddings |= config.tie_word_embeddings
    # The processor writes the prompts, so its template wins over the tokenizer's.
    template = _read_processor(checkpoint, "chat_template.json").chat_template
    template = template or _read_processor(checkpoint).chat_template
    plan = llama.describe_decoder(checkpoint, text, prefix="model.text_model", template=template)
    plan.unused += f"|{_VISION_TENSORS}"
    return plan


def describe_projector(checkpoint: Checkpoint) -> Plan:
    config, processor = _read_config(checkpoint), _read_processor(checkpoint)
    preprocessor = processor.image_processor or checkpoint.read("preprocessor_config.json", _Preprocessor)
    vision = config.vision_config
    _check_encoder(checkpoint, config)
    _check_preprocessor(checkpoint, preprocessor, vision)
    _check_prompt(checkpoint, config, processor)

    writer = gguf.GGUFWriter(None, "clip")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_name(checkpoint.title)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config.text_config.hidden_size)
    writer.add_vision_projector_scale_factor(config.scale_factor)
    writer.add_vision_image_size(vision.image_size)
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_feed_forward_length(vision.intermediate_size)
    writer.add_vision_block_count(vision.num_hidden_layers)
    writer.add_vision_head_count(vision.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    writer.add_vision_use_gelu(True)
    writer.add_vision_preproc_image_size(preprocessor.size.longest_edge)
    writer.add_vision_image_mean(preprocessor.image_mean if preprocessor.do_normalize else [0.0] * 3)
    writer.add_vision_image_std(preprocessor.image_std if preprocessor.do_normalize else [1.0] * 3)
    return Plan(writer, _tensors(config), unused=_TEXT_TENSORS)


def _read_config(checkpoint: Checkpoint) -> _Config:
    config = checkpoint.read("config.json", _Config)
    for architecture in config.architectures or []:
        if architecture != "Idefics3ForConditionalGeneration":
            raise checkpoint.refusal(f"architecture, {architecture}")
    if config.text_config.model_type != "llama":
        raise checkpoint.refusal(f"text model, {config.text_config.model_type!r} (llama converts)")
    return config


def _read_processor(checkpoint: Checkpoint, name: str = "processor_config.json") -> _Processor:
    return checkpoint.read(name, _Processor, _Processor())


def _check_encoder(checkpoint: Checkpoint, config: _Config) -> None:
    vision = config.vision_config
    if vision.hidden_act not in ("gelu_pytorch_tanh", "gelu_new"):
        raise checkpoint.refusal(f"vision encoder's activation, {vision.hidden_act!r}")
    if vision.num_channels != 3:
        raise checkpoint.refusal(f"{vision.num_channels}-channel images")
    if vision.hidden_size % vision.num_attention_heads:
        raise checkpoint.refusal("vision encoder's uneven attention heads")
    if vision.image_size % (vision.patch_size * config.scale_factor):
        raise checkpoint.refusal("tiles, which do not divide into whole groups of patches")
    # libmtmd would take this for an old file, in which the two layers have each other's names.
    if vision.intermediate_size == vision.hidden_size:
        raise checkpoint.refusal("vision encoder's square feed-forward layers")


def _check_preprocessor(checkpoint: Checkpoint, preprocessor: _Preprocessor, vision: _Vision) -> None:
    if not (preprocessor.do_resize and preprocessor.do_image_splitting):
        raise checkpoint.refusal("preprocessor, which does not resize images and split them into tiles")
    if preprocessor.resample != _LANCZOS:
        raise checkpoint.refusal(f"resampling filter, {preprocessor.resample} (Lanczos converts)")
    if not preprocessor.do_rescale or not math.isclose(preprocessor.rescale_factor, 1 / 255, rel_tol=1e-6):
        raise checkpoint.refusal("pixel scale, which is not 1/255")
    if (tile_size := preprocessor.max_image_size.longest_edge) != vision.image_size:
        raise checkpoint.refusal(f"tiles of {tile_size} pixels, for an encoder of {vision.image_size}")


def _check_prompt(checkpoint: Checkpoint, config: _Config, processor: _Processor) -> None:
    tile_tokens = (config.vision_config.patches_per_side // config.scale_factor) ** 2
    if processor.image_seq_len not in (None, tile_tokens):
        raise LoadError(
            f"image_seq_len in {checkpoint.name} is {processor.image_seq_len}, where config.json implies "
            f"{tile_tokens}; use the processor_config.json that was saved with these weights"
        )
    vocabulary = Vocabulary(checkpoint, config.text_config.vocab_size)
    for token in _IMAGE_TOKENS:
        if token not in vocabulary.ids:
            raise checkpoint.refusal(f"tokenizer, in which {token} is not one token")


def _tensors(config: _Config) -> dict[str, Tensor]:
    vision, encoder = config.vision_config, "model.vision_model"
    width, inner, patch = vision.hidden_size, vision.intermediate_size, vision.patch_size
    tensors = {
        f"{encoder}.embeddings.{source}": Tensor(f"v.{target}", shape, "full")
        for source, target, shape in [
            ("patch_embedding.weight", "patch_embd.weight", (width, 3, patch, patch)),
            ("patch_embedding.bias", "patch_embd.bias", (width,)),
            ("position_embedding.weight", "position_embd.weight", (vision.patches_per_side**2, width)),
        ]
    }
    for index in range(vision.num_hidden_layers):
        for source, target, shape in [
            ("layer_norm1", "ln1", (width,)),
            ("self_attn.q_proj", "attn_q", (width, width)),
            ("self_attn.k_proj", "attn_k", (width, width)),
            ("self_attn.v_proj", "attn_v", (width, width)),
            ("self_attn.out_proj", "attn_out", (width, width)),
            ("layer_norm2", "ln2", (width,)),
            ("mlp.fc1", "ffn_up", (inner, width)),
            ("mlp.fc2", "ffn_down", (width, inner)),
        ]:
            tensors |= layer(
                f"{encoder}.encoder.layers.{index}.{source}", f"v.blk.{index}.{target}", shape, bias=True
            )
    tensors |= layer(f"{encoder}.post_layernorm", "v.post_ln", (width,), bias=True)
    projection = (config.text_config.hidden_size, width * config.scale_factor**2)
    return tensors | layer("model.connector.modality_projection.proj", "mm.model.fc", projection, bias=False)
