"""Scripted models behind the real actors, for testing an application with no downloads."""

from llama_actors.testing.script import Script
from llama_actors.testing.topics import Topics
from llama_actors.testing.vocabulary import Prompt

__all__ = ["Prompt", "Script", "Topics"]
