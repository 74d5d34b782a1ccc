"""Loggers that say nothing until the application sets up structlog or `logging`."""

import logging
from typing import Any

import structlog

logging.getLogger("llama_actors").addHandler(logging.NullHandler())

_as_text = structlog.processors.KeyValueRenderer(key_order=["event"])


def _for_logging(logger: Any, level: str, event: Any) -> tuple[tuple[str], dict[str, Any]]:
    """`logging` gets an exception as it is, so that its handlers show the traceback."""
    error = event.pop("exc_info", None)
    return (_as_text(logger, level, event),), {"exc_info": error}


_PLAIN: list[Any] = [structlog.stdlib.filter_by_level, _for_logging]


class Logger:
    """Follows the application's structlog set-up, and without one writes to `logging`.

    The choice is made for each event because unconfigured structlog prints to stdout, and
    applications configure it after their imports.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._plain = structlog.wrap_logger(
            logging.getLogger(name), _PLAIN, structlog.stdlib.BoundLogger, cache_logger_on_first_use=True
        )

    def __getattr__(self, level: str) -> Any:
        return getattr(structlog.get_logger(self._name) if structlog.is_configured() else self._plain, level)
