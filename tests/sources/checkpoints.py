"""Tiny checkpoints, saved as transformers saves them, and the means to read what they become."""

import json
import struct

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

EMPTY_GGUF = struct.pack("<4sIQQ", b"GGUF", 3, 0, 0)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
SPECIAL = ["<s>", "</s>", "<stop>", "<halt>", "<cease>", "<|im_end|>"]
TEMPLATE = "{% for message in messages %}«{{ message.content }}»\n{% endfor %}"


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def edit(path, **changes):
    write_json(path, (json.loads(path.read_bytes()) if path.exists() else {}) | changes)


def edit_weights(folder, changes):
    """Add or replace tensors, and remove those given as None."""
    weights = load_file(folder / "model.safetensors") | changes
    save_file(
        {name: value for name, value in weights.items() if value is not None}, folder / "model.safetensors"
    )


def framing(*names):
    """A post-processor that puts the named tokens around the text, "A"."""
    pieces = [{"Sequence" if name == "A" else "SpecialToken": {"id": name}} for name in names]
    return {"type": "TemplateProcessing", "single": pieces}


def save_modules(folder, *kinds, **pooling):
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, 1))]
    types = [f"sentence_transformers.models.{kind}" for kind in ["Transformer", *kinds]]
    write_json(folder / "modules.json", [{"path": p, "type": t} for p, t in zip(paths, types, strict=True)])
    write_json(folder / "1_Pooling/config.json", pooling)


def save_llama(folder):
    shapes = {"model.embed_tokens": (16, 32), "model.norm": (32,)}
    for name, shape in {
        "input_layernorm": (32,),
        "post_attention_layernorm": (32,),
        "self_attn.q_proj": (32, 32),
        "self_attn.k_proj": (16, 32),
        "self_attn.v_proj": (16, 32),
        "self_attn.o_proj": (32, 32),
        "mlp.gate_proj": (48, 32),
        "mlp.up_proj": (48, 32),
        "mlp.down_proj": (32, 48),
    }.items():
        shapes[f"model.layers.0.{name}"] = shape
    _save(folder, {f"{name}.weight": shape for name, shape in shapes.items()}, "llama", "LlamaForCausalLM")
    edit(folder / "config.json", num_key_value_heads=2, tie_word_embeddings=True)
    edit(
        folder / "tokenizer.json",
        model={"type": "BPE", "vocab": {"a": 6, "b": 7, "ab": 8}, "merges": [["a", "b"]]},
        added_tokens=[*_special(SPECIAL), {"id": 9, "content": "<tool_call>", "special": False}],
        pre_tokenizer=BYTE_LEVEL,
    )
    edit(
        folder / "tokenizer_config.json",
        bos_token="<s>",
        eos_token={"content": "</s>"},
        chat_template=TEMPLATE,
    )
    return folder


def save_idefics3(folder):
    """`save_llama`'s model with a vision encoder, whose tiles of 4 by 4 patches become 4 tokens."""
    text_config = json.loads((save_llama(folder) / "config.json").read_bytes())
    weights = load_file(folder / "model.safetensors")
    weights = {name.replace("model.", "model.text_model."): value for name, value in weights.items()}
    layers = {"embeddings.patch_embedding": (16, 3, 2, 2), "post_layernorm": (16,)}
    for name, shape in {
        **{f"self_attn.{name}_proj": (16, 16) for name in ["q", "k", "v", "out"]},
        "layer_norm1": (16,),
        "layer_norm2": (16,),
        "mlp.fc1": (24, 16),
        "mlp.fc2": (16, 24),
    }.items():
        layers[f"encoder.layers.0.{name}"] = shape
    shapes = {f"model.vision_model.{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"model.vision_model.{name}.bias": shape[:1] for name, shape in layers.items()}
    shapes["model.vision_model.embeddings.position_embedding.weight"] = (16, 16)
    shapes["model.connector.modality_projection.proj.weight"] = (32, 64)
    save_file(weights | _random(shapes), folder / "model.safetensors")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    write_json(
        folder / "config.json",
        {
            "model_type": "idefics3",
            "architectures": ["Idefics3ForConditionalGeneration"],
            "text_config": text_config | {"architectures": ["VLlama3ForCausalLM"]},
            "vision_config": sizes | {"image_size": 8, "patch_size": 2},
        },
    )
    edit(folder / "preprocessor_config.json", size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
    edit(folder / "processor_config.json", image_seq_len=4)
    tokens = {"10": "<fake_token_around_image>", "11": "<global-img>"}
    added = {id_: {"content": text, "special": True} for id_, text in tokens.items()}
    edit(folder / "tokenizer_config.json", added_tokens_decoder=added)
    return folder


def save_bert(folder, *, classifier=False):
    layers = {"embeddings.LayerNorm": (32,), "pooler.dense": (32, 32)}
    for name, shape in {
        **{f"attention.self.{name}": (32, 32) for name in ["query", "key", "value"]},
        "attention.output.dense": (32, 32),
        "attention.output.LayerNorm": (32,),
        "intermediate.dense": (48, 32),
        "output.dense": (32, 48),
        "output.LayerNorm": (32,),
    }.items():
        layers[f"encoder.layer.0.{name}"] = shape
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    for name, rows in {"word": 16, "position": 64, "token_type": 2}.items():
        shapes[f"embeddings.{name}_embeddings.weight"] = (rows, 32)
    if classifier:
        shapes = {f"bert.{name}": shape for name, shape in shapes.items()}
        shapes |= {"classifier.weight": (1, 32), "classifier.bias": (1,)}
    _save(folder, shapes, "bert", "BertForSequenceClassification" if classifier else "BertModel")
    edit(folder / "config.json", id2label={"0": "relevance"})
    edit(
        folder / "tokenizer.json",
        model={"vocab": {"play": 3, "##ing": 4}, "unk_token": "[UNK]", "continuing_subword_prefix": "##"},
        added_tokens=_special(["[UNK]", "[CLS]", "[SEP]"]),
        normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": True,
        },
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor=framing("[CLS]", "A", "[SEP]"),
    )
    return folder


class Contents:
    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.metadata = {name: field.contents() for name, field in reader.fields.items()}
        self.types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
        self.tensors = {
            tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors
        }

    def under(self, prefix):
        return {
            key.removeprefix(prefix): value for key, value in self.metadata.items() if key.startswith(prefix)
        }


def _special(texts):
    return [{"id": id_, "content": text, "special": True} for id_, text in enumerate(texts)]


def _save(folder, shapes, model_type, architecture):
    edit(
        folder / "config.json",
        model_type=model_type,
        architectures=[architecture],
        vocab_size=16,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=64,
    )
    save_file(_random(shapes), folder / "model.safetensors")


def _random(shapes):
    random = np.random.default_rng(0)
    return {name: random.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
