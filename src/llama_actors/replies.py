"""What a request gives back."""

from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias

from llama_actors.messages import Message, ToolCall, unanswered_calls

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Value = TypeVar("Value", default=Any, covariant=True)
else:
    from typing import TypeVar

    Value = TypeVar("Value")

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled", "error"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """The tokens that a request took, summed over its rounds."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """The part of the prompt that did not have to be computed."""
    completion_tokens: int = 0
    """The end-of-generation token counts, if there was one."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Timings:
    """Where a request's time went, summed over its rounds. Each moment counts in exactly one phase."""

    turn_seconds: float = 0
    """Behind its session's earlier turns, on this worker or another."""
    prepare_seconds: float = 0
    """Rendering and tokenizing the prompt, and building any grammar."""
    queue_seconds: float = 0
    """Waiting for a slot."""
    prompt_seconds: float = 0
    """From then until the first token."""
    generation_seconds: float = 0
    tool_seconds: float = 0
    """In tools. A stream's tools also wait for its reader to ask for the next event."""
    store_seconds: float = 0
    """Committing a session's turn."""

    @property
    def total_seconds(self) -> float:
        """The whole wait."""
        return sum(getattr(self, phase) for phase in PHASES)


PHASES = tuple(Timings.__annotations__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprob:
    """A token's probability according to the model, before bias, penalties and temperature."""

    token: int
    piece: bytes
    """Its bytes, which may be only part of a character."""
    logprob: float
    alternatives: tuple["Logprob", ...] = ()
    """The likeliest tokens at this position, likeliest first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply(Generic[Value]):
    """The result of a request. When tools were run, it covers every round.

    To carry a conversation on yourself, add `reply.messages` to the messages that you sent.
    """

    text: str = ""
    """The answer, without reasoning, calls or the stop string."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """Every call that the model made. If `finish_reason` is `"tool_calls"`, see `pending_calls`."""
    value: Value = None  # type: ignore[assignment]
    """What a constrained answer stands for. `None` if there is no finished answer, or no constraint."""
    messages: tuple[Message, ...] = ()
    """What this adds to a conversation: the assistant's messages, and the results of its calls."""
    finish_reason: FinishReason
    """`"error"` appears only on the partial reply that an exception carries."""
    usage: Usage = Usage()
    timings: Timings = Timings()
    logprobs: tuple[Logprob, ...] = ()
    """One for each completion token, if they were asked for."""
    trimmed_messages: int = 0
    """How many messages of a session's history were left out of the prompt to make it fit."""
    stop_string: str | None = None
    """The one of `stop` that ended it, if any did."""
    request_id: str = field(default="", compare=False)
    """As in its log lines. It is the `request_id` of the caller's structlog context, or else random."""

    @property
    def pending_calls(self) -> tuple[ToolCall, ...]:
        """The calls that have no result: their tools need approval, or are only schemas."""
        return unanswered_calls(self.messages)


@dataclass(frozen=True, slots=True)
class Text:
    """The next piece of `reply.text`: whole characters, and never part of a stop string."""

    text: str
    _: KW_ONLY
    logprobs: tuple[Logprob, ...] = ()
    """Those of the tokens sampled since the last piece."""


@dataclass(frozen=True, slots=True)
class Reasoning:
    """The next piece of `reply.reasoning`, which is what the model thinks before it answers."""

    text: str


@dataclass(frozen=True, slots=True)
class Done:
    """The last event of a stream that does not raise. Its reply is the one that `generate` returns."""

    reply: Reply


Part: TypeAlias = Text | Reasoning | ToolCall
Event: TypeAlias = Part | Done
"""New kinds may appear, so ignore those that you do not know."""
