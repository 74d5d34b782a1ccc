"""Scripted models behind the real actors, for testing an application with no downloads."""

from llama_actors.testing.backend import Prompt
from llama_actors.testing.script import Script
from llama_actors.testing.topics import Topics

__all__ = ["Prompt", "Script", "Topics"]
