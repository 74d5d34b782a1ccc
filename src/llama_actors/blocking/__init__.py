"""Models, sessions and embedders without `await`, for scripts, notebooks and threaded servers.

Any number of threads may share a handle, and their requests batch together.
"""

from llama_actors.blocking.embedder import Embedder, EmbeddingStream, open_embedder
from llama_actors.blocking.model import Model, open_model
from llama_actors.blocking.session import Session
from llama_actors.blocking.stream import Stream

__all__ = ["Embedder", "EmbeddingStream", "Model", "Session", "Stream", "open_embedder", "open_model"]
