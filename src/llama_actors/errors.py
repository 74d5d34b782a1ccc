"""Every failure that is not a bad argument. Those raise `ValueError` or `TypeError`."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from llama_actors.replies import Reply


class LlamaError(Exception):
    """The base of this package's errors."""

    reply: Reply | None = None
    """What the request had produced when it failed, if it got as far as being accepted."""
    request_id: str | None = None
    """That of the request that it ended, as in the log."""


class LoadError(LlamaError):
    """A model could not be found, converted or loaded."""


class ContextOverflow(LlamaError):
    """A prompt leaves no room for a reply.

    One that is far too long is not tokenized to its end. Then `exact` is false, and `prompt_tokens` is a
    lower bound.
    """

    def __init__(self, prompt_tokens: int, context_size: int, *, exact: bool = True) -> None:
        super().__init__(prompt_tokens, context_size)
        self.prompt_tokens = prompt_tokens
        self.context_size = context_size
        self.exact = exact

    def __str__(self) -> str:
        count = self.prompt_tokens if self.exact else f"at least {self.prompt_tokens}"
        return (
            f"the prompt has {count} tokens, and the context holds {self.context_size} "
            "including the reply; shorten the prompt or raise context_size"
        )


class TextOverflow(ContextOverflow):
    """One text of a call has more tokens than the pool takes."""

    def __init__(self, prompt_tokens: int, context_size: int, index: int) -> None:
        super().__init__(prompt_tokens, context_size)
        self.args = (prompt_tokens, context_size, index)
        self.index = index

    def __str__(self) -> str:
        return (
            f"text {self.index} has {self.prompt_tokens} tokens, and the limit is {self.context_size}; "
            "split it, or pass overflow='truncate'"
        )


class Overloaded(LlamaError):
    """A bounded queue is full. Nothing was done, so the call can be made again."""


class InvalidConstraint(LlamaError):
    """A type, schema, regex or grammar is malformed, too large, or asks for what cannot be enforced."""


class InvalidOutput(LlamaError):
    """The model produced something that cannot be used."""


class ActorCrashed(LlamaError):
    """The actor crashed on this call. Its supervisor deals with the actor; the call is not retried."""


class ActorStopped(LlamaError):
    """The actor has stopped for good: it was closed, or its supervisor gave up."""


class TooManyRestarts(LlamaError):
    """A supervisor spent its restart budget and gave up. The last crash is the `__cause__`."""


class StoreError(LlamaError):
    """The store cannot be read or written. What it held is untouched."""


class SessionConflict(StoreError):
    """This worker lost its lease on a session, which was taken over or deleted, and stored nothing more."""


class ToolError(Exception):
    """Raise this in a tool to give the model its message as the result, instead of failing the call."""


Error = TypeVar("Error", bound=Exception)


def caused_by(cause: BaseException | None, error: Error) -> Error:
    """`raise error from cause`, for an error that will be raised later or elsewhere."""
    error.__cause__ = cause
    return error


def afresh(error: Error) -> Error:
    """A copy for one caller. A shared instance would collect the traceback of everyone it failed."""
    return caused_by(error.__cause__, type(error)(*error.args))
