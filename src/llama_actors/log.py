"""Loggers that say nothing until the application sets up structlog or `logging`."""

import logging
import secrets
from typing import Any

import structlog
from structlog.contextvars import get_contextvars, merge_contextvars

logging.getLogger("llama_actors").addHandler(logging.NullHandler())

_as_text = structlog.processors.KeyValueRenderer(key_order=["event"])


def _for_logging(logger: Any, level: str, event: Any) -> tuple[tuple[str], dict[str, Any]]:
    """`logging` gets an exception as it is, so that its handlers show the traceback."""
    error = event.pop("exc_info", None)
    return (_as_text(logger, level, event),), {"exc_info": error}


_PLAIN: list[Any] = [structlog.stdlib.filter_by_level, merge_contextvars, _for_logging]


class Logger:
    """Follows the application's structlog set-up, and without one writes to `logging`.

    The choice is made for each event because unconfigured structlog prints to stdout, and
    applications configure it after their imports. Either way, an event has the fields that are bound in
    the context variables.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._plain = structlog.wrap_logger(
            logging.getLogger(name), _PLAIN, structlog.stdlib.BoundLogger, cache_logger_on_first_use=True
        )

    def __getattr__(self, level: str) -> Any:
        if not structlog.is_configured():
            return getattr(self._plain, level)
        return getattr(structlog.get_logger(self._name).bind(**get_contextvars()), level)


def choose_request_id() -> str:
    """The id that the application has bound for this work, or else a new one."""
    return str(get_contextvars().get("request_id") or secrets.token_hex(12))
