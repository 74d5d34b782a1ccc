"""The options of a session, and of one of its turns."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, TypeAlias, TypedDict

from msgspec import Meta

from llama_actors.errors import ContextOverflow
from llama_actors.generation.options import RequestOptions
from llama_actors.hosting.options import Adapters, parse_adapters
from llama_actors.messages import Conversation, Message, as_messages
from llama_actors.validation import checked, checked_text

OnCancel: TypeAlias = Literal["discard", "keep"]
OverflowPolicy: TypeAlias = Callable[[list[Message], ContextOverflow], Conversation | Awaitable[Conversation]]
"""Takes all the messages that did not fit, the new one included, and returns those to use instead."""

_LONGEST_NAME = 1024


class SessionOptions(TypedDict, total=False):
    system: str | None
    """Replaces the stored system prompt. Leave it out to keep that."""
    messages: Iterable[Message | Mapping[str, Any]] | None
    """The history to start from."""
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


ENGINE_OPTIONS = ("dedicated", "threads", "adapters")
"""These are fixed for as long as the session is open."""


def parse_session_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = checked(given, SessionOptions, unchecked={"messages", "on_overflow", "adapters"})
    if not callable(policy := options.get("on_overflow", "trim")) and policy not in ("trim", "raise"):
        raise ValueError(f"on_overflow must be 'trim', 'raise' or a function, not {policy!r}")
    if not options.get("dedicated") and ("threads" in options or "adapters" in options):
        raise ValueError("a session has threads and adapters of its own only with dedicated=True")
    for name in options.keys() & {"system", "cache_scope"}:
        checked_text(name, options[name])
    if "messages" in options:
        options["messages"] = as_messages(options["messages"])
    if "adapters" in options:
        options["adapters"] = parse_adapters(options["adapters"])
    return options


def checked_name(name: object) -> str:
    text = checked_text("a session's name", name)
    if not 1 <= len(text) <= _LONGEST_NAME:
        raise ValueError(f"a session's name must have 1 to {_LONGEST_NAME} characters, not {len(text)}")
    return text
