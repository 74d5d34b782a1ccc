"""The options that say where a model or a pool runs, and how it is supervised."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta

from llama_actors.engine.sizing import usable_cores
from llama_actors.progress import Progress
from llama_actors.runtime.devices import RpcOptions, parse_rpc_options
from llama_actors.transport import Isolation
from llama_actors.transport.ray.options import Ray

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
