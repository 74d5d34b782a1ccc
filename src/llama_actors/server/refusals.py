"""Why a request was not answered, and how each protocol says so."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from llama_actors import (
    ActorStopped,
    ContextOverflow,
    InvalidOutput,
    LlamaError,
    LoadError,
    Overloaded,
    StoreError,
)
from llama_actors.log import Logger

log = Logger("llama_actors.server")

Json: TypeAlias = dict[str, Any]

_LONGEST_MESSAGE = 2000
"""A message may quote the request, which may be megabytes long."""
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


class Refusal(Exception):
    def __init__(
        self, message: str, *, status: int = 400, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status = status
        self.field = field and field[:_LONGEST_MESSAGE]
        self.code = code
        self.headers: Mapping[str, str] = _HEADERS.get(status, {})
        self.overflow: ContextOverflow | None = None


def not_serving(message: str) -> Refusal:
    """The model or the whole server has stopped, so a client should try another."""
    return Refusal(message, status=503, code="model_stopped")


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Refuse the request for this field if the library finds a bad argument inside the block."""
    try:
        yield
    except ContextOverflow as error:
        refusal = Refusal(str(error), field=field, code="context_length_exceeded")
        refusal.overflow = error
        raise refusal from None
    except (ValueError, TypeError) as error:
        raise Refusal(str(error), field=field) from None


def refusal_for(error: Exception) -> Refusal:
    """A failure that is not the client's doing is logged here."""
    match error:
        case Refusal():
            return error
        case Overloaded():
            return Refusal(str(error), status=429, code="overloaded")
        case ActorStopped():
            return not_serving(str(error))
        case InvalidOutput():  # Its message quotes the reply, which no log may hold.
            log.error("http request failed", error=type(error).__name__)
            return Refusal(str(error), status=500)
    log.error("http request failed", exc_info=error)
    # A bug's message is not for clients, and nor are the paths and hosts that these two name.
    if isinstance(error, LoadError | StoreError):
        what = "model cannot be loaded" if isinstance(error, LoadError) else "store cannot be used"
        return Refusal(f"the {what}, and the server's log has the cause", status=503)
    message = error if isinstance(error, LlamaError) else "the server failed, and its log has the cause"
    return Refusal(str(message), status=500)


@dataclass(frozen=True, slots=True)
class Dialect:
    """What differs between protocols on every route."""

    error: Callable[[Refusal, str], Json]
    """Takes the request's id too."""
    names_events: bool = False
    """Whether a server-sent event has its `type` on a line of its own as well."""
    last_event: bytes = b""


# Gateways and agents tell an overflow by each protocol's own words, and then fall back or compact.


def _openai_error(refusal: Refusal, request_id: str) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "server_error")
    message = str(refusal)
    if overflow := refusal.overflow:
        message = f"This model's maximum context length is {overflow.context_size} tokens: {message}"
    return {"error": {"message": message, "type": kind, "param": refusal.field, "code": refusal.code}}


def _anthropic_error(refusal: Refusal, request_id: str) -> Json:
    kinds = {
        401: "authentication_error",
        404: "not_found_error",
        408: "timeout_error",
        413: "request_too_large",
        429: "rate_limit_error",
    }
    kind = kinds.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error")
    message = _with_field(refusal)
    if overflow := refusal.overflow:
        message = f"prompt is too long: {overflow.prompt_tokens} tokens > {overflow.context_size - 1} maximum"
    details = {"details": {"error_code": refusal.code}} if refusal.code else {}
    return {"type": "error", "error": {"type": kind, "message": message} | details, "request_id": request_id}


def _llama_server_error(refusal: Refusal, request_id: str) -> Json:
    kinds = {
        401: "authentication_error",
        404: "not_found_error",
        429: "unavailable_error",
        501: "not_supported_error",
        503: "unavailable_error",
    }
    kind = kinds.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "server_error")
    message = _with_field(refusal)
    if refusal.overflow:
        kind, message = "exceed_context_size_error", f"request exceeds the available context size: {refusal}"
    return {"error": {"code": refusal.status, "message": message, "type": kind}}


def _with_field(refusal: Refusal) -> str:
    """For protocols whose errors have no other place for it."""
    is_named = not refusal.field or str(refusal).startswith(refusal.field)
    return str(refusal) if is_named else f"{refusal.field}: {refusal}"


OPENAI = Dialect(_openai_error, last_event=b"data: [DONE]\n\n")
RESPONSES = Dialect(_openai_error, names_events=True)
ANTHROPIC = Dialect(_anthropic_error, names_events=True)
LLAMA_SERVER = Dialect(_llama_server_error)
