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
    ProjectorFile,
    Sampling,
    WeightsSettings,
)
from llama_actors.errors import LoadError
from llama_actors.llama import hardware
from llama_actors.llama.abilities import Findings, probe, probe_drafter
from llama_actors.llama.fitting import LEAST_CACHE_TOKENS
from llama_actors.llama.hardware import choose_gpus, room_for_cache
from llama_actors.llama.projector import LazyProjector, PictureEncoder
from llama_actors.llama.rpc import leaving_if_stalled
from llama_actors.llama.weights import Loaded, check_files, identity, load_weights

_MANY_DRAFT_TOKENS, _FEW_DRAFT_TOKENS = 15, 3
"""The longest drafts of adaptive length. An MTP head drifts, and a recurrent model keeps a state for each."""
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
        self, model: _native.Model, parameters: _native.ContextParameters, drafter: _native.Model | None
    ) -> None:
        super().__init__(model, parameters, drafter)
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
        self._projector: LazyProjector | None = None
        self._log: list[Logged] = []

    @property
    def _has_opened(self) -> bool:
        """The first context gives every model its `LazyProjector`, whether or not it takes images."""
        return self._projector is not None

    @property
    def loaded_percent(self) -> int:
        return int(self._monitor.fraction * 100)

    def release_threads(self) -> None:
        _native.release_compute_threads()

    def cancel_load(self) -> None:
        self._monitor.cancel()

    def unload(self) -> None:
        self._loaded = self._grammars = self._projector = None

    def drain_log(self) -> list[Logged]:
        own, self._log = self._log, []
        return own + [
            Logged(_LEVELS[level], "llama.cpp", {"line": line}) for level, line in _native.drain_log()
        ]

    def grammars(self) -> GrammarCompiler:
        with self._grammars_lock:
            if self._grammars is None:
                assert self._loaded
                model = self._loaded.model
                pieces = [model.piece(token, special=True) for token in range(model.vocabulary_size)]
                tokenize = partial(model.tokenize, special=False)
                self._grammars = GrammarCompiler(pieces, model.control_tokens(), model.end_tokens(), tokenize)
            return self._grammars

    def lay_out(self, projector: ProjectorFile, width: int, height: int) -> tuple[list[int], bool]:
        assert self._projector
        return self._projector.lay_out(projector, width, height)

    def encoder(self, projector: ProjectorFile) -> PictureEncoder:
        assert self._projector
        return PictureEncoder(self._projector, projector)

    @property
    def encoding_pulse(self) -> int | None:
        return projector.pulse if (projector := self._projector) else None

    def kernel_set(self) -> str | None:
        """The instruction set of our CPU kernels, if they are wanted and agree with llama.cpp's."""
        # Under the callback that brings them in, llama.cpp sends an RPC server its graph again at every step.
        if self.settings.attention == "upstream" or self.settings.rpc_servers:
            return None
        try:
            return _native.kernel_set()
        except _native.NativeError as error:
            self._log.append(Logged("warning", "own kernels not used", {"reason": str(error)}))
            return None

    @contextmanager
    def exclusively(self, first_context: _native.ContextParameters | None = None) -> Iterator[Loaded]:
        """Lend the weights to one thread. What llama.cpp refuses becomes a `LoadError`."""
        with self._lock:
            check_files(self.settings)
            if self._loaded is None:
                loaded = load_weights(self.settings, self._monitor, first_context)
                check_files(self.settings)  # Loading takes long enough for a file to change under it.
                self._loaded = loaded
                if loaded.gpus:
                    self._log.append(Logged("info", "model placed", loaded.describe()))
            try:
                with leaving_if_stalled(self.settings, self._monitor):
                    yield self._loaded
            except (_native.NativeError, ValueError) as error:
                reason = str(error)
                if "alloc" in reason:  # llama.cpp has no error codes.
                    reason += "; lower context_size, cache_size, batch_size or gpu_layers"
                raise LoadError(f"cannot open {os.fsdecode(self.settings.parts[0])}: {reason}") from None

    def open(self, settings: ContextSettings) -> LlamaContext:
        with self.exclusively(_least_parameters(settings)) as loaded:
            check_files(settings)
            context = self._open_with_any_drafter(loaded, settings)
            check_files(settings)  # The adapters were read just now.
            if not self._has_opened:
                self._projector = _projector_for(loaded, context.limits, self._monitor)
            return context

    def _open_with_any_drafter(self, loaded: Loaded, settings: ContextSettings) -> LlamaContext:
        """Under "auto", a drafter is never why a model fails to open."""
        try:
            return self._open(loaded, settings)
        except (_native.NativeError, ValueError, LoadError) as error:
            if self.settings.drafting != "auto" or not loaded.drafter:
                raise
            reason = str(error)
        context = self._open(alone := loaded._replace(drafter=None), settings)
        self._log.append(Logged("info", "drafter not used", {"reason": reason}))
        if not self._has_opened:  # No other context drafts with it, so its weights can go.
            self._loaded = alone
        return context

    def _open(self, loaded: Loaded, settings: ContextSettings) -> LlamaContext:
        model, placement = loaded.model, loaded.placement
        parameters = _parameters(settings)
        kernels = self.kernel_set()
        parameters.own_kernels = kernels is not None
        findings = probe(model, parameters)
        if (settings.draft_tokens or loaded.drafter) and not findings.abilities.takes_drafts_back:
            raise LoadError("llama.cpp cannot take drafts back on this architecture; set speculation='off'")
        drafter, findings = self._try_drafter(loaded, parameters, findings)
        abilities = findings.abilities
        drafts = settings.draft_tokens if abilities.takes_drafts_back else 0
        if drafts is None and drafter and findings.drafter == "mtp":
            drafts = max(_FEW_DRAFT_TOKENS, drafter.head_layers)
        elif drafts is None:
            drafts = _FEW_DRAFT_TOKENS if model.recurrent else _MANY_DRAFT_TOKENS

        memory_bytes = hardware.memory_bytes()
        room = room_for_cache(
            replace(self.settings, gpu_layers=placement.gpu_layers, tensor_split=placement.tensor_split),
            choose_gpus(self.settings, _native.devices()),
            layers=model.layers,
            weights_bytes=loaded.weights_bytes - loaded.cpu_expert_bytes,
            memory_bytes=memory_bytes,
            working_bytes=loaded.needs.compute_bytes,
        )
        footprint, drafting = findings.footprint(drafts), replace(settings, draft_tokens=drafts)
        # Idle slots would slow every step down, or take their share of a cache that is divided among slots.
        if settings.idle_slots is None and not (findings.skips_idle_cells and abilities.shares):
            drafting = replace(drafting, idle_slots=0)
        most_slots = hardware.MOST_SLOTS - abilities.rewinds  # Segments pass through a sequence of their own.
        sizes = hardware.choose_sizes(
            drafting, model.trained_context, footprint, room.budget_bytes, most_slots
        )
        hardware.check_fits(sizes, footprint, room, sizes.slots + (settings.idle_slots or 0))

        parameters.cache_size = sizes.cache_size
        parameters.sequences, parameters.idle_sequences = sizes.slots, sizes.idle_slots
        parameters.draft_tokens = drafts
        parameters.batch_size = sizes.batch_size
        context = LlamaContext(model, parameters, drafter)
        ram_cache_bytes = settings.ram_cache_bytes
        if ram_cache_bytes is None:
            ram_cache_bytes = min(1 << 30, memory_bytes // 16 // self.settings.neighbours)
        context.limits = replace(
            sizes,
            threads=parameters.threads,
            kernels=kernels if kernels and parameters.own_kernels else "upstream",
            ram_cache_bytes=ram_cache_bytes,
            on_cpu=not placement.gpu_layers,
            cache=abilities,
            drafter=findings.drafter if context.max_drafts else None,
            draft_tokens=context.max_drafts,
            fingerprint=self._fingerprint(context, settings, sizes, loaded, abilities),
            parameters=model.parameters,
            weights_bytes=loaded.weights_bytes,
            gpu_layers=placement.gpu_layers,
            cpu_moe=placement.cpu_moe,
        )
        return context

    def _try_drafter(
        self, loaded: Loaded, parameters: _native.ContextParameters, alone: Findings
    ) -> tuple[_native.Model | None, Findings]:
        """A context with these parameters has just worked alone, so a failure is the drafter's."""
        if loaded.drafter is None:
            return None, alone
        if isinstance(loaded.drafter, LoadError):
            raise LoadError(str(loaded.drafter))
        try:
            return loaded.drafter.model, probe_drafter(loaded.model, loaded.drafter, parameters, alone)
        except (_native.NativeError, ValueError) as error:
            wanted = "a drafter made for it" if self.settings.drafting == "draft" else "this model's own head"
            raise ValueError(f"{error}; give {wanted}, or set speculation='off'") from None

    def _fingerprint(
        self,
        context: _native.Context,
        settings: ContextSettings,
        sizes: Limits,
        loaded: Loaded,
        abilities: CacheAbilities,
    ) -> str:
        """The native fingerprint covers the state's layout and version. This adds what decides its values."""
        facts: list[object] = [
            context.fingerprint,
            [identity(path) for path in self.settings.files],
            [(identity(path), scale) for path, scale in settings.adapters],
            (settings.rope_scaling, settings.rope_factor, settings.rope_base, settings.rope_original_context),
        ]
        if loaded.has_long_rope:
            facts.append(sizes.cache_size)
        if not abilities.shares:  # A memory with a stream for each slot saves their number.
            facts.append(sizes.slots + sizes.idle_slots)
        return hashlib.sha256(repr(tuple(facts)).encode()).hexdigest()


def _projector_for(loaded: Loaded, limits: Limits, monitor: _native.LoadMonitor) -> LazyProjector:
    model, own = loaded.model, limits.kernels != "upstream"

    def load(path: bytes, device: str) -> _native.Projector:
        return _native.Projector(
            model, path, device=device, threads=limits.threads, own_kernels=own, monitor=monitor
        )

    local = (gpu.name for gpu in loaded.gpus if limits.gpu_layers and gpu.kind != "remote")
    return LazyProjector(load, next(local, ""))


def _parameters(settings: ContextSettings) -> _native.ContextParameters:
    parameters = _native.ContextParameters()
    parameters.threads = settings.threads or hardware.usable_cores()
    parameters.key_type, parameters.value_type = settings.kv_type
    parameters.flash_attention, parameters.adapters = settings.flash_attention, settings.adapters
    for name in ("rope_scaling", "rope_factor", "rope_base", "rope_original_context"):
        setattr(parameters, name, getattr(settings, name))
    return parameters


def _least_parameters(settings: ContextSettings) -> _native.ContextParameters:
    """The sizes that were given, and the least that are useful for the others."""
    parameters = _parameters(settings)
    parameters.adapters = []
    parameters.cache_size = settings.cache_size or settings.context_size or LEAST_CACHE_TOKENS
    parameters.sequences, parameters.idle_sequences = settings.slots or 1, settings.idle_slots or 0
    parameters.batches = True
    drafts = settings.draft_tokens
    parameters.draft_tokens = _FEW_DRAFT_TOKENS if drafts is None else drafts
    parameters.batch_size = max(
        settings.batch_size, parameters.sequences + parameters.idle_sequences + parameters.draft_tokens + 1
    )
    return parameters
