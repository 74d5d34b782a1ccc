"""`llama-actors pull`, `prune`, `info` and `doctor`."""

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from rich.filesize import decimal
from typer import Option

from llama_actors import LoadError, blocking
from llama_actors.chat.prompts import CHATML, Prompts, own_template
from llama_actors.cli import options
from llama_actors.cli.terminal import progress_bars, write, write_table
from llama_actors.hosting.files import find_head, parts_of
from llama_actors.llama.hardware import (
    GPU_ADVICE,
    all_devices,
    backend_features,
    has_gpu,
    llama_version,
    memory_bytes,
    usable_cores,
)
from llama_actors.llama.rpc import dotted, protocol_version
from llama_actors.llama.tokenizer import Tokenizer
from llama_actors.llama.weights import load_vocabulary, why_it_cannot_generate
from llama_actors.sessions.store.address import parse_address
from llama_actors.sources import cache_root, resolve, resolve_projector
from llama_actors.sources.cache import stale_conversions
from llama_actors.sources.files import part_names
from llama_actors.sources.projectors import NotAModel


def pull(
    model: options.Source = options.DEFAULT_MODEL,
    quantization: Annotated[str | None, Option(help="Which file to take, or what to convert to.")] = None,
    projector: Annotated[
        bool, Option("--projector", help="Also fetch its projector, for images, and print that path too.")
    ] = False,
) -> None:
    """Download and convert a model now, with any head for drafting, and print the path of its GGUF file."""
    try:
        file = _fetch(model, quantization)
        write(f"{file}\n")
        with progress_bars() as report:
            find_head(model, quantization, parts_of(file), report)
    except NotAModel:
        projector = True  # Any file of a repository can be pulled by its name.
    if projector:
        with progress_bars() as report:
            path = resolve_projector(model, quantization=quantization, report=report)
        if path is None:
            raise LoadError(
                f"{model} has no projector; leave out --projector, or pull one by its file's name"
            )
        write(f"{path}\n")


def prune(dry_run: Annotated[bool, Option("--dry-run", help="Only list them.")] = False) -> None:
    """Delete the converted models and projectors that are out of date, and print each one's path and size."""
    stale = stale_conversions()
    write_table([(path, decimal(path.lstat().st_size)) for path in stale])
    if not dry_run:
        for path in stale:
            path.unlink(missing_ok=True)


def info(
    model: options.Source,
    metadata: Annotated[bool, Option("--metadata", help="List every scalar value in the file.")] = False,
    template: Annotated[bool, Option("--template", help="Print only the chat template.")] = False,
    probe: Annotated[
        bool, Option("--probe", help="Load the weights, to try the drafter and the cache.")
    ] = False,
) -> None:
    """Describe a model, and what its chat template supports, after pulling it if need be."""
    path = _fetch(model)
    vocabulary = load_vocabulary(os.fsencode(path))
    values = vocabulary.metadata()
    tokenizer = Tokenizer(vocabulary)
    chat_template = own_template(values, tokenizer)
    values.pop("tokenizer.chat_template", None)
    if template:
        if chat_template is None:
            raise ValueError(f"{path} has no chat template")
        write(chat_template)
        return
    if metadata:
        write_table(sorted(values.items()))
        return
    architecture = values["general.architecture"]
    summary: dict[str, object] = {
        "name": values.get("general.name", path.stem),
        "path": path,
        "size": decimal(sum(path.with_name(name).stat().st_size for name in part_names(path.name))),
        "architecture": architecture,
        "quantization": _quantization(values.get("general.file_type")),
        "layers": values.get(f"{architecture}.block_count"),
        "width": values.get(f"{architecture}.embedding_length"),
        "experts": values.get(f"{architecture}.expert_count"),
        "MTP layers": values.get(f"{architecture}.nextn_predict_layers"),
        "trained context": values.get(f"{architecture}.context_length"),
        "vocabulary": vocabulary.vocabulary_size,
        "chat template": "no" if chat_template is None else "ChatML" if chat_template is CHATML else "yes",
        "licence": values.get("general.license"),
    }
    if not why_it_cannot_generate(vocabulary):
        if chat_template is not None:
            summary |= _template_facts(Prompts(tokenizer, chat_template))
        summary |= _probed(path) if probe else dict.fromkeys(["drafter", "cache"], "known with --probe")
    write_table([row for row in summary.items() if row[1] is not None])


def _template_facts(prompts: Prompts) -> dict[str, object]:
    try:
        format = prompts.format
    except ValueError as error:
        return {"chat template": error}
    places = {
        "anywhere": "anywhere",
        "first": "first; others join a user's message",
        "nowhere": "join a user's message",
    }
    origins = {"native": "native", "described": "native; we describe the tools", "generic": "generic"}
    switches = [name for on, name in ((True, "on"), (False, "off")) if on in format.thinking]
    return {
        "system role": places[format.instructions],
        "developer role": "native" if format.has_developer else "as system",
        "tool calls": origins[format.tools],
        "call format": format.call_example.replace("\n", r"\n"),
        "reasoning": " ... ".join(map(str.strip, format.layout.reasoning or ["none"])),
        "thinking": " or ".join(switches) or "cannot be set",
    }


def _probed(path: Path) -> dict[str, object]:
    with (
        progress_bars() as report,
        blocking.open_model(path, slots=1, context_size=256, progress=report) as model,
    ):
        found = model.info
    abilities = asdict(found.cache)
    return {
        "drafter": found.drafter or "none",
        "cache": abilities.pop("memory").replace("_", " "),
        **{f"cache {name.replace('_', ' ')}": "yes" if able else "no" for name, able in abilities.items()},
    }


def doctor(store: options.Store = options.DEFAULT_STORE) -> None:
    """Report the versions, hardware and folders in use."""
    from huggingface_hub.constants import HF_HUB_CACHE

    rows: list[tuple[str, object]] = [
        ("llama-actors", version("llama-actors")),
        ("llama.cpp", llama_version()),
        ("Python", f"{platform.python_version()} on {platform.platform()}"),
        ("usable cores", usable_cores()),
        ("usable memory", decimal(memory_bytes())),
        *_hardware(),
    ]
    places = {
        "downloads": Path(HF_HUB_CACHE),
        "converted models": cache_root() / "models",
        "snapshots": cache_root() / "snapshots",
    }
    if isinstance(address := parse_address(store), str):
        places["sessions"] = Path(address)
    else:
        rows.append(("sessions", "in PostgreSQL"))
    write_table(rows + [(name, f"{path} ({_size_and_access(path)})") for name, path in places.items()])


def _hardware() -> Iterator[tuple[str, object]]:
    for backend, features in backend_features().items():
        named = [name if value == "1" else f"{name}={value}" for name, value in features.items()]
        yield f"backend {backend}", " ".join(named) or "built in"
    for device in all_devices():
        free = "" if device.kind == "cpu" else f", {decimal(device.free_bytes)} free"
        yield f"device {device.name}", f"{device.description.strip()}, {decimal(device.total_bytes)}{free}"
    if not has_gpu():
        yield "GPU", f"none found; if there is one, {GPU_ADVICE}"
    try:
        yield "RPC", f"protocol {dotted(protocol_version())}"
    except LoadError as absence:
        yield "RPC", absence


def _fetch(source: str, quantization: str | None = None) -> Path:
    with progress_bars() as report:
        return resolve(source, quantization=quantization, report=report)


def _quantization(file_type: str | None) -> str | None:
    from gguf import LlamaFileType

    names = {str(kind.value): kind.name.partition("_")[2] for kind in LlamaFileType}
    return file_type and names.get(file_type, f"type {file_type}")


def _size_and_access(path: Path) -> str:
    nearest = next(place for place in (path, *path.parents) if os.access(place, os.F_OK))
    size_bytes = 0
    for entry in (path, *path.rglob("*")):
        with suppress(OSError):  # Another process may be evicting it.
            size_bytes += entry.lstat().st_size * entry.is_file()
    held = decimal(size_bytes) if nearest == path else "not created yet"
    return held if os.access(nearest, os.W_OK) else f"{held}, NOT WRITABLE"
