"""The options of a model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from llama_actors.engine.protocol import ContextSettings
from llama_actors.hosting.options import (
    UNCHECKED,
    Adapters,
    Hosting,
    HostingOptions,
    parse_adapters,
    parse_hosting,
    pick,
)
from llama_actors.sessions.store import DEFAULT_LEASE_SECONDS
from llama_actors.sessions.store.address import Address, parse_address
from llama_actors.sources import cache_root
from llama_actors.validation import StrPath, absolute, checked, converted

KvType: TypeAlias = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]
_Tokens: TypeAlias = Annotated[int, Meta(ge=2, le=1 << 24)]
_Count: TypeAlias = Annotated[int, Meta(ge=0, le=1 << 62)]
_Seconds: TypeAlias = Annotated[float, Meta(gt=0)]
_DraftTokens: TypeAlias = Annotated[int, Meta(ge=1, le=32)]


@dataclass(frozen=True, slots=True)
class MTP:
    """Draft with the model's multi-token prediction head: `speculation=MTP(draft_tokens=2)`."""

    draft_tokens: int = 3
    head: StrPath | None = None
    """A sidecar GGUF, if the head is not in the model's own file."""

    def __post_init__(self) -> None:
        converted("draft_tokens", self.draft_tokens, _DraftTokens)


@dataclass(frozen=True, slots=True)
class Draft:
    """Draft with a second model: `speculation=Draft("HuggingFaceTB/SmolLM2-135M-Instruct")`.

    It is a small model with the same vocabulary, or a head that was trained for this one: EAGLE-3, DFlash,
    MTP or Gemma 4's assistant. The file shows which. One that does not fit is a `LoadError` at open.
    """

    source: StrPath
    """Whatever `open_model` takes. Choose a quantization with a tag, as in `"org/repo:Q8_0"`."""
    draft_tokens: int | Literal["auto"] = "auto"
    """With "auto", each stream drafts as far as pays, which may be not at all."""

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | os.PathLike):
            raise TypeError(f"a Draft's source must be a str or a path, not {type(self.source).__name__}")
        if self.draft_tokens != "auto":
            converted("draft_tokens", self.draft_tokens, _DraftTokens)


@dataclass(frozen=True, slots=True)
class PromptLookup:
    """Draft by copying from earlier in the text: `speculation=PromptLookup(draft_tokens=8)`."""

    draft_tokens: int = 4

    def __post_init__(self) -> None:
        converted("draft_tokens", self.draft_tokens, _DraftTokens)


class ModelOptions(HostingOptions, total=False):
    """`None` is the same as leaving an option out. docs/model-options.md describes each."""

    chat_template: str | None
    projector: StrPath | None

    context_size: _Tokens | None
    slots: Annotated[int, Meta(ge=1, le=256)] | None
    idle_slots: Annotated[int, Meta(ge=0, le=255)] | None
    cache_size: _Tokens | None
    batch_size: Annotated[int, Meta(ge=1, le=1 << 14)] | None
    step_budget_seconds: _Seconds | None
    max_queue: _Count | None
    speculation: Literal["auto", "off"] | MTP | Draft | PromptLookup | None

    cpu_moe: bool | Annotated[int, Meta(ge=0, le=1 << 20)] | None
    split_mode: Literal["none", "layer", "row"] | None
    main_gpu: Annotated[int, Meta(ge=0, le=15)] | None
    tensor_split: Annotated[Sequence[Annotated[float, Meta(ge=0, le=1e30)]], Meta(max_length=16)] | None
    kv_type: KvType | tuple[KvType, KvType] | None
    flash_attention: bool | None
    rope_scaling: Literal["none", "linear", "yarn"] | None
    rope_factor: Annotated[float, Meta(ge=1, le=1024)] | None
    rope_base: Annotated[float, Meta(gt=1, le=1e30)] | None
    rope_original_context: _Tokens | None
    adapters: Adapters | None

    store: StrPath | None
    cache_dir: StrPath | None
    ram_cache_bytes: _Count | None
    disk_cache_bytes: _Count | None
    max_dedicated_sessions: _Count | None
    lease_seconds: Annotated[float, Meta(ge=0.5, le=86_400)] | None
    journal_seconds: Annotated[float, Meta(ge=0.1, le=1e10)] | None
    session_idle_seconds: Annotated[float, Meta(ge=0.01)] | None


class ModelSettings(Struct, frozen=True, kw_only=True):
    """`ModelOptions`, checked and complete."""

    hosting: Hosting
    context: ContextSettings
    chat_template: str | None = None
    projector: bytes | None = None
    max_queue: int | None = None
    store: Address | None = None
    max_dedicated_sessions: int = 8
    lease_seconds: float = DEFAULT_LEASE_SECONDS
    journal_seconds: float = 24 * 3600
    session_idle_seconds: float = 60


def parse_model_options(source: object, given: Mapping[str, Any]) -> ModelSettings:
    options = checked(
        given,
        ModelOptions,
        unchecked={*UNCHECKED, "speculation", "adapters", "store", "cache_dir", "projector"},
    )
    if options.get("context_size", 0) > options.get("cache_size", float("inf")):
        raise ValueError(
            f"context_size ({options['context_size']}) cannot exceed cache_size ({options['cache_size']})"
        )
    if "rope_factor" in options and options.get("rope_scaling", "none") == "none":
        raise ValueError("rope_factor needs rope_scaling='linear' or 'yarn'")
    if isinstance(kv_type := options.get("kv_type"), str):
        options["kv_type"] = kv_type, kv_type
    if "store" in options:
        options["store"] = parse_address(options["store"])
        options["cache_dir_is_default"] = "cache_dir" not in options
        options.setdefault("cache_dir", cache_root() / "snapshots")
    for name in options.keys() & {"cache_dir", "projector"}:
        options[name] = absolute(options[name])
    options["adapters"] = parse_adapters(options.get("adapters", ()))
    options["tensor_split"] = tuple(options.get("tensor_split", ()))
    hosting = parse_hosting(source, options := options | _speculation(options.get("speculation", "auto")))
    context = pick(ContextSettings, options, threads=hosting.threads)
    return pick(ModelSettings, options, hosting=hosting, context=context)


def _speculation(choice: object) -> dict[str, Any]:
    match choice:
        case "auto":
            return {"drafting": "auto"}
        case "off":
            return {"draft_tokens": 0}
        case PromptLookup(draft_tokens):
            return {"draft_tokens": draft_tokens}
        case MTP(draft_tokens, head):
            parts = () if head is None else (absolute(head),)
            return {"draft_tokens": draft_tokens, "drafting": "mtp", "drafter_parts": parts}
        case Draft(source, length):
            tokens = None if length == "auto" else length
            return {"draft_tokens": tokens, "drafting": "draft", "draft_source": source}
    raise ValueError(
        f"speculation must be 'auto', 'off', MTP(...), Draft(...) or PromptLookup(...), not {choice!r}"
    )
