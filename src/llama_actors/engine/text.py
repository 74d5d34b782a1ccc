"""Turns a request's token bytes into text that is safe to stream."""

import codecs


class TextAssembler:
    """Holds back half a character, and whatever may turn out to begin a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stopped = False
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def add(self, piece: bytes) -> str:
        """Return the text that this piece makes final."""
        text = self._held + self._decoder.decode(piece)
        # The stop that ends first wins, so the result does not depend on how tokens split the text.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        final = min((_start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[final:]
        return text[:final]

    def flush(self) -> str:
        """Return the held text, now that no stop string can follow. Half a character is dropped."""
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
