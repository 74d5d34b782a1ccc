"""A supervised chat service, with server-sent events. It needs fastapi and uvicorn.

Usage: chat_service.py [MODEL] [STORE]

    curl -N localhost:8000/chats/alice --json '{"message": "Hello!"}'

It has no log-in: anyone who can reach it can use any chat.
"""

import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, Path
from fastapi.responses import PlainTextResponse, StreamingResponse

from llama_actors import Done, LlamaError, ModelSpec, Session, Text, open_supervisor


def create_app(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct", store: str = "chats.db") -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with open_supervisor(max_restarts=5, period=60) as app.state.supervisor:
            spec = ModelSpec(source, store=store, isolation="process", max_queue=64)
            app.state.model = await app.state.supervisor.start(spec)
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/chats/{name}")
    async def chat(
        name: Annotated[str, Path(max_length=100)], message: Annotated[str, Body(embed=True)]
    ) -> StreamingResponse:
        session = await app.state.model.session(name, system="Answer briefly.")
        return StreamingResponse(events(session, message), media_type="text/event-stream")

    @app.get("/tree", response_class=PlainTextResponse)
    async def tree() -> str:
        return str(app.state.supervisor.tree())

    return app


async def events(session: Session, message: str) -> AsyncIterator[str]:
    """A client that disconnects leaves the block, which cancels the turn."""
    try:
        async with session.stream(message, max_tokens=512) as stream:
            async for event in stream:
                match event:
                    case Text(text):
                        yield f"data: {json.dumps(text)}\n\n"
                    case Done(reply):
                        yield f"event: done\ndata: {json.dumps(reply.finish_reason)}\n\n"
    except (LlamaError, ValueError) as error:
        yield f"event: error\ndata: {json.dumps(str(error))}\n\n"


if __name__ == "__main__":
    import uvicorn

    uvicorn.run(create_app(*sys.argv[1:]))
