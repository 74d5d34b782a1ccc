"""The served models, by name."""

import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from datetime import UTC, datetime
from typing import Any, TypeAlias

from llama_actors import ActorStopped, Embedder, Model, ModelManager
from llama_actors.hosting.actor import Kind
from llama_actors.server.refusals import Json, Refusal, not_serving

Models: TypeAlias = Mapping[str, Model | Embedder] | ModelManager


class Catalog:
    def __init__(self, models: Models) -> None:
        if not isinstance(models, Mapping | ModelManager):
            raise TypeError(f"models must be a dict of open models by name, not {type(models).__name__}")
        self._models = models
        self._created = int(time.time())

    @property
    def kinds(self) -> Mapping[str, Kind]:
        if isinstance(self._models, ModelManager):
            return self._models.kinds
        return {name: _kind(model) for name, model in self._models.items()}

    def use(self, name: str) -> AbstractAsyncContextManager[Any]:
        if name not in self.kinds:
            raise not_serving(f"{name} is no longer served")
        models = self._models
        return models.use(name) if isinstance(models, ModelManager) else nullcontext(models[name])

    def choose(self, asked: str | None, kind: Kind) -> str:
        """A request may name no model if only one is of its kind."""
        kinds = self.kinds
        fitting = [name for name in kinds if kinds[name] == kind]
        name = fitting[0] if asked is None and len(fitting) == 1 else self.find(asked)
        if name not in fitting:
            raise Refusal(f"{name} is a model for {kinds[name]}, not for {kind}", field="model")
        return name

    def find(self, asked: str | None) -> str:
        """A lone model answers to any name."""
        names = list(self.kinds)
        if not names:
            raise not_serving("no model is open")
        if asked in names:
            return asked
        if len(names) == 1:
            return names[0]
        advice = f"use one of: {', '.join(names)}"
        if asked is None:
            raise Refusal(f"model is required; {advice}", field="model", code="missing_required_parameter")
        message = f"there is no model called {asked!r}; {advice}"
        raise Refusal(message, status=404, field="model", code="model_not_found")

    def describe(self, name: str) -> Json:
        """It has the keys of both OpenAI's and Anthropic's lists."""
        model = (self._models.loaded if isinstance(self._models, ModelManager) else self._models).get(name)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "llama_actors",
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._created, UTC),
            "lifecycle": "active",
            "kind": self.kinds[name],
            "loaded": model is not None,
            "context_size": model.info.context_size if model else None,
        }

    async def is_healthy(self, *, for_new_work: bool = False) -> bool:
        """Give each model nothing to do. One that is restarting accepts that, as it accepts requests.

        One that drains refuses only new work. A manager replaces a model that has stopped, so it is healthy.
        """
        try:
            for model in () if isinstance(self._models, ModelManager) else list(self._models.values()):
                if isinstance(model, Model) and not for_new_work:
                    await model.tokenize("")
                else:
                    with suppress(ValueError):  # Making a stream starts nothing. A reranker has none.
                        model.stream([])
        except ActorStopped:
            return False
        return bool(self.kinds)


def _kind(model: Model | Embedder) -> Kind:
    if isinstance(model, Model):
        return "generation"
    return "reranking" if model.info.pooling == "rank" else "embedding"
