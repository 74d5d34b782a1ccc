"""The options of a session, and of one of its turns."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, TypeAlias, TypedDict

from msgspec import Meta, Struct
from msgspec.structs import replace

from llama_actors.errors import ContextOverflow
from llama_actors.generation.options import RequestOptions, checked_scope
from llama_actors.hosting.options import Adapters, parse_adapters
from llama_actors.messages import Conversation, Message, as_messages
from llama_actors.sessions.transcript import LONGEST_NAME, Transcript, encoded_metadata
from llama_actors.validation import checked, checked_text, converted

OnCancel: TypeAlias = Literal["discard", "keep"]
OverflowPolicy: TypeAlias = Callable[[list[Message], ContextOverflow], Conversation | Awaitable[Conversation]]
"""Takes all the messages that did not fit, the new one included, and returns those to use instead."""

_LARGEST_PAGE = 10_000


class SessionOptions(TypedDict, total=False):
    """The options of `Model.session`. docs/sessions.md describes each."""

    system: str | None
    """Replaces the stored system prompt. Leave it out to keep that."""
    messages: Iterable[Message | Mapping[str, Any]] | None
    """The history to start from."""
    metadata: Mapping[str, Any] | None
    """Replaces the stored metadata, which is any JSON object. The model never sees it."""
    on_overflow: Literal["trim", "raise"] | OverflowPolicy | None
    on_cancel: OnCancel | None
    cache_scope: str | None
    dedicated: bool | None
    threads: Annotated[int, Meta(ge=1, le=512)] | None
    adapters: Adapters | None


class TurnOptions(RequestOptions, total=False):
    context: str | None
    """Text, such as retrieved passages, that the model sees before this turn's question. It is not stored."""
    on_cancel: OnCancel | None


class SessionSettings(Struct, frozen=True, kw_only=True):
    """What an open session keeps of its options. None of it is stored."""

    on_overflow: Literal["trim", "raise"] | OverflowPolicy = "trim"
    on_cancel: OnCancel = "discard"
    cache_scope: str = ""
    dedicated: bool = False
    threads: int | None = None
    adapters: tuple[tuple[bytes, float], ...] | None = None

    def updated(self, name: str, changes: Mapping[str, Any]) -> "SessionSettings":
        for option in changes.keys() & {"dedicated", "threads", "adapters"}:
            if (changes[option] or None) != (getattr(self, option) or None):
                raise ValueError(f"session {name!r} is open with another value of {option}; close it first")
        return replace(self, **changes)


class Opening(Struct, frozen=True):
    """`SessionOptions`, checked."""

    seed: Transcript
    """What a new session begins as."""
    system: str | None
    metadata: str | None
    changes: dict[str, Any]
    """To its settings."""


def parse_session_options(given: Mapping[str, Any]) -> Opening:
    options = checked(given, SessionOptions, unchecked={"messages", "metadata", "on_overflow", "adapters"})
    if not callable(policy := options.get("on_overflow", "trim")) and policy not in ("trim", "raise"):
        raise ValueError(f"on_overflow must be 'trim', 'raise' or a function, not {policy!r}")
    if not options.get("dedicated") and ("threads" in options or "adapters" in options):
        raise ValueError("a session has threads and adapters of its own only with dedicated=True")
    checked_scope(options.get("cache_scope", ""))
    if "adapters" in options:
        options["adapters"] = parse_adapters(options["adapters"])
    seed = Transcript.of(as_messages(options.pop("messages", ())))
    metadata = encoded_metadata(options.pop("metadata")) if "metadata" in options else None
    seed.metadata = metadata or seed.metadata
    if (system := options.pop("system", None)) is None:
        return Opening(seed, seed.system or None, metadata, options)
    if seed.system not in ("", checked_text("system", system)):
        raise ValueError("there are two system prompts: one in system, and another in messages")
    seed.system = system
    return Opening(seed, system, metadata, options)


def parse_page(prefix: object, limit: object, cursor: object) -> tuple[str, int, tuple[int, int] | None]:
    count = converted("limit", limit, Annotated[int, Meta(ge=1, le=_LARGEST_PAGE)])
    text = "" if prefix == "" else checked_name(prefix)
    if cursor is None:
        return text, count, None
    if not (found := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", checked_text("after", cursor))):
        raise ValueError("after must be a SessionInfo from an earlier page, or its cursor")
    return text, count, (int(found[1]), int(found[2]))


def checked_name(name: object) -> str:
    text = checked_text("a session's name", name)
    if not 1 <= len(text) <= LONGEST_NAME:
        raise ValueError(f"a session's name must have 1 to {LONGEST_NAME} characters, not {len(text)}")
    return text
