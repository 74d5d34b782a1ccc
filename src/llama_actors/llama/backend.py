"""llama.cpp under an engine: the weights that a host opens contexts on, and a context as a backend."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec.structs import asdict

from llama_actors import _native
from llama_actors.engine.backend import Blob, Entry, Masks, Outcome, StateLost
from llama_actors.engine.grammar import GrammarCompiler
from llama_actors.engine.host import ModelHost
from llama_actors.engine.protocol import Command, ContextSettings, Event, HostSpec, Limits, Sample, Sampling
from llama_actors.errors import LoadError
from llama_actors.llama import sizing
from llama_actors.llama.devices import all_devices, choose_gpus, room_for_cache
from llama_actors.llama.weights import LazyWeights, check_files, identity

_ADAPTIVE_DRAFT_TOKENS = 15
_ADAPTIVE_DRAFT_TOKENS_WITH_STATE = 3
"""For an MTP head, which drifts; and for recurrent models, which keep a state for every draft."""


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


class ModelHostSpec(HostSpec, frozen=True):
    commands = Command
    events = Event

    def build(self, emit: Callable[[Event], None]) -> ModelHost:
        return ModelHost(LlamaWeights(self.weights), self.weights, emit)


class LlamaWeights(LazyWeights):
    _grammars: GrammarCompiler | None = None

    def unload(self) -> None:
        super().unload()
        self._grammars = None

    def grammars(self) -> GrammarCompiler:
        with self.exclusively() as (model, _):
            if self._grammars is None:
                pieces = [model.piece(token, special=True) for token in range(model.vocabulary_size)]
                tokenize = partial(model.tokenize, special=False)
                self._grammars = GrammarCompiler(pieces, model.control_tokens(), model.end_tokens(), tokenize)
            return self._grammars

    def open(self, settings: ContextSettings) -> LlamaContext:
        with self.exclusively() as (model, head):
            check_files(settings)
            context = self._open(model, head, settings)
            check_files(settings)  # The adapters were read just now.
            return context

    def _open(
        self, model: _native.Model, head: _native.Model | None, settings: ContextSettings
    ) -> LlamaContext:
        parameters = _parameters(settings)
        bytes_per_token, recurrent_bytes, window_bytes = _measure(model, parameters)
        if head:
            try:
                _native.Context(
                    model, parameters, head
                )  # This small context has just worked without the head.
            except _native.NativeError as error:
                raise self.refusal(f"{error}; give this model's own head, or set speculation='off'") from None
        drafts = settings.draft_tokens
        if drafts is None:
            drafts = _ADAPTIVE_DRAFT_TOKENS_WITH_STATE if head or recurrent_bytes else _ADAPTIVE_DRAFT_TOKENS
        footprint = sizing.Footprint(bytes_per_token, recurrent_bytes * (1 + drafts) + window_bytes)
        memory_bytes = sizing.memory_bytes()
        gpus = choose_gpus(self.settings, all_devices())
        room = room_for_cache(
            self.settings,
            gpus,
            layers=model.layers,
            weights_bytes=model.size_bytes,
            memory_bytes=memory_bytes,
        )
        sizes = sizing.choose_sizes(settings, model.trained_context, footprint, room.budget_bytes)
        sizing.check_fits(sizes, footprint, room)

        parameters.cache_size = sizes.cache_size
        parameters.sequences = sizes.slots
        parameters.draft_tokens = drafts
        parameters.batch_size = max(settings.batch_size, sizes.slots + drafts + 1)
        context = _native.Context(model, parameters, head)
        if settings.draft_tokens and not context.max_drafts:
            raise LoadError("llama.cpp cannot take drafts back on this architecture; set speculation='off'")
        ram_cache_bytes = settings.ram_cache_bytes
        if ram_cache_bytes is None:
            ram_cache_bytes = min(1 << 30, memory_bytes // 16 // self.settings.neighbours)
        limits = Limits(
            context_size=sizes.context_size,
            slots=sizes.slots,
            cache_size=sizes.cache_size,
            batch_size=parameters.batch_size,
            threads=parameters.threads,
            ram_cache_bytes=ram_cache_bytes,
            bytes_per_token=bytes_per_token,
            on_cpu=self.settings.gpu_layers == 0 or not gpus,
            rewindable=context.rewindable,
            drafter=("mtp" if head else "prompt_lookup") if context.max_drafts else None,
            draft_tokens=context.max_drafts,
            pads_drafts=context.recurrent,
            fingerprint=self._fingerprint(context, settings),
            parameters=model.parameters,
            weights_bytes=model.size_bytes,
        )
        return LlamaContext(model, context, limits)

    def _fingerprint(self, context: _native.Context, settings: ContextSettings) -> str:
        """The native fingerprint covers the state's layout and version. This adds what decides its values."""
        facts = (
            context.fingerprint,
            [identity(path) for path in self.settings.files],
            [(identity(path), scale) for path, scale in settings.adapters],
            (settings.rope_scaling, settings.rope_factor, settings.rope_base, settings.rope_original_context),
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()


def _parameters(settings: ContextSettings) -> _native.ContextParameters:
    parameters = _native.ContextParameters()
    parameters.threads = settings.threads or sizing.usable_cores()
    parameters.key_type, parameters.value_type = settings.kv_type
    parameters.flash_attention, parameters.adapters = settings.flash_attention, settings.adapters
    for name in ("rope_scaling", "rope_factor", "rope_base", "rope_original_context"):
        setattr(parameters, name, getattr(settings, name))
    return parameters


def _measure(model: _native.Model, parameters: _native.ContextParameters) -> tuple[int, int, int]:
    """Bytes of state for each token, for a slot's recurrent layers, and for its sliding window.

    Architectures lay out their memory in too many ways to compute this. So a small context decodes two
    tokens, which also pages the weights in and shows at once whether the model can run at all.
    """
    probe = _native.Context(model, parameters)
    whole, partial = [], []
    for _ in range(2):
        probe.run([(0, [max(model.bos, 0)], 0)])
        whole.append(len(probe.save(0)))
        partial.append(len(probe.checkpoint(0)))
    window_growth = partial[1] - partial[0]
    recurrent_bytes = partial[0] if probe.recurrent else 0
    return whole[1] - whole[0] - window_growth, recurrent_bytes, window_growth * model.sliding_window
