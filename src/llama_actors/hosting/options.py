"""What each replica asks of a Ray cluster."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, TypeAlias, TypedDict

from msgspec import Meta

from llama_actors.engine.protocol import WeightsSettings
from llama_actors.llama.sizing import usable_cores
from llama_actors.progress import Progress
from llama_actors.validation import StrPath, absolute, converted

_Amount = Annotated[float, Meta(ge=0, le=512)]

_FIXED = {
    "max_concurrency": 2,  # One call waits for events while another brings commands.
    "max_restarts": 0,  # Our supervisor restarts it, because it must also resume the requests.
    "max_task_retries": 0,  # A command that arrived twice would run twice.
    "name": None,
    "lifetime": None,  # It ends with the application.
}
_USUAL = {"scheduling_strategy": "SPREAD", "enable_task_events": False}


@dataclass(frozen=True, slots=True, kw_only=True)
class Ray:
    """An `isolation` that runs each replica as an actor on an existing Ray cluster."""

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
            if name in _FIXED:
                raise ValueError(f"options cannot hold {name}, because supervising a replica depends on it")


def actor_options(request: Ray) -> dict[str, Any]:
    return {**_USUAL, **request.options, **_FIXED, "num_cpus": request.cpus, "num_gpus": request.gpus}


Isolation: TypeAlias = Literal["thread", "process"] | Ray


_MOST_SERVERS = 15
"""llama.cpp computes on at most 16 devices, and the CPU is one."""
_ADDRESS = re.compile(r"[A-Za-z0-9_.-]{1,253}:([1-9][0-9]{0,4})")


class RpcOptions(TypedDict, total=False):
    """docs/rpc.md describes each."""

    rpc_servers: Annotated[Sequence[str], Meta(max_length=_MOST_SERVERS)] | None
    rpc_patience_seconds: Annotated[float, Meta(gt=0)] | None


def parse_rpc_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `rpc_servers` changes in options whose types have been checked."""
    servers = tuple(options.get("rpc_servers", ()))
    if not servers:
        return {"rpc_servers": ()}
    for server in servers:
        _check_address(server)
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
    return {"rpc_servers": servers, "isolation": options.get("isolation", "process")}


def _check_address(server: str) -> None:
    address = _ADDRESS.fullmatch(server)
    if not address or int(address[1]) > 65535:
        raise ValueError(
            f"rpc_servers takes 'host:port', with a host name or an IPv4 address and a port from 1 to 65535, "
            f"not {server!r}"
        )


UNCHECKED = {"progress", "isolation"}
"""What `parse_hosting_options` checks by itself."""


class HostingOptions(RpcOptions, total=False):
    quantization: str | None
    progress: Callable[[Progress], object] | None

    threads: Annotated[int, Meta(ge=1, le=512)] | None
    gpu_layers: Annotated[int, Meta(ge=-1, le=1 << 20)] | None

    isolation: Isolation | None
    replicas: Annotated[int, Meta(ge=1, le=256)] | None
    hang_seconds: Annotated[float, Meta(gt=0)] | None
    max_restarts: Annotated[int, Meta(ge=0, le=1 << 62)] | None
    period: Annotated[float, Meta(gt=0)] | None


def parse_hosting_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options`, with the defaults that follow from where the replicas run."""
    if not callable(options.get("progress", print)):
        raise TypeError("progress must be a function that takes a Progress")
    options = {"replicas": 1, **options, **parse_rpc_options(options)}
    replicas = options["replicas"]
    match isolation := options.get("isolation", "thread" if replicas == 1 else "process"):
        case "thread" | "process":
            defaults = {"threads": max(usable_cores() // replicas, 1), "neighbours": replicas}
        case Ray(cpus=cpus, gpus=gpus):
            cpus = options.get("threads", 1) if cpus is None else cpus
            isolation = replace(isolation, cpus=cpus)
            defaults = {
                "threads": max(int(cpus), 1),
                "gpu_layers": -1 if gpus or options["rpc_servers"] else 0,
                "neighbours": min(replicas, int(1 / gpus)) if 0 < gpus < 1 else 1,
            }
        case _:
            kind = ValueError if isinstance(isolation, str) else TypeError
            raise kind(f"isolation must be 'thread', 'process' or Ray(...), not {isolation!r}")
    return defaults | options | {"isolation": isolation}


Adapters: TypeAlias = StrPath | Sequence[StrPath] | Mapping[StrPath, float]
"""LoRA files in GGUF format, with a scale each if they are given as a mapping."""


def parse_adapters(adapters: Adapters) -> tuple[tuple[bytes, float], ...]:
    if not isinstance(adapters, Mapping):
        adapters = dict.fromkeys([adapters] if isinstance(adapters, str | os.PathLike) else adapters, 1.0)
    scale_type = Annotated[float, Meta(ge=-1000, le=1000)]
    return tuple(
        (absolute(path), converted("an adapter's scale", scale, scale_type))
        for path, scale in adapters.items()
    )


def weights_settings(options: Mapping[str, Any], parts: tuple[bytes, ...]) -> WeightsSettings:
    return WeightsSettings(
        parts=parts, **{name: options[name] for name in WeightsSettings.__struct_fields__ if name in options}
    )
