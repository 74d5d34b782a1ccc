"""`llama-actors run`."""

from contextlib import AsyncExitStack
from typing import Annotated

import anyio
from typer import Argument, Option

from llama_actors import Message, Text, open_model
from llama_actors.cli.terminal import progress_bars, write


def run(
    model: Annotated[str, Argument(help="A GGUF file, a checkpoint folder, org/repo or org/repo:Q4_K_M.")],
    prompt: Annotated[str, Argument(help="The message to answer.")],
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The longest reply.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="0 always takes the likeliest token.")] = None,
    seed: Annotated[int | None, Option(help="Fixes the random draws.")] = None,
    context_size: Annotated[int | None, Option(min=2, help="Most tokens in prompt and reply.")] = None,
    threads: Annotated[int | None, Option(min=1, help="CPU threads. The default is one a core.")] = None,
    gpu_layers: Annotated[int | None, Option(help="Layers on the GPU. The default is all.")] = None,
) -> None:
    """Stream the reply to one prompt."""
    messages = [*([Message("system", system)] if system else []), Message("user", prompt)]

    async def answer() -> None:
        async with AsyncExitStack() as stack:
            with progress_bars() as show:
                opening = open_model(
                    model,
                    slots=1,
                    context_size=context_size,
                    threads=threads,
                    gpu_layers=gpu_layers,
                    progress=show,
                )
                opened = await stack.enter_async_context(opening)
            async with opened.stream(
                messages, max_tokens=max_tokens, temperature=temperature, seed=seed
            ) as stream:
                async for event in stream:
                    if isinstance(event, Text):
                        write(event.text)
            write("\n")

    anyio.run(answer)
