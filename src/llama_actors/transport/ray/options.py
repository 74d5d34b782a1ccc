"""What each replica asks of a Ray cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from llama_actors.validation import converted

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
