"""`llama-actors serve`."""

import ipaddress
import logging
import re
import sys
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import anyio
from typer import Argument, Context, Option

from llama_actors import (
    MTP,
    Draft,
    Embedder,
    EmbedderOptions,
    EmbedderSpec,
    Model,
    ModelManager,
    ModelOptions,
    ModelSpec,
    Progress,
    PromptLookup,
    open_embedder,
    open_model,
    open_models,
)
from llama_actors.cli import options
from llama_actors.cli.terminal import complain, progress_bars
from llama_actors.embeddings.options import is_reranker, parse_embedder_options
from llama_actors.hosting.files import find_files
from llama_actors.llama.weights import only_embeds
from llama_actors.model.options import parse_model_options

_Options: TypeAlias = dict[str, Any]

_EXTRA = ("starlette", "uvicorn", "prometheus_client")
_NAMED = re.compile(r"(?P<name>\w[\w.:/-]*)=(?P<source>.+)")


def _section(title: str) -> Callable[[str], Any]:
    """Makes flags that --help lists under this title."""
    return lambda text: Option(help=text, rich_help_panel=title)


_any = _section("All models")
_chat = _section("Models that generate")
_pool = _section("Models that embed or rerank")
_card = _section("From an embedder's card: VALUE for all that embed, or NAME=VALUE for one")


def serve(
    context: Context,
    models: Annotated[list[str], Argument(help="Each a GGUF file, a folder or org/repo, or NAME=that.")],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="LLAMA_ACTORS_API_KEY", help="Clients must send it.")
    ] = None,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait for each model.")] = 128,
    max_body_bytes: Annotated[int, Option(min=1, help="The largest request.")] = 8 << 20,
    drain_seconds: Annotated[float, Option(min=0, help="How long requests may run on after a signal.")] = 25,
    cors_origin: Annotated[
        list[str] | None, Option(help="A site whose pages may call it. Repeat it.")
    ] = None,
    parse_special: Annotated[bool, Option(help="Read control tokens in /v1/completions prompts.")] = True,
    store: Annotated[str | None, Option(help="A file or a postgresql:// URL that keeps responses.")] = None,
    response_bytes: Annotated[int, Option(min=0, help="Memory for responses, without a store.")] = 64 << 20,
    memory_bytes: Annotated[
        int | None, Option(min=1, help="Load models on demand, and close idle ones to stay under this.")
    ] = None,
    quiet: Annotated[bool, Option("--quiet", help="Log only warnings and errors.")] = False,
    isolation: Annotated[str, _any("process, which survives a native crash, or thread.")] = "process",
    replicas: Annotated[int | None, _any("Engines for each model, each with its own weights.")] = None,
    threads: Annotated[
        int | None, _any("CPU threads for each replica. The default divides the cores.")
    ] = None,
    gpu_layers: Annotated[int | None, _any("Layers on the GPU. The default is all that fit.")] = None,
    rpc_servers: options.RpcServers = None,
    rpc_patience_seconds: Annotated[float | None, Option(help="How long a restart waits for them.")] = None,
    quantization: Annotated[str | None, _any("Which file of a repository, such as Q8_0.")] = None,
    flash_attention: Annotated[bool | None, _any("The default is llama.cpp's choice.")] = None,
    attention: Annotated[str | None, _any("auto, or upstream for none of our CPU kernels.")] = None,
    hang_seconds: Annotated[float | None, _any("Restart a worker that is stuck this long.")] = None,
    max_restarts: Annotated[int | None, _any("Give up after more than this in a period.")] = None,
    period: Annotated[float | None, _any("That period, in seconds.")] = None,
    slots: Annotated[int | None, _chat("Sequences decoded together.")] = None,
    idle_slots: Annotated[int | None, _chat("More sequences that stay in the KV cache.")] = None,
    context_size: Annotated[int | None, _chat("Most tokens in a prompt and its reply.")] = None,
    cache_size: Annotated[int | None, _chat("KV tokens in all.")] = None,
    batch_size: Annotated[int | None, _chat("Most tokens in a step.")] = None,
    step_budget_seconds: Annotated[float | None, _chat("How long a prompt may stall live streams.")] = None,
    cpu_moe: Annotated[int | None, _chat("Layers whose experts stay on the CPU.")] = None,
    kv_type: Annotated[str | None, _chat("The KV cache's type, such as f16 or q8_0.")] = None,
    speculation: Annotated[str, _chat("auto, off, mtp or prompt-lookup.")] = "auto",
    draft_tokens: Annotated[int | None, _chat("A fixed length for mtp, prompt-lookup or --draft.")] = None,
    draft: Annotated[str | None, _chat("A small model, or an EAGLE-3 or DFlash file, to draft with.")] = None,
    mtp_head: Annotated[Path | None, _chat("A sidecar GGUF, for mtp.")] = None,
    chat_template_file: Annotated[Path | None, _chat("A Jinja template in place of the model's.")] = None,
    projector: Annotated[Path | None, _chat("The mmproj GGUF, if it is not beside the model.")] = None,
    adapter: Annotated[list[Path] | None, _chat("A LoRA GGUF. Repeat it for several.")] = None,
    cache_dir: Annotated[Path | None, _chat("A folder for idle state.")] = None,
    ram_cache_bytes: Annotated[int | None, _chat("Most idle state in RAM.")] = None,
    disk_cache_bytes: Annotated[int | None, _chat("Most idle state on disk.")] = None,
    split_mode: Annotated[str | None, _chat("Across GPUs: none, layer or row.")] = None,
    main_gpu: Annotated[int | None, _chat("The GPU to use when there is no split.")] = None,
    tensor_split: Annotated[list[float] | None, _chat("A GPU's share. Repeat it for each.")] = None,
    rope_scaling: Annotated[str | None, _chat("none, linear or yarn.")] = None,
    rope_factor: Annotated[float | None, _chat("How far to stretch the context.")] = None,
    rope_base: Annotated[float | None, _chat("The base frequency.")] = None,
    rope_original_context: Annotated[int | None, _chat("The length that it was trained to.")] = None,
    workers: Annotated[int | None, _pool("Batches computed at once.")] = None,
    text_size: Annotated[int | None, _pool("Most tokens in one text.")] = None,
    truncate: Annotated[bool, _pool("Cut texts that are too long, instead of refusing them.")] = False,
    pooling: Annotated[list[str] | None, _card("mean, cls, last or rank. The default is the file's.")] = None,
    query_prefix: Annotated[list[str] | None, _card("Goes before each query.")] = None,
    document_prefix: Annotated[list[str] | None, _card("Goes before every other text.")] = None,
) -> None:
    """Serve models through OpenAI's and Anthropic's HTTP APIs."""
    if not all(map(find_spec, _EXTRA)):
        raise ValueError("serve needs the server extra: in the source folder, run pip install '.[server]'")
    from llama_actors.server import ResponseStore, Server, open_response_store
    from llama_actors.server.service import Settings
    from llama_actors.server.standalone import listen, serve_until_signal

    sources = _by_name(models)
    if rpc_servers and len(sources) > 1:
        raise ValueError("--rpc-servers goes with one model, because each server takes one client at a time")
    if projector and len(sources) > 1:
        raise ValueError("--projector goes with one model; with several, put each projector beside its model")
    for_models = options.flags_among(context, ModelOptions) | {
        "max_queue": None,  # The application keeps the queue, for pools too.
        "speculation": _speculation(speculation, draft_tokens, mtp_head, draft),
        "chat_template": chat_template_file and chat_template_file.read_text("utf-8-sig"),
        "adapters": adapter,
    }
    cards = _cards(sources, pooling=pooling, query_prefix=query_prefix, document_prefix=document_prefix)
    for_pools = options.flags_among(context, EmbedderOptions) | {
        "pooling": None,
        "query_prefix": None,
        "document_prefix": None,
        "context_size": text_size,
        "batch_size": None,
        "overflow": "truncate" if truncate else "raise",
    }
    settings = Settings(api_key, max_queue, max_body_bytes, cors_origin or (), parse_special)

    @asynccontextmanager
    async def opening() -> AsyncIterator[tuple[Mapping[str, Model | Embedder] | ModelManager, ResponseStore]]:
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            responses = await enter(open_response_store(store)) if store else ResponseStore(response_bytes)
            specs: dict[str, ModelSpec | EmbedderSpec] = {}
            opened: dict[str, Any] = {}
            for name, source in sources.items():
                with progress_bars() as show:
                    embeds, given = await _plan(source, for_models, for_pools, cards[name], cards[None], show)
                    if memory_bytes:
                        specs[name] = (EmbedderSpec if embeds else ModelSpec)(source, **given)
                    else:
                        open_it = open_embedder if embeds else open_model
                        opened[name] = await enter(open_it(source, progress=show, **given))
            yield await enter(open_models(specs, memory_bytes=memory_bytes)) if specs else opened, responses

    def announce(server: Server) -> None:
        print(f"Serving {', '.join(sources)} at {server.url}/v1", file=sys.stderr)

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("llama_actors").setLevel(logging.WARNING if quiet else logging.INFO)
    with listen(host, port) as listener:  # First, so that a port in use shows before a long download.
        warn_if_open(listener.getsockname()[0], api_key)
        anyio.run(serve_until_signal, settings, listener, opening(), drain_seconds, announce)


def warn_if_open(address: str, api_key: str | None) -> None:
    if api_key is None and not ipaddress.ip_address(address).is_loopback:
        remedy = "set LLAMA_ACTORS_API_KEY or --api-key"
        complain(f"warning: anyone who can reach {address} can use this server; {remedy}")


async def _plan(
    source: str,
    for_models: _Options,
    for_pools: _Options,
    own_card: _Options,
    common_card: _Options,
    show: Callable[[Progress], object],
) -> tuple[bool, _Options]:
    """Whether the model is to be an embedder, and its options."""
    hosting = parse_model_options(source, for_models).hosting  # A wrong flag shows before any download.
    files = await find_files(hosting, show)
    if not (own_card or only_embeds(files.vocabulary)):
        return False, for_models
    card = own_card if is_reranker(files) else common_card | own_card
    return True, for_pools | card


def _by_name(arguments: list[str]) -> dict[str, str]:
    """A repository is its own name. A file's folder is no business of clients'."""
    sources: dict[str, str] = {}
    for argument in arguments:
        if (path := Path(argument)).exists():
            name, source = path.absolute().name.removesuffix(".gguf"), argument
        elif named := _NAMED.fullmatch(argument):
            name, source = named.groups()
        else:
            name = source = argument
        if name in sources:
            raise ValueError(f"two models are called {name}; name them as NAME=MODEL")
        sources[name] = source
    return sources


def _cards(names: Collection[str], **flags: list[str] | None) -> dict[str | None, _Options]:
    """The options that were given for each model by its name, and under `None` those for all that embed.

    A lone model needs no name, so `--pooling` makes an embedder of it even if it could generate.
    """
    cards: dict[str | None, _Options] = {name: {} for name in (*names, None)}
    unnamed = next(iter(names)) if len(names) == 1 else None
    for option, values in flags.items():
        for value in values or ():
            name, equals, rest = value.partition("=")
            owner, setting = (name, rest) if equals and name in names else (unnamed, value)
            cards[owner][option] = setting
    for card in cards.values():
        parse_embedder_options(next(iter(names)), card)  # A wrong value shows before any download.
    return cards


def _speculation(choice: str, draft_tokens: int | None, head: Path | None, draft: str | None) -> object:
    length = {} if draft_tokens is None else {"draft_tokens": draft_tokens}
    if draft is not None:
        if choice != "auto" or head:
            raise ValueError("--draft goes with neither --speculation nor --mtp-head")
        return Draft(draft, **length)
    if choice == "mtp":
        return MTP(head=head, **length)
    if choice == "prompt-lookup" and not head:
        return PromptLookup(**length)
    if choice in ("auto", "off") and not (head or length):
        return choice
    raise ValueError(
        "--speculation takes auto, off, prompt-lookup (with --draft-tokens) or mtp (with that and --mtp-head)"
    )
