"""The options that say where a model or a pool runs, and how it is supervised."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, TypeAlias, TypedDict, TypeVar

from msgspec import Meta, Struct

from llama_actors.engine.protocol import WeightsSettings
from llama_actors.hosting.link import HANG_SECONDS
from llama_actors.llama.hardware import usable_cores
from llama_actors.progress import Progress
from llama_actors.validation import StrPath, absolute, converted

_Amount = Annotated[float, Meta(ge=0, le=512)]

_FIXED_RAY_OPTIONS = {
    "max_concurrency": 2,  # One call waits for events while another brings commands.
    "max_restarts": 0,  # Our supervisor restarts it, because it must also resume the requests.
    "max_task_retries": 0,  # A command that arrived twice would run twice.
    "name": None,
    "lifetime": None,  # It ends with the application.
}
_USUAL_RAY_OPTIONS = {"scheduling_strategy": "SPREAD", "enable_task_events": False}
_MOST_SERVERS = 15
"""llama.cpp computes on at most 16 devices, and the CPU is one."""
_ADDRESS = re.compile(r"[A-Za-z0-9_.-]{1,253}:([1-9][0-9]{0,4})")

UNCHECKED = {"progress", "isolation"}
"""The options that `parse_hosting` checks by itself."""

Settings = TypeVar("Settings", bound=Struct)


@dataclass(frozen=True, slots=True, kw_only=True)
class Ray:
    """Run each replica as an actor on an existing Ray cluster: `isolation=Ray(cpus=8, gpus=1)`."""

    cpus: float | None = None
    """For each replica. The default is its `threads`, or else 1."""
    gpus: float = 0
    placement_seconds: float = 120
    """How long the first start waits for room on the cluster. A restart waits for as long as it takes."""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Any of Ray's other actor options, such as `resources`, `memory` or `runtime_env`."""

    def __post_init__(self) -> None:
        converted("cpus", self.cpus, _Amount | None)
        converted("gpus", self.gpus, _Amount)
        converted("placement_seconds", self.placement_seconds, Annotated[float, Meta(gt=0)])
        for name in converted("options", self.options, dict[str, Any]):
            if name in ("num_cpus", "num_gpus"):
                raise ValueError(f"options cannot hold {name}; use Ray({name.removeprefix('num_')}=...)")
            if name in _FIXED_RAY_OPTIONS:
                raise ValueError(f"options cannot hold {name}, because supervising a replica depends on it")


def actor_options(request: Ray) -> dict[str, Any]:
    resources = {"num_cpus": request.cpus, "num_gpus": request.gpus}
    return {**_USUAL_RAY_OPTIONS, **request.options, **_FIXED_RAY_OPTIONS, **resources}


Isolation: TypeAlias = Literal["thread", "process"] | Ray
Adapters: TypeAlias = StrPath | Sequence[StrPath] | Mapping[StrPath, float]
"""LoRA files in GGUF format, with a scale each if they are given as a mapping."""


class HostingOptions(TypedDict, total=False):
    quantization: str | None
    progress: Callable[[Progress], object] | None
    threads: Annotated[int, Meta(ge=1, le=512)] | None
    attention: Literal["auto", "upstream"] | None
    gpu_layers: Annotated[int, Meta(ge=-1, le=1 << 20)] | None
    isolation: Isolation | None
    replicas: Annotated[int, Meta(ge=1, le=256)] | None
    rpc_servers: Annotated[Sequence[str], Meta(max_length=_MOST_SERVERS)] | None
    rpc_patience_seconds: Annotated[float, Meta(gt=0)] | None
    hang_seconds: Annotated[float, Meta(gt=0)] | None
    max_restarts: Annotated[int, Meta(ge=0, le=1 << 62)] | None
    period: Annotated[float, Meta(gt=0)] | None


class Hosting(Struct, frozen=True, kw_only=True):
    """`HostingOptions`, checked and complete."""

    source: StrPath
    weights: WeightsSettings
    """Its files are filled in once they have been found."""
    isolation: Isolation
    threads: int
    replicas: int = 1
    quantization: str | None = None
    draft_source: StrPath | None = None
    progress: Callable[[Progress], object] | None = None
    hang_seconds: float = HANG_SECONDS
    max_restarts: int = 5
    period: float = 60
    has_own_budget: bool


def parse_hosting(source: object, options: Mapping[str, Any]) -> Hosting:
    """Add the defaults that follow from where the replicas run, to options whose types have been checked."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a model's source must be a str or a path, not {type(source).__name__}")
    if not callable(options.get("progress", print)):
        raise TypeError("progress must be a function that takes a Progress")
    replicas, servers = options.get("replicas", 1), tuple(options.get("rpc_servers", ()))
    if servers:
        _check_servers(servers, options)
    match isolation := options.get("isolation", "process" if replicas > 1 or servers else "thread"):
        case "thread" | "process":
            defaults: dict[str, Any] = {"threads": max(usable_cores() // replicas, 1), "neighbours": replicas}
        case Ray(cpus=cpus, gpus=gpus):
            cpus = options.get("threads", 1) if cpus is None else cpus
            isolation = replace(isolation, cpus=cpus)
            defaults = {
                "threads": max(int(cpus), 1),
                "gpu_layers": None if gpus or servers else 0,
                "reserved_gpus": gpus > 0,
                "neighbours": min(replicas, int(1 / gpus)) if 0 < gpus < 1 else 1,
            }
        case _:
            kind = ValueError if isinstance(isolation, str) else TypeError
            raise kind(f"isolation must be 'thread', 'process' or Ray(...), not {isolation!r}")
    options = {**defaults, **options}
    weights = pick(WeightsSettings, options, parts=(), rpc_servers=servers)
    has_own_budget = "max_restarts" in options or "period" in options
    return pick(
        Hosting, options, source=source, weights=weights, isolation=isolation, has_own_budget=has_own_budget
    )


def parse_adapters(adapters: Adapters) -> tuple[tuple[bytes, float], ...]:
    if not isinstance(adapters, Mapping):
        adapters = dict.fromkeys([adapters] if isinstance(adapters, str | os.PathLike) else adapters, 1.0)
    scale_type = Annotated[float, Meta(ge=-1000, le=1000)]
    return tuple(
        (absolute(path), converted("an adapter's scale", scale, scale_type))
        for path, scale in adapters.items()
    )


def pick(kind: type[Settings], options: Mapping[str, Any], **fields: object) -> Settings:
    """Make a struct of `fields`, and of those checked options that it has a field for."""
    return kind(**{name: options[name] for name in kind.__struct_fields__ if name in options} | fields)


def _check_servers(servers: tuple[str, ...], options: Mapping[str, Any]) -> None:
    for server in servers:
        if not (address := _ADDRESS.fullmatch(server)) or int(address[1]) > 65535:
            raise ValueError(
                "rpc_servers takes 'host:port', with a host name or an IPv4 address and a port from 1 to "
                f"65535, not {server!r}"
            )
        if servers.count(server) > 1:
            raise ValueError(f"rpc_servers names {server} twice")
    if options.get("isolation") == "thread":
        raise ValueError(
            "rpc_servers cannot be used with isolation='thread', because llama.cpp ends its process when it "
            "loses a server; leave isolation out"
        )
    if options.get("gpu_layers") == 0:
        raise ValueError("gpu_layers=0 would put no layer on rpc_servers; leave one of them out")
    if options.get("replicas", 1) > 1:
        raise ValueError("replicas cannot share rpc_servers, because each server takes one client at a time")
