"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated, Any, TypeAlias

import platformdirs
from typer import Argument, Context, Option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_STORE = str(platformdirs.user_data_path("llama_actors") / "sessions.db")

Source: TypeAlias = Annotated[
    str, Argument(help="A GGUF file, a checkpoint folder, org/repo or org/repo:Q4_K_M.")
]
Store: TypeAlias = Annotated[
    str, Option(envvar="LLAMA_ACTORS_STORE", help="The file that keeps sessions, or a postgresql:// URL.")
]
System: TypeAlias = Annotated[str | None, Option(help="A system prompt.")]
ImagePaths: TypeAlias = Annotated[
    list[Path] | None, Option(help="An image to go with the first message. It can be repeated.")
]
Projector: TypeAlias = Annotated[
    str | None, Option(metavar="PATH", help="The model's mmproj file. The default is the one beside it.")
]
MaxTokens: TypeAlias = Annotated[int | None, Option(min=1, help="The longest reply.")]
Temperature: TypeAlias = Annotated[float | None, Option(min=0, help="0 always takes the likeliest token.")]
Seed: TypeAlias = Annotated[int | None, Option(help="Fixes the random draws.")]
Thinking: TypeAlias = Annotated[
    bool | None, Option("--thinking/--no-thinking", help="The default is the model's.", show_default=False)
]
ContextSize: TypeAlias = Annotated[int | None, Option(min=2, help="Most tokens in prompt and reply.")]
Threads: TypeAlias = Annotated[int | None, Option(min=1, help="CPU threads. The default is one a core.")]
GpuLayers: TypeAlias = Annotated[int | None, Option(help="Layers on the GPU. The default is all that fit.")]
CpuMoe: TypeAlias = Annotated[
    int | None, Option(min=0, help="Layers whose experts stay on the CPU. The default is as few as will do.")
]


def _split_at_commas(values: list[str] | None) -> list[str] | None:
    return values and [part.strip() for value in values for part in value.split(",")]


RpcServers: TypeAlias = Annotated[
    list[str] | None,
    Option(
        metavar="HOST:PORT,...", callback=_split_at_commas, help="Put layers on these rpc-worker processes."
    ),
]


def flags_among(context: Context, schema: type) -> Any:
    """Most flags are named after an option, and go to it as they are."""
    return {name: value for name, value in context.params.items() if name in schema.__annotations__}
