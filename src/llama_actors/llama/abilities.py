"""Decides what is safe to do with a model's cache, and measures it."""

import dataclasses
import re
from typing import Literal, NamedTuple

from llama_actors import _native
from llama_actors.engine.protocol import CacheAbilities, DrafterKind
from llama_actors.llama.drafters import Drafter, check_pair
from llama_actors.llama.hardware import Footprint

KNOWN = frozenset(
    """
    afmoe apertus arcee arctic baichuan bailingmoe bailingmoe2 bailingmoe3 beam bitnet bloom chatglm
    clover_moe codeshell cohere2 cohere2moe command-r dbrx deci deepseek deepseek2 deepseek32 deepseek4
    deepseek41 domynedge dots1 dots3note ernie4_5 ernie4_5-moe exaone exaone-moe exaone4 falcon falcon-h1
    flint gemma gemma2 gemma3 gemma3n gemma4 glm-dsa glm4 glm4moe glm5-next gpt-oss gpt2 gptneox granite
    granite_swa granitehybrid granitemoe grok grovemoe hrm_text hunyuan-dense hunyuan-moe hunyuan_vl hy_v3
    hy_v4 inkling2 internlm2 jais jais2 jamba k2-horizon kimi-k3 kimi-k31 kimi-linear kolibri1 laguna lfm2
    lfm2moe lfm3 limite llama llama4 maincoder maion-coder mamba mamba2 maple mellum metis16 mimo2 minicpm
    minicpm3 minimax-01 minimax-m2 minimax-m3 mistral-large4 mistral3 mistral4 moshi mpt muse-glimmer
    muse-spark nanbeige nemotron nemotron_h nemotron_h_moe olmo olmo2 olmoe openelm orion paddleocr
    pangu-embedded phi2 phi3 phimoe plamo plamo2 plamo3 pockettts qwen qwen2 qwen2moe qwen2vl qwen3 qwen35
    qwen35moe qwen3moe qwen3next qwen3tts qwen3vl qwen3vlmoe qwen4exp refact ricursive seed_oss smallthinker
    smollm3 spark2_5 stablelm starcoder starcoder2 step35 talkie xing4_0 xverse zaya1 zonos3
    """.split()  # noqa: SIM905 (a list would have a line for each)
)
"""Those that `make test-models` runs, and four with plain or sliding-window attention that upstream's test
cannot write: apertus, bitnet, gemma3n and step35. Any other takes the safe way in everything."""
_ONE_SEQUENCE_A_BATCH = {"plamo2"}
"""llama.cpp aborts on a second, so no probe can tell."""
_WRONG_LOGITS = {"cogvlm"}
"""Its graph does not pick out the rows that are asked for."""
_DENSE_ATTENTION = re.compile("Flash Attention.* not supported")
"""llama.cpp says only in its log that a device lacks flash attention, or its lists of cells."""


class Findings(NamedTuple):
    abilities: CacheAbilities
    bytes_per_token: int
    recurrent_bytes: int
    fixed_bytes: int
    """Whatever else each slot takes: a sliding window, or a drafter's recurrent state."""
    skips_idle_cells: bool
    """Whether attention reads only the cells of the sequences in a step."""
    drafter: DrafterKind = "prompt_lookup"

    def footprint(self, drafts: int) -> Footprint:
        """A recurrent model keeps a state for each draft."""
        return Footprint(self.bytes_per_token, self.recurrent_bytes * (1 + drafts) + self.fixed_bytes)


def probe(model: _native.Model, parameters: _native.ContextParameters) -> Findings:
    """Try a small context out. This changes `parameters` to what the model can do.

    Architectures lay out their memory in too many ways to compute its size, and some of llama.cpp's memories
    go silently wrong when they are copied. Three tokens show both. They also page the weights in, and show
    at once whether the model can run at all.
    """
    memory: Literal["attention", "sliding_window", "recurrent"]
    memory = "recurrent" if model.recurrent else "sliding_window" if model.sliding_window else "attention"
    architecture = model.metadata()["general.architecture"]
    if architecture in _WRONG_LOGITS:
        raise ValueError(
            f"llama.cpp gives the logits of the wrong tokens for the architecture {architecture}"
        )
    is_known = architecture in KNOWN
    parameters.batches = is_known and architecture not in _ONE_SEQUENCE_A_BATCH
    parameters.rewinds = memory == "attention"
    parameters.sequences, parameters.draft_tokens = 2, int(parameters.batches)
    context = _native.Context(model, parameters)

    def append(sequence: int, token: int) -> None:
        context.run([(sequence, [token % model.vocabulary_size], 0)])

    append(1, max(model.bos, 0))
    state, checkpoint = bytes(context.save(1)), bytes(context.checkpoint(1))
    context.restore(0, state)
    append(0, 100)
    window_growth = len(context.checkpoint(0)) - len(checkpoint)
    growth = len(context.save(0)) - len(state)
    try:  # Take over a busy sequence's prefix, as a request would. It must come out as it was.
        context.copy(0, 1)
        context.rewind(1, 1, None if parameters.rewinds else checkpoint)
        append(0, 101)  # llama.cpp puts some copies off until the next batch.
        is_intact = is_known and bytes(context.save(1)) == state
    except _native.NativeError:
        is_intact = False

    parameters.own_kernels = any(context.own_nodes)  # Looking for nodes in vain would slow a GPU down.

    # A checkpoint that grows has a part of the state that cannot be cut back, whatever the model reports.
    parameters.rewinds &= is_intact and not window_growth
    abilities = CacheAbilities(
        memory=memory,
        rewinds=parameters.rewinds,
        shares=is_intact,
        batches=parameters.batches,
        takes_drafts_back=context.max_drafts > 0,
    )
    recurrent_bytes = len(checkpoint) if model.recurrent else 0
    skips_idle_cells = parameters.flash_attention is not False and not any(
        map(_DENSE_ATTENTION.search, context.opening_log)
    )
    window_bytes = window_growth * model.sliding_window
    return Findings(abilities, growth - window_growth, recurrent_bytes, window_bytes, skips_idle_cells)


def probe_drafter(
    model: _native.Model, drafter: Drafter, parameters: _native.ContextParameters, alone: Findings
) -> Findings:
    """Try the pair out, once `probe` has found that the model takes drafts. It too changes `parameters`."""
    if not drafter.is_head and drafter.architecture not in KNOWN - _ONE_SEQUENCE_A_BATCH - _WRONG_LOGITS:
        raise ValueError(f"a {drafter.architecture} model is not known to be safe as a drafter")
    check_pair(model, drafter)
    context = _native.Context(model, parameters, drafter.model)
    sizes = []
    for token in range(2):
        context.run([(0, [token], 0)])
        sizes.append((len(context.save(0)), len(context.checkpoint(0))))
    context.draft([(0, 0, context.max_drafts)])

    (state, checkpoint), (longer_state, longer_checkpoint) = sizes
    window_growth = longer_checkpoint - checkpoint
    parameters.rewinds &= not (window_growth or drafter.model.recurrent or drafter.model.sliding_window)
    fixed_bytes = window_growth * max(model.sliding_window, drafter.model.sliding_window)
    if drafter.model.recurrent:
        fixed_bytes += max(checkpoint - alone.recurrent_bytes, 0)
    assert context.drafter
    return alone._replace(
        abilities=dataclasses.replace(alone.abilities, rewinds=parameters.rewinds),
        bytes_per_token=longer_state - state - window_growth,
        fixed_bytes=fixed_bytes,
        drafter=context.drafter,
    )
