"""What a host and the application share, the same over every transport: settings, commands and events.

A host holds the weights and any number of numbered engines. It answers each `Submit` with
`Output`s, of which exactly the last has an ending, unless the engine is `Closed` first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, TypeAlias

from msgspec import Struct

SHARED = 0
"""The engine that every host has. The others are dedicated sessions'."""
Signature: TypeAlias = tuple[int, int]
"""A file's size, and a checksum of samples of its content. Every copy of the file has the same."""
DrafterKind: TypeAlias = Literal["mtp", "model", "eagle3", "dflash", "prompt_lookup"]


class WeightsSettings(Struct, frozen=True, kw_only=True):
    parts: tuple[bytes, ...]
    attention: Literal["auto", "upstream"] = "auto"
    gpu_layers: int | None = None
    cpu_moe: bool | int | None = None
    reserved_gpus: bool = False
    """Whether a cluster has set GPUs aside for this host, so that finding none is a fault."""
    split_mode: str = "layer"
    main_gpu: int = 0
    tensor_split: tuple[float, ...] = ()
    neighbours: int = 1
    """Hosts that share this machine's memory, this one included."""
    rpc_servers: tuple[str, ...] = ()
    rpc_patience_seconds: float = 300.0
    restarted: bool = False
    """Whether these weights have been loaded before. If so, an absent RPC server is waited for."""
    drafting: Literal["off", "auto", "mtp", "draft"] = "off"
    """Which drafter to load. Under "auto", one that cannot be used is only logged."""
    drafter_parts: tuple[bytes, ...] = ()
    """Empty for a head in the model's own file."""
    cache_dir: bytes | None = None
    cache_dir_is_default: bool = False
    """If so, a folder that cannot be used only turns the disk cache off."""
    disk_cache_bytes: int = 8 << 30
    signatures: tuple[Signature, ...] = ()
    """Of `files`, when the model first opened. A file that has changed since is refused."""

    @property
    def files(self) -> tuple[bytes, ...]:
        return self.parts + self.drafter_parts


class ContextSettings(Struct, frozen=True, kw_only=True):
    context_size: int | None = None
    slots: int | None = None
    idle_slots: int | None = None
    cache_size: int | None = None
    batch_size: int = 512
    step_budget_seconds: float = 0.1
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
    signatures: tuple[Signature, ...] = ()

    @property
    def files(self) -> tuple[bytes, ...]:
        return tuple(path for path, _ in self.adapters)


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheAbilities:
    """What a model keeps of the tokens that it has read, and what is safe to do with that.

    Each ability only saves work. A model that lacks one gives the same replies, by a slower way.
    """

    memory: Literal["attention", "sliding_window", "recurrent"] = "attention"
    """Hybrids of attention and recurrent layers count as recurrent."""
    rewinds: bool = True
    """Whether a sequence can be cut back to any token. If not, it goes back only to a checkpoint."""
    shares: bool = True
    """Whether sequences hold a common prefix once. If not, each has a copy, which counts in `cache_size`."""
    batches: bool = True
    """Whether sequences are decoded together. If not, a step decodes them one after another."""
    takes_drafts_back: bool = True
    """If not, there is no speculation."""


class Limits(Struct, frozen=True):
    """What an open context turned out to be."""

    context_size: int
    slots: int
    cache_size: int
    batch_size: int
    idle_slots: int = 0
    """The context has this many more slots than may be busy at once."""
    threads: int = 1
    kernels: str = "upstream"
    ram_cache_bytes: int = 0
    bytes_per_token: int = 0
    on_cpu: bool = True
    cache: CacheAbilities = CacheAbilities()
    drafter: DrafterKind | None = None
    draft_tokens: int = 0
    fingerprint: str = ""
    """Equal only for contexts that can use each other's saved state."""
    parameters: int = 0
    weights_bytes: int = 0
    gpu_layers: int = 0
    cpu_moe: int = 0

    @property
    def drafter_has_weights(self) -> bool:
        """If so, the backend drafts, and keeps state that follows each sequence."""
        return self.drafter not in (None, "prompt_lookup")

    @property
    def pads_drafts(self) -> bool:
        """Whether every stream that drafts in a step takes as many rows as the one that drafts most."""
        return self.cache.memory == "recurrent"


class Sampling(Struct, frozen=True, array_like=True):
    """The defaults are llama.cpp's."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_window: int = 64
    seed: int = 0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None


class Host(Protocol):
    def handle(self, command: Any) -> None:
        """Never blocks."""

    def stop(self) -> None:
        """Tell every thread to stop, without waiting."""

    def join(self) -> None:
        """Wait for the threads, then free the weights."""


class HostSpec(Struct, frozen=True):
    """Says how to build a host. It can be sent to another process. Its class must be importable there."""

    commands: ClassVar[Any]
    events: ClassVar[Any]

    weights: WeightsSettings

    def build(self, emit: Callable[[Any], None]) -> Host:
        """`emit` is called from many threads, and never blocks."""
        raise NotImplementedError


class Frame(Struct, frozen=True, tag=True, array_like=True):
    """A command or an event."""


class Open(Frame, frozen=True):
    """Start an engine. The first one loads the weights."""

    engine: int
    settings: ContextSettings


class Close(Frame, frozen=True):
    """Stop an engine at once, dropping its requests."""

    engine: int


class ProjectorFile(Struct, frozen=True):
    path: bytes
    signature: Signature
    source: bytes | None = None
    """The model's, if the projector was found by that. A machine that lacks the file looks there too."""
    quantization: str | None = None


class Measure(Frame, frozen=True):
    """Ask how the projector lays out a picture of this size. The first one loads the projector."""

    number: int
    projector: ProjectorFile
    width: int
    height: int


class Picture(Struct, frozen=True, array_like=True):
    """An image file in a prompt. The rows of its tiles are negative tokens, which follow from its content."""

    data: bytes
    width: int
    height: int
    tiles: list[tuple[int, int]]
    """Where each begins and ends in the prompt."""


class Submit(Frame, frozen=True):
    engine: int
    request: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    priority: int = 0
    scope: str = ""
    owner: str | None = None
    """The session whose state this is. That state is always worth keeping, and replaces its last."""
    boundaries: tuple[int, ...] = ()
    """Positions at which a later prompt is likely to part from this one."""
    generated: tuple[int, ...] = ()
    """Output already received, when the request resumes after a crash."""
    grammar: str | None = None
    markers: tuple[int, ...] = ()
    """Control tokens to write out as text, because the reply's parser looks for them."""
    pictures: tuple[Picture, ...] = ()
    projector: ProjectorFile | None = None


class Cancel(Frame, frozen=True):
    engine: int
    request: int


class Forget(Frame, frozen=True):
    """Drop a session's state from every tier, except what it has in common with the start of `keep`.

    A job of the session's that has not ended runs on, and its state is dropped when it leaves its slot.
    """

    engine: int
    owner: str
    keep: list[int] = []


class Ping(Frame, frozen=True):
    pass


Command: TypeAlias = Open | Close | Submit | Measure | Cancel | Forget | Ping

Ending: TypeAlias = Literal["stop", "length", "cancelled", "failed", "refused", "unloadable"]
"""The last three are when the model fails it, when its grammar cannot be followed, and when its projector
cannot be loaded."""
Sample: TypeAlias = tuple[int, float, list[tuple[int, float]]]
"""A token, its logprob and the likeliest alternatives. The token is -1 if none could be chosen."""


class Output(Struct, array_like=True):
    """What one step did for one request."""

    request: int
    samples: list[Sample] = []
    text: str = ""
    drafted: int = 0
    accepted: int = 0
    ending: Ending | None = None
    error: str = ""
    stop: str | None = None
    """The stop string that ended it."""


class Gauges(Struct, frozen=True, array_like=True):
    kv_bytes: int = 0
    ram_bytes: int = 0
    disk_bytes: int = 0


class Report(Frame, frozen=True):
    """Sent after each step, and before any work for a request, so that a crash can be traced to it."""

    engine: int
    gauges: Gauges
    admitted: list[int] = []
    started: list[tuple[int, int]] = []
    """Requests about to be computed, with how many of their tokens were cached."""
    paused: list[int] = []
    outputs: list[Output] = []
    prefilled_tokens: int = 0
    encoded_tiles: int = 0


class Measured(Frame, frozen=True):
    number: int
    tokens: list[int] = []
    """Each row of the first tile is -1, of the next -2, and so on."""
    causal: bool = True
    """If not, a tile has to fit in one batch."""
    error: str = ""


class Opened(Frame, frozen=True):
    engine: int
    limits: Limits


class Closed(Frame, frozen=True):
    """An engine's last event. Its context is already freed."""

    engine: int
    error: str | None = None
    traceback: str = ""
    """Empty for a `LoadError`, whose message says it all."""


class Pong(Frame, frozen=True):
    loaded_percent: int
    pulses: dict[int, int]
    """For each busy engine, a number that changes for as long as it makes progress."""


Level: TypeAlias = Literal["debug", "info", "warning", "error"]


class Logged(Frame, frozen=True):
    level: Level
    event: str
    fields: dict[str, str | int] = {}


Event: TypeAlias = Report | Measured | Opened | Closed | Pong | Logged
