"""What a request writes down as it goes, so that another process can carry on from any point.

These records are stored, so their tags and fields are part of the store's schema.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, TypeAlias

from msgspec import Struct

from llama_actors.chat.tools import Ledger
from llama_actors.engine.protocol import Sample
from llama_actors.messages import Message, ToolCall
from llama_actors.replies import Part, Reasoning, Reply, Text


class Decoded(Struct, tag="decoded", omit_defaults=True):
    """What one step of the engine gave. Its text has not been parsed."""

    samples: list[Sample]
    text: str = ""
    ending: Literal["stop", "length", "cancelled"] | None = None
    stop: str | None = None


class Emitted(Struct, tag="emitted", omit_defaults=True):
    """An event, in the one field that has its type."""

    text: Text | None = None
    reasoning: Reasoning | None = None
    call: ToolCall | None = None

    @classmethod
    def of(cls, part: Part) -> "Emitted":
        if isinstance(part, Text):
            return cls(text=part)
        return cls(reasoning=part) if isinstance(part, Reasoning) else cls(call=part)

    @property
    def part(self) -> Part:
        part = self.text or self.reasoning or self.call
        assert part
        return part


class RoundEnded(Struct, tag="round"):
    reply: Reply


class ToolsRan(Struct, tag="results"):
    results: list[Message]


Record: TypeAlias = Decoded | Emitted | RoundEnded | ToolsRan


class Recorder(Protocol):
    ledger: Ledger

    def record(self, record: Record) -> None: ...


@dataclass(slots=True)
class Recovered:
    """The finished rounds, and the round that was under way."""

    rounds: list[Reply] = field(default_factory=list)
    decoded: list[Decoded] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)


def recover(records: Iterable[Record]) -> Recovered:
    state = Recovered()
    for record in records:
        match record:
            case Decoded():
                state.decoded.append(record)
            case Emitted():
                state.parts.append(record.part)
            case RoundEnded(reply):
                state.rounds.append(reply)
                state.decoded, state.parts = [], []
            case ToolsRan(results):
                state.rounds[-1] = with_results(state.rounds[-1], results)
    return state


def with_results(reply: Reply, results: list[Message]) -> Reply:
    return replace(reply, messages=(*reply.messages, *results))
