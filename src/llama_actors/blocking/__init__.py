"""Models, sessions and embedders without `await`, for scripts, notebooks and threaded servers.

Any number of threads may share a handle, and their requests batch together.
"""

from llama_actors.blocking.embedder import Embedder, EmbeddingStream, open_embedder
from llama_actors.blocking.model import MapStream, Model, Session, Stream, Turn, open_model

__all__ = [
    "Embedder",
    "EmbeddingStream",
    "MapStream",
    "Model",
    "Session",
    "Stream",
    "Turn",
    "open_embedder",
    "open_model",
]
