"""Reads a request's JSON so that no field can be ignored by accident."""

import difflib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import msgspec

from llama_actors import ContextOverflow
from llama_actors.server.refusals import Refusal

Json: TypeAlias = dict[str, Any]


class Fields:
    """Each field is taken once, and `finish` refuses those that nobody took. Null counts as absent."""

    def __init__(self, body: bytes | bytearray) -> None:
        try:
            given = msgspec.json.decode(body, type=Json)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Refusal(f"the body must be a JSON object: {error}", code="invalid_json") from None
        self._left = {name: value for name, value in given.items() if value is not None}
        self._known: list[str] = []

    def take(self, name: str, kind: Any = Any, default: Any = None) -> Any:
        self._known.append(name)
        if name not in self._left:
            return default
        try:
            return msgspec.convert(self._left.pop(name), kind, str_keys=True)
        except msgspec.ValidationError as error:
            raise Refusal(f"{name}: {error}", field=name) from None

    def require(self, name: str, kind: Any) -> Any:
        if name not in self._left:
            raise Refusal(f"{name} is required", field=name, code="missing_required_parameter")
        return self.take(name, kind)

    def ignore(self, *names: str) -> None:
        """For fields that cannot change the result."""
        for name in names:
            self.take(name)

    def allow_only(self, **neutral: object) -> None:
        """For features that we lack, which some clients send switched off."""
        for name, value in neutral.items():
            if self.take(name, default=value) != value:
                message = f"{name} is supported only as {msgspec.json.encode(value).decode()}"
                raise Refusal(message, field=name, code="unsupported_value")

    def finish(self) -> None:
        if self._left:
            name = next(iter(self._left))
            guesses = difflib.get_close_matches(name[:100], self._known, n=1, cutoff=0.8)
            advice = f"; did you mean {guesses[0]}?" if guesses else ""
            raise Refusal(f"{name} is not supported{advice}", field=name, code="unsupported_parameter")


@contextmanager
def blaming(field: str, by_word: Mapping[str, str] = {}) -> Iterator[None]:
    """Refuse the request if the library finds a bad argument inside the block.

    The library's messages name their cause, so the first of their words that is in `by_word` gives
    the field at fault. Without one it is `field`.
    """
    try:
        yield
    except ContextOverflow as error:
        raise Refusal(str(error), field=field, code="context_length_exceeded") from None
    except (ValueError, TypeError) as error:
        named = (by_word[word] for word in re.findall(r"\w+", str(error)) if word in by_word)
        raise Refusal(str(error), field=next(named, field)) from None
