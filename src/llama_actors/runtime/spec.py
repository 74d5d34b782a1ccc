"""The two ways to start a model."""

from collections.abc import AsyncIterator
from typing import Unpack

from llama_actors.actors import Child
from llama_actors.actors.tasks import task_block
from llama_actors.generation.adapters import StrPath
from llama_actors.runtime.actor import ModelActor
from llama_actors.runtime.handle import Model
from llama_actors.runtime.hosted import checked_source
from llama_actors.runtime.options import ModelOptions, parse_model_options


class ModelSpec:
    """A model for `Supervisor.start`.

    It spends its supervisor's restart budget, unless `max_restarts` or `period` gives it its own.
    """

    def __init__(self, source: StrPath, **options: Unpack[ModelOptions]) -> None:
        self._source = checked_source(source)
        self._options = parse_model_options(options)

    def build(self) -> Child[Model]:
        return ModelActor(self._source, self._options)


@task_block
async def open_model(source: StrPath, **options: Unpack[ModelOptions]) -> AsyncIterator[Model]:
    """Run a model, under a supervisor of its own, until the block ends.

    `source` is a GGUF file, a checkpoint folder, `org/repo` or `org/repo:Q4_K_M`.
    """
    async with ModelActor(checked_source(source), parse_model_options(options)).running_alone() as handle:
        yield handle
