"""llama.cpp under an engine: the weights that a host opens contexts on, and a context as a backend."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec.structs import asdict, replace

from llama_actors import _native
from llama_actors.engine.backend import StateLost
from llama_actors.engine.grammar import GrammarCompiler
from llama_actors.engine.host import ModelHost
from llama_actors.engine.protocol import (
    CacheAbilities,
    Command,
    ContextSettings,
    Event,
    HostSpec,
    Level,
    Limits,
    Logged,
    Sampling,
    WeightsSettings,
)
from llama_actors.errors import LoadError
from llama_actors.llama import hardware
from llama_actors.llama.hardware import choose_gpus, room_for_cache
from llama_actors.llama.rpc import leaving_if_stalled
from llama_actors.llama.weights import Loaded, check_files, identity, load_weights

_ADAPTIVE_DRAFT_TOKENS = 15
_ADAPTIVE_DRAFT_TOKENS_WITH_STATE = 3
"""For an MTP head, which drifts; and for recurrent models, which keep a state for every draft."""
_LEVELS: dict[str, Level] = {"debug": "debug", "warning": "info", "error": "error"}
"""llama.cpp warns of much that is as it should be, such as a cache larger than one context."""


@contextmanager
def _losing_state() -> Iterator[None]:
    try:
        yield
    except _native.NativeError as error:
        raise StateLost(str(error)) from None


class LlamaContext(_native.Context):
    """The native context is already most of a `Backend`."""

    limits: Limits

    def __init__(
        self, model: _native.Model, parameters: _native.ContextParameters, head: _native.Model | None
    ) -> None:
        super().__init__(model, parameters, head)
        self.end_tokens = frozenset(model.end_tokens())
        self.piece = model.piece

    def start_sampling(self, slot: int, sampling: Sampling, history: Sequence[int], produced: int) -> None:  # type: ignore[override]
        super().start_sampling(slot, _native.SamplerParameters(**asdict(sampling)), history, produced)

    rewind = _losing_state()(_native.Context.rewind)
    copy = _losing_state()(_native.Context.copy)
    restore = _losing_state()(_native.Context.restore)


class ModelHostSpec(HostSpec, frozen=True):
    commands = Command
    events = Event

    def build(self, emit: Callable[[Event], None]) -> ModelHost:
        return ModelHost(LlamaWeights(self.weights), self.weights, emit)


class LlamaWeights:
    """Loaded by whichever thread first wants a context."""

    def __init__(self, settings: WeightsSettings) -> None:
        self.settings = settings
        self._monitor = _native.LoadMonitor()
        self._lock = threading.Lock()  # Making a context can write to the model's parameters.
        self._loaded: Loaded | None = None
        self._grammars_lock = threading.Lock()
        self._grammars: GrammarCompiler | None = None

    @property
    def loaded_percent(self) -> int:
        return int(self._monitor.fraction * 100)

    def release_threads(self) -> None:
        _native.release_compute_threads()

    def cancel_load(self) -> None:
        self._monitor.cancel()

    def unload(self) -> None:
        self._loaded = self._grammars = None

    def drain_log(self) -> list[Logged]:
        return [Logged(_LEVELS[level], "llama.cpp", {"line": line}) for level, line in _native.drain_log()]

    def grammars(self) -> GrammarCompiler:
        with self._grammars_lock:
            if self._grammars is None:
                assert self._loaded
                model, _ = self._loaded
                pieces = [model.piece(token, special=True) for token in range(model.vocabulary_size)]
                tokenize = partial(model.tokenize, special=False)
                self._grammars = GrammarCompiler(pieces, model.control_tokens(), model.end_tokens(), tokenize)
            return self._grammars

    @contextmanager
    def exclusively(self) -> Iterator[Loaded]:
        """Lend the weights to one thread. What llama.cpp refuses becomes a `LoadError`."""
        with self._lock:
            check_files(self.settings)
            if self._loaded is None:
                loaded = load_weights(self.settings, self._monitor)
                check_files(self.settings)  # Loading takes long enough for a file to change under it.
                self._loaded = loaded
            try:
                with leaving_if_stalled(self.settings, self._monitor):
                    yield self._loaded
            except (_native.NativeError, ValueError) as error:
                reason = str(error)
                if "alloc" in reason:  # llama.cpp has no error codes.
                    reason += "; lower context_size, cache_size, batch_size or gpu_layers"
                raise LoadError(f"cannot open {os.fsdecode(self.settings.parts[0])}: {reason}") from None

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
            try:  # This small context has just worked without the head, so a failure is the head's.
                _native.Context(model, parameters, head)
            except _native.NativeError as error:
                raise ValueError(f"{error}; give this model's own head, or set speculation='off'") from None
        drafts = settings.draft_tokens
        if drafts is None:
            drafts = _ADAPTIVE_DRAFT_TOKENS_WITH_STATE if head or recurrent_bytes else _ADAPTIVE_DRAFT_TOKENS
        footprint = hardware.Footprint(bytes_per_token, recurrent_bytes * (1 + drafts) + window_bytes)
        memory_bytes = hardware.memory_bytes()
        gpus = choose_gpus(self.settings, _native.devices())
        room = room_for_cache(
            self.settings,
            gpus,
            layers=model.layers,
            weights_bytes=model.size_bytes,
            memory_bytes=memory_bytes,
        )
        drafting = replace(settings, draft_tokens=drafts)
        sizes = hardware.choose_sizes(drafting, model.trained_context, footprint, room.budget_bytes)
        hardware.check_fits(sizes, footprint, room)

        parameters.cache_size = sizes.cache_size
        parameters.sequences = sizes.slots
        parameters.draft_tokens = drafts
        parameters.batch_size = sizes.batch_size
        context = LlamaContext(model, parameters, head)
        if settings.draft_tokens and not context.max_drafts:
            raise LoadError("llama.cpp cannot take drafts back on this architecture; set speculation='off'")
        ram_cache_bytes = settings.ram_cache_bytes
        if ram_cache_bytes is None:
            ram_cache_bytes = min(1 << 30, memory_bytes // 16 // self.settings.neighbours)
        context.limits = replace(
            sizes,
            threads=parameters.threads,
            ram_cache_bytes=ram_cache_bytes,
            on_cpu=self.settings.gpu_layers == 0 or not gpus,
            cache=CacheAbilities(
                memory="recurrent"
                if context.recurrent
                else "sliding_window"
                if model.sliding_window
                else "attention",
                rewinds=context.rewindable,
            ),
            drafter=("mtp" if head else "prompt_lookup") if context.max_drafts else None,
            draft_tokens=context.max_drafts,
            fingerprint=self._fingerprint(context, settings),
            parameters=model.parameters,
            weights_bytes=model.size_bytes,
        )
        return context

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
    parameters.threads = settings.threads or hardware.usable_cores()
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
