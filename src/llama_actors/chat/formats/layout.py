"""How a whole reply is laid out in most families: reasoning between two markers, then text and calls."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from llama_actors.chat.formats.calls import Calls, Tools
from llama_actors.chat.formats.lark import NOTHING, Lark, either, free_text, optional
from llama_actors.chat.formats.patterns import SLOTS, beginnings, match, words
from llama_actors.chat.formats.reader import Malformed, Output, Reader, Reading
from llama_actors.messages import ToolCall

Position: TypeAlias = Literal["start", "reasoning", "after reasoning", "answer"]
"""Where in a reply the prompt ends."""


@dataclass(frozen=True, slots=True)
class Expected:
    """What one reply may consist of."""

    position: Position
    tools: Tools
    answer: Literal["free", "constrained", "none"]
    most_calls: int = 1


@dataclass(frozen=True, slots=True)
class Blocks:
    calls: Calls | None = None
    reasoning: tuple[str, str] | None = None
    """The patterns before and after it."""
    text_starts: tuple[str, ...] = ()
    """Some templates wrap text as well. The first is the answer's, and another is for text before a call."""
    text_end: str = ""

    @property
    def patterns(self) -> tuple[str, ...]:
        around_calls = self.calls.patterns if self.calls else ()
        return (*(self.reasoning or ()), *self.text_starts, self.text_end, *around_calls)

    def position(self, prompt: str) -> Position:
        tail = prompt.rstrip()
        if self.reasoning:
            start, end = map(str.strip, self.reasoning)
            # Where reasoning is a message of its own, any message may end as it does.
            is_distinct = len(words(end)) == 1 and end != self.text_end
            if tail.endswith(end if is_distinct else start + end):
                return "after reasoning"
            if tail.endswith(start):
                return "reasoning"
        return "answer" if tail.endswith(tuple(map(str.strip, self.text_starts))) else "start"

    def read(self, expected: Expected, reader: Reader, output: Output) -> Reading[None]:
        calls = self.calls if expected.tools else None
        if self.reasoning and expected.position in ("start", "reasoning"):
            yield from self._read_reasoning(*self.reasoning, expected, reader, output)

        first = [*self.text_starts, *(calls.heads if calls else ())] if expected.position != "answer" else []
        while first:
            output.text((yield from reader.spaces()))
            found = yield from self._read_any(first, expected, reader, output.text)
            if found is not None:
                output.calls(found)
            if not found:
                break

        # A constrained answer comes instead of calls, and whatever it quotes is part of it.
        later = self._after_text(calls) if expected.answer == "free" else []
        while later and (yield from reader.stream(output.text, *_first_words(later))):
            if (found := (yield from self._read_any(later, expected, reader, output.text))) is not None:
                output.calls(found)
        yield from reader.stream(output.last_text)

    def _read_reasoning(
        self, start: str, end: str, expected: Expected, reader: Reader, output: Output
    ) -> Reading[None]:
        output.text((yield from reader.spaces()))
        # Some models open the block again after the template has.
        if not (yield from reader.take(start.strip())) and expected.position == "start":
            if (yield from reader.take(end)):  # Others close it unopened, to show that they will not think.
                output.edge()
            return None
        output.edge()
        heads = [*self.calls.heads_after_text] if self.calls and expected.tools else []
        closer = words(end)[0]
        markers = (closer, *_first_words(heads))
        while (yield from reader.stream(output.reasoning, *markers)) not in (closer, None):
            # A model may forget to close the block. But a call that it only thinks about must not be run.
            written: list[str] = []
            calls: list[ToolCall] = []
            while found := (yield from self._read_any(heads, expected, reader, written.append, keep=True)):
                calls += found
                written.append((yield from reader.spaces()))
                if (yield from reader.peek(closer)) or (yield from reader.at_end()):
                    yield from match(reader, beginnings(end))
                    yield from reader.spaces()
                    if (yield from reader.at_end()):
                        return output.calls(calls)
                    output.reasoning("".join(written))
                    return output.edge()
            output.reasoning("".join(written))
        yield from match(reader, beginnings(end))
        return output.edge()

    def _read_any(
        self,
        patterns: list[str],
        expected: Expected,
        reader: Reader,
        write: Callable[[str], None],
        *,
        keep: bool = False,
    ) -> Reading[list[ToolCall] | None]:
        """Read one of the patterns, and any calls that it begins. If that fails, `write` gets the text.

        With `keep` it gets the text either way.
        """
        calls: list[ToolCall] = []
        reader.start_recording()
        try:
            found = yield from match(reader, patterns)
            if (
                self.calls
                and found.pattern in self.calls.heads | self.calls.heads_after_text
                and expected.tools
            ):
                calls = yield from self.calls.read(reader, found, expected.tools)
        except Malformed:
            write(reader.stop_recording())
            return None
        text = reader.stop_recording()
        if keep:
            write(text)
        return calls

    def _after_text(self, calls: Calls | None) -> list[str]:
        return [*filter(None, [self.text_end]), *(calls.heads_after_text if calls else ())]

    def rule(self, expected: Expected, lark: Lark) -> str:
        if not self.reasoning or expected.position in ("after reasoning", "answer"):
            return self._body_rule(expected, lark, [])
        start, end = self.reasoning
        rest = rf"{lark.through(end)} /\n{{1,2}}/?"
        if expected.position == "reasoning":
            return f"{rest} {self._body_rule(expected, lark, [])}"
        opener = lark.through(start, r"/\n{0,2}/")
        return f"({opener} {rest})? {self._body_rule(expected, lark, [words(start)[0]])}"

    def _body_rule(self, expected: Expected, lark: Lark, not_starting: list[str]) -> str:
        calls = self.calls
        assert calls
        is_begun = expected.position == "answer"
        wrapper = "" if is_begun or not self.text_starts else lark.text(self.text_starts[0])
        choices = [f"{optional(wrapper)} @answer"] if expected.answer == "constrained" else []
        leads = [] if is_begun and expected.answer != "none" else [calls.lead_rule(lark)]
        if expected.answer == "free":
            # A call with no marker is a JSON object. Wrapped text needs no guard, since it cannot be a call.
            first_words = [] if wrapper else _first_words([*calls.heads, calls.head.strip() or "{"])
            text = free_text(
                without=_first_words(self._after_text(calls)),
                not_starting=[] if is_begun else [*not_starting, *first_words],
            )
            choices.append(f"{wrapper} {lark.terminal(text)}")
            if self.text_end:
                choices.append(f"{wrapper} {lark.through(self.text_end, text)}")
            if calls.after_text is not None:
                leads.append(f"{wrapper} {calls.lead_rule(lark, text)}")
        if expected.tools and leads:
            any_lead = either(lead.strip() or NOTHING for lead in leads)
            choices.append(f"{any_lead} {calls.rule(lark, expected.tools, expected.most_calls)}")
        return either(choices)


def _first_words(patterns: Iterable[str]) -> list[str]:
    """What to watch free text for. A slot cannot be recognized there."""
    return [*dict.fromkeys(word for pattern in patterns for word in words(pattern)[:1] if word not in SLOTS)]
