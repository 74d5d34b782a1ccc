"""Splits a reply, as it arrives, into text, reasoning and calls."""

from collections.abc import Callable

from llama_actors.chat.formats.reader import SPACES, Reader, Reading
from llama_actors.messages import ToolCall
from llama_actors.replies import Part, Reasoning, Text


class Output:
    """Collects the parts of a reply. White space waits here until it is known not to touch a block."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._spaces: list[str] = []
        self._at_edge = False

    def text(self, piece: str) -> None:
        self._write(Text, piece)

    def reasoning(self, piece: str) -> None:
        self._write(Reasoning, piece)

    def last_text(self, piece: str) -> None:
        """Text that no block can follow, so that nothing has to wait."""
        if self._at_edge:
            piece = piece.lstrip(SPACES)
        elif self._spaces:
            piece, self._spaces = "".join(self._spaces) + piece, []
        if piece:
            self._at_edge = False
            self.parts.append(Text(piece))

    def calls(self, calls: list[ToolCall]) -> None:
        self.edge()
        self.parts += calls

    def edge(self) -> None:
        """A block begins or ends here."""
        self._spaces, self._at_edge = [], True

    def _write(self, kind: type[Text] | type[Reasoning], piece: str) -> None:
        if self._at_edge:
            piece = piece.lstrip(SPACES)
        if body := piece.rstrip(SPACES):
            self.parts.append(kind("".join(self._spaces) + body))
            self._spaces, self._at_edge = [], False
        if len(body) < len(piece):
            self._spaces.append(piece[len(body) :])


class Parser:
    """For one reply. It never raises: whatever it cannot make sense of is text."""

    def __init__(self, read: Callable[[Reader, Output], Reading[None]]) -> None:
        self._reader, self._output = Reader(), Output()
        self._reading = read(self._reader, self._output)

    def feed(self, text: str) -> list[Part]:
        """Return the parts that this piece makes final."""
        self._reader.add(text)
        next(self._reading, None)
        parts, self._output.parts = self._output.parts, []
        return parts

    def finish(self) -> list[Part]:
        """Return what was held back, now that nothing follows."""
        self._reader.ended = True
        return self.feed("")
