"""OpenAI's, Anthropic's and llama-server's HTTP APIs over open models. It needs the `server` extra."""

from llama_actors.extras import needing_extra

with needing_extra("server"):
    from llama_actors.server.app import create_app
    from llama_actors.server.responses.store import ResponseStore, open_response_store
    from llama_actors.server.standalone import Server, open_server

__all__ = ["ResponseStore", "Server", "create_app", "open_response_store", "open_server"]
