"""Carries commands and events between an event loop and a host, wherever that runs."""

from llama_actors.engine.hosting import HostSpec
from llama_actors.transport.link import Link
from llama_actors.transport.process import ProcessLink
from llama_actors.transport.thread import ThreadLink


def connect(spec: HostSpec, isolation: str) -> Link:
    return ProcessLink(spec) if isolation == "process" else ThreadLink(spec)
