"""The served models, by name."""

import time
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from llama_actors import ActorStopped, Embedder, Model
from llama_actors.server.bodies import Refusal

Kind: TypeAlias = Literal["generation", "embedding", "reranking"]
Models: TypeAlias = Mapping[str, Model | Embedder]


class Catalog:
    def __init__(self, models: Models) -> None:
        self.models = models
        self._created = int(time.time())

    def choose(self, asked: str | None, kind: Kind) -> str:
        """A request may name no model if only one is of its kind."""
        fitting = [name for name, model in self.models.items() if _kind(model) == kind]
        name = fitting[0] if asked is None and len(fitting) == 1 else self.find(asked)
        if name not in fitting:
            raise Refusal(f"{name} is a model for {_kind(self.models[name])}, not for {kind}", field="model")
        return name

    def find(self, asked: str | None) -> str:
        """A lone model answers to any name."""
        names = list(self.models)
        if not names:
            raise Refusal("no model is open", status=503, code="model_stopped")
        if asked in names:
            return asked
        if len(names) == 1:
            return names[0]
        advice = f"use one of: {', '.join(names)}"
        if asked is None:
            raise Refusal(f"model is required; {advice}", field="model", code="missing_required_parameter")
        message = f"there is no model called {asked!r}; {advice}"
        raise Refusal(message, status=404, field="model", code="model_not_found")

    def describe(self, name: str) -> dict[str, Any]:
        model = self.models[name]
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "llama_actors",
            "kind": _kind(model),
            "context_size": model.info.context_size,
        }

    async def is_healthy(self) -> bool:
        """Give each model nothing to do. One that is restarting accepts that, as it accepts requests."""
        try:
            for model in list(self.models.values()):
                if isinstance(model, Model):
                    await model.tokenize("")
                else:
                    await (model.rerank("", []) if _kind(model) == "reranking" else model.embed([]))
        except ActorStopped:
            return False
        return bool(self.models)


def _kind(model: Model | Embedder) -> Kind:
    if isinstance(model, Model):
        return "generation"
    return "reranking" if model.info.pooling == "rank" else "embedding"
