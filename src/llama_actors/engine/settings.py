"""What a host needs to load weights, and an engine to make its context. `None` means "choose"."""

from typing import Literal

from msgspec import Struct


class WeightsSettings(Struct, frozen=True, kw_only=True):
    parts: tuple[bytes, ...]
    gpu_layers: int | None = None
    split_mode: str = "layer"
    main_gpu: int = 0
    tensor_split: tuple[float, ...] = ()
    neighbours: int = 1
    """Hosts that share this machine's memory, this one included."""
    rpc_servers: tuple[str, ...] = ()
    rpc_patience_seconds: float = 300.0
    restarted: bool = False
    """Whether these weights have been loaded before. If so, an absent RPC server is waited for."""
    mtp: Literal["off", "if present", "required"] = "off"
    head: bytes | None = None
    cache_dir: bytes | None = None
    disk_cache_bytes: int = 8 << 30


class ContextSettings(Struct, frozen=True, kw_only=True):
    context_size: int | None = None
    slots: int | None = None
    cache_size: int | None = None
    batch_size: int = 512
    step_budget_seconds: float = 0.2
    threads: int | None = None
    kv_type: tuple[str, str] = ("f16", "f16")
    flash_attention: bool | None = None
    rope_scaling: str | None = None
    rope_factor: float = 0.0
    rope_base: float = 0.0
    rope_original_context: int = 0
    adapters: tuple[tuple[bytes, float], ...] = ()
    draft_tokens: int | None = None
    """Zero for no speculation, a fixed length, or `None` for a length that adapts."""
    ram_cache_bytes: int | None = None


class Limits(Struct, frozen=True, kw_only=True):
    """What an open context turned out to be."""

    context_size: int
    slots: int
    cache_size: int
    batch_size: int
    threads: int = 1
    ram_cache_bytes: int = 0
    bytes_per_token: int = 0
    on_cpu: bool = True
    rewindable: bool = True
    """Whether a sequence can be cut anywhere. If not, it goes back only to a checkpoint."""
    drafter: Literal["mtp", "prompt_lookup"] | None = None
    draft_tokens: int = 0
    pads_drafts: bool = False
    """Whether every stream that drafts in a step takes as many rows as the one that drafts most."""
    fingerprint: str = ""
    """Equal only for contexts that can use each other's saved state."""
    parameters: int = 0
    weights_bytes: int = 0
