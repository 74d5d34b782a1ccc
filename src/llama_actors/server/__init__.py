"""OpenAI's HTTP API over open models. It needs the `server` extra."""

from llama_actors.server.app import create_app

__all__ = ["create_app"]
