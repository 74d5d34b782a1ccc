"""A tiny model and a drafter for it, of each kind. See tests/support/tiny.py for the rings.

Every drafter keeps to the ring, so it is right whenever its model does. Rolling an embedding by one place
gives that of the next word, and the heads do so to what they read of the model.
"""

import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from llama_actors import MTP, Draft
from tests.support import tiny
from tests.support.driving import gather, open_tiny
from tests.support.tiny import HEAD, HEADS, WIDTH, Builder, words

SAME = np.eye(WIDTH)
NOTHING = np.zeros((WIDTH, WIDTH))


def rolled(places=1):
    return np.roll(SAME, places, axis=0)


def write_several_heads(path):
    """Each head turns its output by another ten places, which only it undoes. So no other can stand in."""
    model = Builder(path, "step35", 5, seed=1)
    model.numbers(nextn_predict_layers=3, expert_feed_forward_length=32)
    model.numbers("attention.", sliding_window=32)
    model.writer.add_sliding_window_pattern([False, True, True, True, True])
    norms = model.norms("attn_norm", "ffn_norm")
    for layer in range(2):
        model.add(f"blk.{layer}.", norms | model.attention(3) | model.feed_forward(1.5))
    for head in range(3):
        nextn = model.norms("nextn.enorm", "nextn.hnorm") | {
            "nextn.eh_proj": np.hstack([NOTHING, rolled(11)]),
            "nextn.shared_head_head": np.roll(model.tables["output"], 10 * (head + 1), axis=1),
        }
        model.add(f"blk.{2 + head}.", norms | model.attention(1) | model.feed_forward(0.05) | nextn)
    model.finish()
    return path


def _gemma4(path, architecture, pattern, **options):
    model = Builder(path, architecture, len(pattern), seed=1, **options)
    model.numbers("attention.", sliding_window=32, key_length_swa=HEAD, value_length_swa=HEAD)
    model.writer.add_sliding_window_pattern(pattern)
    model.add("", {"rope_freqs": np.ones(HEAD // 2)})
    return model


def _gemma4_layer(model, loudness):
    loud = {name: np.full(model.width, loudness) for name in ("post_attention_norm", "post_ffw_norm")}
    norms = model.norms("attn_norm", "ffn_norm") | {"attn_q_norm": np.full(HEAD, 0.3)} | loud
    return norms | model.attention(1) | model.feed_forward(1)


def write_gemma4(path):
    model = _gemma4(path, "gemma4", [True, True, True, False])
    model.numbers(embedding_length_per_layer_input=0)
    for layer in range(4):
        model.add(f"blk.{layer}.", _gemma4_layer(model, 8.0) | model.norms("attn_k_norm", size=HEAD))
    model.finish()
    return path


def write_assistant(path):
    """llama.cpp needs it to differ in width from its model. It has no keys or values of its own."""
    model = _gemma4(path, "gemma4-assistant", [True, False], width=2 * WIDTH, tables=())
    model.numbers(nextn_predict_layers=2, embedding_length_out=WIDTH)
    widen = np.vstack([SAME, NOTHING])
    model.add(
        "",
        {
            "token_embd": Builder(None, "llama", 1, seed=1).tables["output"] @ widen.T,
            "nextn.pre_projection": widen @ np.hstack([NOTHING, rolled()]),
            "nextn.post_projection": widen.T,
        },
    )
    for layer in range(2):
        tensors = _gemma4_layer(model, 0.3) | {"layer_output_scale": np.ones(1)}
        del tensors["attn_k"], tensors["attn_v"]
        model.add(f"blk.{layer}.", tensors)
    model.finish()
    return path


def _reading_layers(path, architecture, layers, target_layers):
    """It takes the token's embedding from the first of the model's layers, and some noise from the others."""
    model = Builder(path, architecture, layers, seed=1, kv_heads=HEADS, tables=())
    model.writer.add_array(f"{architecture}.target_layers", list(target_layers))
    model.add("", {"fc": np.hstack([SAME, *(model.matrix(WIDTH, WIDTH, 0.05) for _ in target_layers[1:])])})
    return model


def write_eagle3(path, target_layers=(0, 1, 1), target_width=WIDTH):
    """It attends mostly to its own position, whose value swaps the hidden row for the next word's."""
    model = _reading_layers(path, "eagle3", 1, target_layers)
    model.numbers(target_hidden_size=target_width)
    attention = {
        "attn_q": np.hstack([SAME, SAME]) * 1.5,
        "attn_k": np.hstack([SAME, SAME]) * 1.5,
        "attn_v": np.hstack([NOTHING, rolled() - SAME]),
        "attn_output": SAME,
    }
    norms = model.norms("attn_norm", "attn_norm_2", "ffn_norm")
    model.add("blk.0.", norms | attention | model.feed_forward(0.05))
    model.finish()
    return path


def write_dflash(path, target_layers=(0, 1), window=3):
    """Its first layer averages a window of three, in which masks count for nothing and the model's features
    count most. So the first draft follows from the features, the second from the pending token, and the rest
    are wrong. Without a window all are wrong, and depend on the whole of its memory."""
    model = _reading_layers(path, "dflash", 2, target_layers)
    model.numbers(block_size=6)
    if window:
        model.numbers("attention.", sliding_window=window)
        model.writer.add_sliding_window_pattern([True, False])
    model.writer.add_mask_token_id(0)
    model.tables["token_embd"][0] = 0
    model.add("", {"token_embd": model.tables["token_embd"], "enc.output_norm": np.full(WIDTH, 3)})
    norms = model.norms("attn_norm", "ffn_norm") | model.norms("attn_q_norm", "attn_k_norm", size=HEAD)
    for layer, (queries, output) in enumerate([(NOTHING, rolled()), (SAME, 0.02 * SAME)]):
        attention = {"attn_q": queries, "attn_k": SAME, "attn_v": SAME, "attn_output": output}
        model.add(f"blk.{layer}.", norms | attention | model.feed_forward(0.01))
    model.finish()
    return path


class Pair(NamedTuple):
    model: Path
    drafter: Path | None
    """None if it is in the model's file."""
    kind: str
    inputs: str
    """A part of the name of each tensor through which the drafter learns anything."""

    def speculation(self, draft_tokens=3):
        if self.drafter:
            return Draft(self.drafter, draft_tokens)
        return "auto" if draft_tokens == "auto" else MTP(draft_tokens)

    def without_inputs(self, folder):
        path = Path(shutil.copy(self.drafter or self.model, folder / "without-inputs.gguf"))
        for tensor in gguf.GGUFReader(path, "r+").tensors:
            if self.inputs in tensor.name:
                tensor.data[...] = 0
        return self._replace(drafter=path) if self.drafter else self._replace(model=path)


_WRITERS = {
    "small model": (tiny.write_dense, tiny.write_sliding_window, "model", "token_embd"),
    "recurrent small model": (tiny.write_dense, tiny.write_hybrid, "model", "token_embd"),
    "hybrid's small model": (tiny.write_hybrid, tiny.write_dense, "model", "token_embd"),
    "one head": (tiny.write_hybrid, None, "mtp", "eh_proj"),
    "sidecar": (
        partial(tiny.write_hybrid, head=False),
        partial(tiny.write_hybrid, trunk=False),
        "mtp",
        "eh_proj",
    ),
    "several heads": (write_several_heads, None, "mtp", "eh_proj"),
    "assistant": (write_gemma4, write_assistant, "mtp", "pre_projection"),
    "eagle3": (tiny.write_dense, write_eagle3, "eagle3", "fc"),
    "hybrid's eagle3": (tiny.write_hybrid, partial(write_eagle3, target_layers=(0, 2, 4)), "eagle3", "fc"),
    "dflash": (tiny.write_dense, write_dflash, "dflash", "fc"),
}
NAMES = list(_WRITERS)


def write_pair(name, folder):
    write_model, write_drafter, kind, inputs = _WRITERS[name]
    drafter = write_drafter and write_drafter(folder / "drafter.gguf")
    return Pair(write_model(folder / "model.gguf"), drafter, kind, inputs)


async def replies(path, count, options, **model_options):
    """Prompts of very different lengths, so that some draft while others are still being read."""
    async with open_tiny(path, slots=8, **model_options) as model:
        results = await gather(
            *(model.generate(words(5 + 60 * seed, seed), **options) for seed in range(count))
        )
        stats = model.stats()
    assert stats.drafted_tokens == sum(reply.usage.drafted_tokens for reply in results)
    assert stats.accepted_tokens == sum(reply.usage.accepted_tokens for reply in results)
    return results, stats.accepted_tokens / max(stats.drafted_tokens, 1)
