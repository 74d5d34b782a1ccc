"""The options of a pool and of its calls, and what those left out become."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias, TypedDict

from msgspec import Meta, Struct

from llama_actors.errors import LoadError
from llama_actors.hosting.files import ModelFiles
from llama_actors.hosting.options import UNCHECKED, Hosting, HostingOptions, parse_hosting, pick
from llama_actors.llama.embedder import Pooling, WorkerSettings
from llama_actors.llama.hardware import has_gpu
from llama_actors.llama.weights import tensor_sizes
from llama_actors.validation import checked, checked_text

Overflow: TypeAlias = Literal["raise", "truncate"]
_Tokens: TypeAlias = Annotated[int, Meta(ge=1, le=1 << 15)]

_POOLINGS: dict[str, Pooling] = {"1": "mean", "2": "cls", "3": "last", "4": "rank"}
_MOST_USUAL_WORKERS = 4
_USUAL_CONTEXT_TOKENS = 4096
"""Each worker has buffers for its longest text, and some models were trained to 32,768 tokens."""


class EmbedOptions(TypedDict, total=False):
    """For one call, or for all of a pool's. `None` is the same as leaving an option out."""

    kind: Literal["document", "query"] | None
    normalize: bool | None
    dimensions: Annotated[int, Meta(ge=1)] | None
    overflow: Overflow | None


class EmbedderOptions(EmbedOptions, HostingOptions, total=False):
    """docs/embeddings.md describes each."""

    pooling: Pooling | None
    query_prefix: str | None
    document_prefix: str | None
    context_size: _Tokens | None

    workers: Annotated[int, Meta(ge=1, le=256)] | None
    batch_size: _Tokens | None
    flash_attention: bool | None


class EmbedSettings(Struct, frozen=True, kw_only=True):
    """`EmbedOptions` and the prefixes, checked and complete."""

    kind: Literal["document", "query"] = "document"
    normalize: bool = True
    dimensions: int | None = None
    overflow: Overflow = "raise"
    query_prefix: str = ""
    document_prefix: str = ""

    def check_dimensions(self, width: int) -> None:
        if (self.dimensions or 0) > width:
            raise ValueError(f"dimensions is {self.dimensions}, and this model's vectors have {width}")


class PoolSettings(Struct, frozen=True, kw_only=True):
    """`EmbedderOptions`, checked. What is `None` depends on the model's file."""

    hosting: Hosting
    defaults: EmbedSettings
    pooling: Pooling | None = None
    context_size: int | None = None
    workers: int | None = None
    batch_size: int | None = None
    flash_attention: bool | None = None


def parse_embedder_options(source: object, given: Mapping[str, Any]) -> PoolSettings:
    options = checked(given, EmbedderOptions, unchecked=UNCHECKED)
    for name in ("query_prefix", "document_prefix"):
        checked_text(name, options.get(name, ""))
    if options.get("workers", 1) > options.get("threads", float("inf")):
        raise ValueError(
            f"threads ({options['threads']}) is shared by the workers, so it cannot be less than workers "
            f"({options['workers']})"
        )
    hosting = parse_hosting(source, options)
    return pick(PoolSettings, options, hosting=hosting, defaults=pick(EmbedSettings, options))


def plan_workers(settings: PoolSettings, files: ModelFiles) -> tuple[WorkerSettings, tuple[int, ...]]:
    """Return what each worker's context is to be, and each one's share of the threads."""
    metadata, weights, threads = files.metadata, files.weights, settings.hosting.threads
    on_gpu = bool(weights.rpc_servers or has_gpu()) if weights.gpu_layers is None else weights.gpu_layers != 0
    # Threads that share a batch wait for each other, so more workers are faster. But each needs a context,
    # which is large for a causal model.
    is_encoder = metadata.get(f"{files.architecture}.attention.causal") == "false"
    usual_workers = min(threads, _MOST_USUAL_WORKERS) if is_encoder and not on_gpu else 1
    shares = divide_threads(threads, settings.workers or usual_workers)

    trained = int(metadata.get(f"{files.architecture}.context_length", 0))
    context_size = settings.context_size or min(trained, _USUAL_CONTEXT_TOKENS)
    if context_size > trained:
        raise LoadError(
            f"context_size is {context_size}, and {files.path} has positions for only {trained} tokens"
        )
    # A query waits for the batch before it, so on a CPU one is just large enough to occupy the threads.
    batch_size = settings.batch_size or (2048 if on_gpu else min(128 * min(shares), 512))
    worker = WorkerSettings(
        pooling=_pooling(settings.pooling, files),
        context_size=context_size,
        batch_size=batch_size,
        flash_attention=settings.flash_attention,
    )
    return worker, shares


def divide_threads(threads: int, workers: int) -> tuple[int, ...]:
    """Each worker's share, which is at least one."""
    each, spare = divmod(threads, workers)
    return tuple(max(each + (worker < spare), 1) for worker in range(workers))


def is_reranker(files: ModelFiles) -> bool:
    """Older conversions of cross-encoders name no pooling."""
    return _named_pooling(files) in (None, "rank") and _has_classifier(files)


def _named_pooling(files: ModelFiles) -> Pooling | None:
    return _POOLINGS.get(files.metadata.get(f"{files.architecture}.pooling_type", ""))


def _has_classifier(files: ModelFiles) -> bool:
    return any(name.startswith("cls.") for name in tensor_sizes(files.weights.parts))


def _pooling(chosen: Pooling | None, files: ModelFiles) -> Pooling:
    pooling = chosen or _named_pooling(files)
    if pooling not in (None, "rank"):
        return pooling
    if _has_classifier(files):
        return "rank"
    if pooling:
        raise LoadError(f"{files.path} has no classifier, so it cannot rank; open a cross-encoder")
    raise LoadError(
        f"{files.path} names no pooling, so it is probably a chat model; open an embedding model, or "
        "choose with pooling='mean', 'cls' or 'last'"
    )
