"""Turns whatever names a model into the path of a local GGUF file.

Nothing heavy is imported until a source needs it, so a model that is already here opens at once.
"""

from llama_actors.sources.cache import cache_root
from llama_actors.sources.files import check_gguf
from llama_actors.sources.resolving import resolve

__all__ = ["cache_root", "check_gguf", "resolve"]
