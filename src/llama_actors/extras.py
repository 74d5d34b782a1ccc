"""Says which extra to install when a module's optional dependency is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error}; install llama_actors with its {extra} extra"
        raise ModuleNotFoundError(message, name=error.name) from None
