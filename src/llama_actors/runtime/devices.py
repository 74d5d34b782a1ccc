"""The options that place layers on other machines, which models and embedders share."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypedDict

from msgspec import Meta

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
