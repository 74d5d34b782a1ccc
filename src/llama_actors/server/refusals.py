"""Every failure as a status code and an error of OpenAI's shape."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from llama_actors import ContextOverflow

_LONGEST_MESSAGE = 2000
"""A message may quote the request, which may be megabytes long."""
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


class Refusal(Exception):
    def __init__(
        self, message: str, *, status: int = 400, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers: Mapping[str, str] = _HEADERS.get(status, {})
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body: dict[str, Any] = {
            "error": {
                "message": message[:_LONGEST_MESSAGE],
                "type": kind,
                "param": field and field[:_LONGEST_MESSAGE],
                "code": code,
            }
        }


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Refuse the request for this field if the library finds a bad argument inside the block."""
    try:
        yield
    except ContextOverflow as error:
        raise Refusal(str(error), field=field, code="context_length_exceeded") from None
    except (ValueError, TypeError) as error:
        raise Refusal(str(error), field=field) from None
