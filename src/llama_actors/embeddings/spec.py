"""The two ways to start a pool."""

from collections.abc import AsyncIterator
from typing import Unpack

from llama_actors.actors import Child
from llama_actors.actors.tasks import task_block
from llama_actors.embeddings.actor import PoolActor
from llama_actors.embeddings.handle import Embedder
from llama_actors.embeddings.options import EmbedderOptions, parse_embedder_options
from llama_actors.hosting.replicas import checked_source
from llama_actors.validation import StrPath


class EmbedderSpec:
    """A pool for `Supervisor.start`.

    It spends its supervisor's restart budget, unless `max_restarts` or `period` gives it its own.
    """

    def __init__(self, source: StrPath, **options: Unpack[EmbedderOptions]) -> None:
        self._source = checked_source(source)
        self._options = parse_embedder_options(options)

    def build(self) -> Child[Embedder]:
        return PoolActor(self._source, self._options)


@task_block
async def open_embedder(source: StrPath, **options: Unpack[EmbedderOptions]) -> AsyncIterator[Embedder]:
    """Run an embedding model or a cross-encoder, under a supervisor of its own, until the block ends.

    `source` is whatever `open_model` takes.
    """
    async with PoolActor(checked_source(source), parse_embedder_options(options)).running_alone() as handle:
        yield handle
