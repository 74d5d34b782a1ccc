"""The options of a session, and of one of its turns."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, TypeAlias, TypedDict

from msgspec import Meta, Struct
from msgspec.structs import replace

from llama_actors.errors import ContextOverflow
from llama_actors.generation.options import RequestOptions, checked_scope
from llama_actors.hosting.options import Adapters, parse_adapters
from llama_actors.messages import Conversation, Message, as_messages
from llama_actors.sessions.transcript import Transcript
from llama_actors.validation import checked, checked_text

OnCancel: TypeAlias = Literal["discard", "keep"]
OverflowPolicy: TypeAlias = Callable[[list[Message], ContextOverflow], Conversation | Awaitable[Conversation]]
"""Takes all the messages that did not fit, the new one included, and returns those to use instead."""

_LONGEST_NAME = 1024


class SessionOptions(TypedDict, total=False):
    """The options of `Model.session`. docs/sessions.md describes each."""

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


def parse_session_options(given: Mapping[str, Any]) -> tuple[Transcript, str | None, dict[str, Any]]:
    """Return the history to start from, the system prompt if one is given, and the settings to change."""
    options = checked(given, SessionOptions, unchecked={"messages", "on_overflow", "adapters"})
    if not callable(policy := options.get("on_overflow", "trim")) and policy not in ("trim", "raise"):
        raise ValueError(f"on_overflow must be 'trim', 'raise' or a function, not {policy!r}")
    if not options.get("dedicated") and ("threads" in options or "adapters" in options):
        raise ValueError("a session has threads and adapters of its own only with dedicated=True")
    checked_scope(options.get("cache_scope", ""))
    if "adapters" in options:
        options["adapters"] = parse_adapters(options["adapters"])
    seed = Transcript.of(as_messages(options.pop("messages", ())))
    if (system := options.pop("system", None)) is None:
        return seed, seed.system or None, options
    if seed.system not in ("", checked_text("system", system)):
        raise ValueError("there are two system prompts: one in system, and another in messages")
    seed.system = system
    return seed, system, options


def checked_name(name: object) -> str:
    text = checked_text("a session's name", name)
    if not 1 <= len(text) <= _LONGEST_NAME:
        raise ValueError(f"a session's name must have 1 to {_LONGEST_NAME} characters, not {len(text)}")
    return text
