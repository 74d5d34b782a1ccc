"""Ways to build the errors that handles pass on to their callers."""

from typing import TypeVar

Error = TypeVar("Error", bound=Exception)


def caused_by(cause: BaseException | None, error: Error) -> Error:
    """`raise error from cause`, for an error that will be raised later or elsewhere."""
    error.__cause__ = cause
    return error


def afresh(error: Error) -> Error:
    """A copy for one caller. A shared instance would collect the traceback of everyone it failed."""
    return caused_by(error.__cause__, type(error)(*error.args))
