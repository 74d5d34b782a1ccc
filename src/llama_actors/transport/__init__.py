"""Carries commands and events between an event loop and a host, wherever that runs."""

from typing import Literal, TypeAlias

from llama_actors.engine.hosting import HostSpec
from llama_actors.transport.link import Link
from llama_actors.transport.process import ProcessLink
from llama_actors.transport.ray.options import Ray
from llama_actors.transport.ray.origin import Origin
from llama_actors.transport.thread import ThreadLink

Isolation: TypeAlias = Literal["thread", "process"] | Ray


def connect(spec: HostSpec, isolation: Isolation, origin: Origin) -> Link:
    if isinstance(isolation, Ray):
        from llama_actors.transport.ray.link import RayLink

        return RayLink(spec, isolation, origin)
    return ProcessLink(spec) if isolation == "process" else ThreadLink(spec)
