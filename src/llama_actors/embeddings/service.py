"""The path that every call takes: options, tokens, the dispatcher, and then the finished vectors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anyio.lowlevel import checkpoint_if_cancelled

from llama_actors.embeddings.dispatcher import Call, Dispatcher
from llama_actors.embeddings.inputs import Framed, Framer, Inputs, prepare
from llama_actors.embeddings.options import EmbedOptions, check_dimensions
from llama_actors.embeddings.results import Array, EmbedderInfo
from llama_actors.errors import InvalidOutput
from llama_actors.log import Logger
from llama_actors.validation import checked

log = Logger("llama_actors.embedder")


class Service:
    def __init__(
        self, info: EmbedderInfo, dispatcher: Dispatcher, framer: Framer, defaults: Mapping[str, Any]
    ) -> None:
        self.info = info
        self.dispatcher = dispatcher
        self.framer = framer
        self.truncated = 0
        self._defaults = defaults

    def parse(self, given: Mapping[str, Any], *, ranking: bool = False) -> dict[str, Any]:
        self.dispatcher.check_usable()
        if ranking and self.info.pooling != "rank":
            raise ValueError(f"{self.info.name} is an embedding model, and rerank needs a cross-encoder")
        if not ranking and self.info.pooling == "rank":
            raise ValueError(f"{self.info.name} is a cross-encoder: it can rerank, but gives no vectors")
        options = {**self._defaults, **checked(given, EmbedOptions)}
        check_dimensions(options, self.dispatcher.width)
        return options

    async def submit(
        self,
        texts: Sequence[str],
        options: Mapping[str, Any],
        frame: Callable[[str], Framed] | None = None,
        first_index: int = 0,
        follows: Call | None = None,
    ) -> tuple[Call, Inputs]:
        await checkpoint_if_cancelled()
        frame = frame or self.framer.single(options[f"{options['kind']}_prefix"])
        limit, truncate = self.info.context_size, options["overflow"] == "truncate"
        inputs = await prepare(texts, frame, limit, truncate=truncate, first_index=first_index)
        if cut := inputs.truncated:
            self.truncated += len(cut)
            log.warning("texts truncated", count=len(cut), first_index=cut[0], context_size=limit)
        return self.dispatcher.submit(inputs.tokens, first_index, follows), inputs

    async def wait_or_drop(self, call: Call) -> None:
        try:
            await call.wait()
        finally:
            self.dispatcher.end(call)  # Synchronous, because `Task.cancel()` cuts through every shield.

    def values(self, call: Call) -> Array:
        """The model's own output for a call that has ended."""
        import numpy as np

        if call.error:
            raise call.error
        values = np.frombuffer(call.values, np.float32).reshape(-1, self.dispatcher.width)
        if not (finite := np.isfinite(values).all(axis=1)).all():
            raise InvalidOutput(
                f"the model gave NaN or infinity for text {call.first_index + int(finite.argmin())}; "
                "try flash_attention=False, or a file with more precise weights"
            )
        return values

    def vectors(self, call: Call, options: Mapping[str, Any]) -> Array:
        import numpy as np

        vectors = np.ascontiguousarray(self.values(call)[:, : options.get("dimensions")])
        if options["normalize"]:
            lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))[:, None]
            np.divide(vectors, lengths, out=vectors, where=lengths > 0)
        return vectors
