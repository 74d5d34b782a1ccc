"""Commands down to a pool's host and events up from it, the same over every transport.

The host answers each `Embed` with one `Embedded`, unless that worker is `Closed` first.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from llama_actors.engine.protocol import Closed, Frame, Logged, Ping, Pong

Pooling: TypeAlias = Literal["mean", "cls", "last", "rank"]


class WorkerSettings(Struct, frozen=True, kw_only=True):
    pooling: Pooling
    context_size: int
    batch_size: int
    flash_attention: bool | None


class Shape(Struct, frozen=True, kw_only=True):
    """What a worker's context turned out to be."""

    width: int
    max_texts: int


class Embed(Frame, frozen=True):
    worker: int
    texts: list[list[int]]
    alone: bool = False
    """The other workers will stay idle until this is answered, so it may use their threads."""


class Ready(Frame, frozen=True):
    worker: int
    shape: Shape


class Embedded(Frame, frozen=True):
    worker: int
    values: bytes
    """Each text's float32 result, end to end."""


Command: TypeAlias = Embed | Ping
Event: TypeAlias = Ready | Embedded | Closed | Pong | Logged
