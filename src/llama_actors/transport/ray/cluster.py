"""Finds the cluster. Left to itself, Ray starts one where there is none, and waits long for a dead one."""

import socket
import threading
from typing import Any

from llama_actors.transport.link import HostLost

_ANSWER_SECONDS = 5
_REMEDY = "start one with `ray start --head`, or name one in RAY_ADDRESS or to ray.init"

_joining = threading.Lock()


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise HostLost("isolation=Ray(...) needs Ray; install this package with its extra `ray`") from None
    return ray


def join_cluster(ray: Any) -> None:
    """Keep the application's own connection, or else connect to the cluster that is running."""
    with _joining:
        if not ray.is_initialized():
            ray.init(address=_live_address(ray))


def _live_address(ray: Any) -> str:
    try:
        # What `ray.init(address="auto")` would choose. Ray has no public way to ask.
        address: str = ray._private.services.get_ray_address_from_environment("auto", None)
    except ConnectionError:
        raise HostLost(f"there is no Ray cluster to join; {_REMEDY}") from None
    if address == "local":
        raise HostLost(f"RAY_ADDRESS=local asks for a new Ray cluster, and none is started here; {_REMEDY}")
    host, _, port = address.rpartition(":")
    if port.isdecimal() and "://" not in address:
        try:
            socket.create_connection((host.strip("[]"), int(port)), _ANSWER_SECONDS).close()
        except OSError as error:
            raise HostLost(f"cannot reach a Ray cluster at {address}: {error}; {_REMEDY}") from None
    return address
