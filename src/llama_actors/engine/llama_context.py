"""A llama.cpp context, as an engine's backend."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import asdict

from llama_actors import _native
from llama_actors.engine.backend import Blob, Entry, Masks, Outcome, StateLost
from llama_actors.engine.protocol import Sample, Sampling
from llama_actors.engine.settings import Limits


class LlamaContext:
    def __init__(self, model: _native.Model, context: _native.Context, limits: Limits) -> None:
        self.limits = limits
        self.end_tokens = frozenset(model.end_tokens())
        self._model = model
        self._context = context

    @property
    def pulse(self) -> int:
        return self._context.pulse

    def set_interrupted(self, value: bool) -> None:
        self._context.set_interrupted(value)

    def piece(self, token: int, *, control: bool) -> bytes:
        return self._model.piece(token, special=control)

    def start_sampling(self, slot: int, sampling: Sampling, history: Sequence[int], produced: int) -> None:
        self._context.start_sampling(slot, _native.SamplerParameters(**asdict(sampling)), history, produced)

    def draft(self, requests: Sequence[tuple[int, int, int]]) -> list[list[int]]:
        return self._context.draft(requests)

    def run(self, entries: Sequence[Entry], masks: Masks) -> tuple[Outcome, list[list[Sample]]]:
        return self._context.run(entries, masks)

    def commit(self, dropped: Sequence[int]) -> None:
        self._context.commit(dropped)

    def rewind(self, slot: int, length: int, checkpoint: Blob | None) -> None:
        with _losing_state():
            self._context.rewind(slot, length, checkpoint)

    def copy(self, source: int, target: int) -> None:
        with _losing_state():
            self._context.copy(source, target)

    def deduplicate(self, source: int, target: int, length: int) -> None:
        self._context.deduplicate(source, target, length)

    def checkpoint(self, slot: int) -> Blob:
        return self._context.checkpoint(slot)

    def save(self, slot: int) -> Blob:
        return self._context.save(slot)

    def restore(self, slot: int, state: Blob) -> None:
        with _losing_state():
            self._context.restore(slot, state)


@contextmanager
def _losing_state() -> Iterator[None]:
    try:
        yield
    except _native.NativeError as error:
        raise StateLost(str(error)) from None
