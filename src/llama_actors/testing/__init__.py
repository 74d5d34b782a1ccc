"""A scripted model behind the real actors, for testing an application with no weights."""

from llama_actors.testing.script import Script
from llama_actors.testing.vocabulary import Prompt

__all__ = ["Prompt", "Script"]
