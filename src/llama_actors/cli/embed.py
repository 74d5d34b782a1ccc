"""`llama-actors embed`."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AsyncExitStack
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import anyio
from typer import Argument, Option

from llama_actors import Embedder, TextOverflow, open_embedder
from llama_actors.cli import options
from llama_actors.cli.embed_input import Format, Line, read_lines
from llama_actors.cli.embed_output import JsonWriter, NumpyWriter, open_output, writer_for
from llama_actors.cli.terminal import complain, counting_bar, progress_bars

_LINES_NAMED = 10


class Pooling(StrEnum):
    MEAN = "mean"
    CLS = "cls"
    LAST = "last"


def embed(
    model: Annotated[str, Argument(help="An embedding model: a GGUF file, a checkpoint folder or org/repo.")],
    file: Annotated[Path, Argument(help="Lines of text, or JSON Lines. - is standard input.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .npy or .jsonl file. The default is standard output.")
    ] = None,
    kind: Annotated[Format | None, Option("--format", help="The default follows the file's name.")] = None,
    field: Annotated[str | None, Option(help="The JSON field to embed. The default is text.")] = None,
    encoding: Annotated[str, Option(help="The file's encoding.")] = "utf-8",
    prefix: Annotated[str | None, Option(help="Goes before each text, as some models need.")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Cut texts that are too long.")] = False,
    context_size: Annotated[int | None, Option(min=1, help="Most tokens in one text.")] = None,
    dimensions: Annotated[int | None, Option(min=1, help="Keep only the first dimensions.")] = None,
    normalize: Annotated[bool, Option(help="Scale each vector to length 1.")] = True,
    pooling: Annotated[Pooling | None, Option(help="The default is the model's.")] = None,
    workers: Annotated[int | None, Option(min=1, help="Batches computed at once.")] = None,
    replicas: Annotated[int | None, Option(min=1, help="Processes, each with that many workers.")] = None,
    threads: Annotated[
        int | None, Option(min=1, help="CPU threads for each replica. The default divides the cores.")
    ] = None,
    gpu_layers: options.GpuLayers = None,
    rpc_servers: options.RpcServers = None,
) -> None:
    """Write a vector for each line of a file. A blank line gets zeros, or null."""
    path = Path("/dev/stdin") if str(file) == "-" else file
    make_writer = writer_for(output)
    if output and output.exists() and output.samefile(path):
        raise ValueError(f"{output} is the input; give the output another name")
    lines = partial(read_lines, path, kind, field, encoding)
    can_be_read_twice = path == file and not (path.is_fifo() or path.is_char_device())
    # Counting also shows a fault on the last line now, and not after an hour.
    total = sum(1 for _ in lines()) if can_be_read_twice else None

    async def work() -> list[int]:
        async with AsyncExitStack() as stack:
            destination = stack.enter_context(open_output(output))
            with progress_bars() as show:
                opening = open_embedder(
                    model,
                    document_prefix=prefix,
                    overflow="truncate" if truncate else "raise",
                    context_size=context_size,
                    dimensions=dimensions,
                    normalize=normalize,
                    pooling=pooling.value if pooling else None,
                    workers=workers,
                    replicas=replicas,
                    threads=threads,
                    gpu_layers=gpu_layers,
                    rpc_servers=rpc_servers,
                    progress=show,
                )
                pool = await stack.enter_async_context(opening)
            bar = stack.enter_context(counting_bar(hidden=output is None and sys.stdout.isatty()))
            task = bar.add_task("Embedding", total=total)
            writer = make_writer(destination, pool.info.dimensions)
            return await _transfer(pool, lines(), writer, lambda done: bar.update(task, completed=done))

    if cut := anyio.run(work):
        named = ", ".join(map(str, cut[:_LINES_NAMED])) + (", ..." if len(cut) > _LINES_NAMED else "")
        complain(f"lines truncated: {len(cut)} ({named})")


async def _transfer(
    pool: Embedder, lines: Iterable[Line], writer: JsonWriter | NumpyWriter, show: Callable[[int], None]
) -> list[int]:
    """Return the numbers of the lines that were truncated."""
    unwritten: deque[Line] = deque()
    cut = []

    def texts() -> Iterator[str]:
        for line in lines:
            unwritten.append(line)
            yield line.text

    async with pool.stream(texts()) as stream:
        try:
            async for chunk in stream:
                for index, vector in enumerate(chunk.vectors, chunk.start):
                    line = unwritten.popleft()
                    if truncated := index in chunk.truncated:
                        cut.append(line.number)
                    writer.write(line, vector if line.text else None, truncated=truncated)
                show(stream.done)
        except TextOverflow as error:
            raise ValueError(
                f"line {error.index + 1} has {error.prompt_tokens} tokens, and the limit is "
                f"{error.context_size}; split it, or pass --truncate"
            ) from None
    writer.finish()
    return cut
