"""The options of a pool and of its calls, and what those left out become."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias, TypedDict

from msgspec import Meta

from llama_actors import _native
from llama_actors.errors import LoadError
from llama_actors.hosting.files import ModelFiles
from llama_actors.hosting.options import UNCHECKED, HostingOptions, parse_hosting_options
from llama_actors.llama.embedder import Pooling, WorkerSettings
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


def parse_embedder_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = checked(given, EmbedderOptions, unchecked=UNCHECKED)
    for name in ("query_prefix", "document_prefix"):
        options[name] = checked_text(name, options.get(name, ""))
    if options.get("workers", 1) > options.get("threads", float("inf")):
        raise ValueError(
            f"threads ({options['threads']}) is shared by the workers, so it cannot be less than workers "
            f"({options['workers']})"
        )
    return {"kind": "document", "normalize": True, "overflow": "raise"} | parse_hosting_options(options)


def check_dimensions(options: Mapping[str, Any], width: int) -> None:
    if options.get("dimensions", 0) > width:
        raise ValueError(f"dimensions is {options['dimensions']}, and this model's vectors have {width}")


def count_workers(options: Mapping[str, Any], files: ModelFiles) -> int:
    """Threads that share a batch wait for each other, so more workers are faster. But each needs a context,
    which is large for a causal model."""
    is_encoder = files.metadata.get(f"{files.architecture}.attention.causal") == "false"
    usual = min(options["threads"], _MOST_USUAL_WORKERS) if is_encoder and not _on_gpu(options) else 1
    return int(options.get("workers", usual))


def divide_threads(threads: int, workers: int) -> tuple[int, ...]:
    """Each worker's share, which is at least one."""
    each, spare = divmod(threads, workers)
    return tuple(max(each + (worker < spare), 1) for worker in range(workers))


def worker_settings(options: Mapping[str, Any], files: ModelFiles, threads: int) -> WorkerSettings:
    trained = int(files.metadata.get(f"{files.architecture}.context_length", 0))
    context_size = options.get("context_size", min(trained, _USUAL_CONTEXT_TOKENS))
    if context_size > trained:
        raise LoadError(
            f"context_size is {context_size}, and {files.path} has positions for only {trained} tokens"
        )
    return WorkerSettings(
        pooling=_pooling(options.get("pooling"), files),
        context_size=context_size,
        batch_size=options.get("batch_size") or _fast_batch_size(options, threads),
        flash_attention=options.get("flash_attention"),
    )


def _fast_batch_size(options: Mapping[str, Any], threads: int) -> int:
    """Attention spans a whole batch, so on a CPU it should be just large enough to occupy the threads."""
    return 2048 if _on_gpu(options) else min(128 * threads, 512)


def _on_gpu(options: Mapping[str, Any]) -> bool:
    return bool(options.get("gpu_layers", options["rpc_servers"] or _native.supports_gpu()))


def _pooling(chosen: Pooling | None, files: ModelFiles) -> Pooling:
    pooling = chosen or _POOLINGS.get(files.metadata.get(f"{files.architecture}.pooling_type", ""))
    if pooling not in (None, "rank"):
        return pooling
    # Older conversions of cross-encoders name no pooling.
    if any(name.startswith("cls.") for name in _tensor_names(files)):
        return "rank"
    if pooling:
        raise LoadError(f"{files.path} has no classifier, so it cannot rank; open a cross-encoder")
    raise LoadError(
        f"{files.path} names no pooling, so it is probably a chat model; open an embedding model, or "
        "choose with pooling='mean', 'cls' or 'last'"
    )


def _tensor_names(files: ModelFiles) -> list[str]:
    try:
        return [name for part in files.parts for name in _native.tensor_names(part)]
    except _native.NativeError as error:
        raise LoadError(f"{files.path}: {error}; if it is truncated or damaged, download it again") from None
