"""A help desk with durable chats, retrieval and a tool. docs/tutorial.md builds it step by step.

Usage: uvicorn help_desk:app --app-dir examples

It has no log-in: anyone who can reach it can use any chat.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from fastapi import Body, Depends, FastAPI, HTTPException, Path, Request
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from numpy.typing import NDArray

import llama_actors as llama

ARTICLES = [
    "Returns are free for 30 days. Print a label from your account.",
    "Parcels take two to four working days to arrive.",
    "Wash wool by hand in cold water, and dry it flat.",
]


@dataclass
class Desk:
    supervisor: llama.Supervisor
    model: llama.Model
    embedder: llama.Embedder
    article_vectors: NDArray[np.float32]

    async def find_article(self, question: str) -> str:
        scores = self.article_vectors @ await self.embedder.embed(question, kind="query")
        return ARTICLES[scores.argmax()]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Desk]]:
    chat_source = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")
    embedder_source = os.environ.get("EMBEDDER", "sentence-transformers/all-MiniLM-L6-v2")
    store = os.environ.get("STORE", "chats.db")

    async with llama.open_supervisor(max_restarts=5, period=60) as supervisor:
        embedder = await supervisor.start(llama.EmbedderSpec(embedder_source, threads=1, overflow="truncate"))
        model = await supervisor.start(
            llama.ModelSpec(chat_source, store=store, isolation="process", context_size=4096, max_queue=32)
        )
        yield {"desk": Desk(supervisor, model, embedder, await embedder.embed(ARTICLES))}


async def get_desk(request: Request) -> Desk:
    desk: Desk = request.state.desk
    return desk


app = FastAPI(lifespan=lifespan)
OpenDesk = Annotated[Desk, Depends(get_desk)]
ChatName = Annotated[str, Path(max_length=100)]

ORDERS = {1001: "shipped on Monday", 1002: "being packed"}


async def order_status(number: int) -> str:
    """Look up an order.

    Args:
        number: The order's number.
    """
    if number not in ORDERS:
        raise llama.ToolError(f"There is no order {number}.")
    return ORDERS[number]


STATUSES = {
    llama.SessionConflict: 409,
    llama.ContextOverflow: 413,
    llama.Overloaded: 429,
    llama.ActorStopped: 503,
}


def status_of(error: llama.LlamaError) -> int:
    return next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 500)


@app.exception_handler(llama.LlamaError)
async def refuse(request: Request, error: llama.LlamaError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, status_of(error))


async def take_turn(
    desk: OpenDesk, name: ChatName, question: Annotated[str, Body(embed=True, max_length=10_000)]
) -> AsyncIterator[llama.Stream]:
    chat = await desk.model.session(name, system="You answer a wool shop's customers, briefly.")
    article = await desk.find_article(question)
    async with chat.stream(question, context=article, tools=[order_status], max_tokens=200) as stream:
        await stream.accepted()
        yield stream


@app.post("/chats/{name}", response_class=EventSourceResponse)
async def ask(stream: Annotated[llama.Stream, Depends(take_turn)]) -> AsyncIterator[ServerSentEvent]:
    try:
        async for event in stream:
            match event:
                case llama.Text(text):
                    yield ServerSentEvent(event="text", data=text)
                case llama.ToolCall(name):
                    yield ServerSentEvent(event="tool", data=name)
                case llama.Done(reply):
                    yield ServerSentEvent(event="done", data=reply.finish_reason)
    except llama.LlamaError as error:
        yield ServerSentEvent(event="error", data={"status": status_of(error), "detail": str(error)})


@app.get("/chats/{name}")
async def read_chat(desk: OpenDesk, name: ChatName) -> list[dict[str, str]]:
    if not await desk.model.has_session(name):
        raise HTTPException(404)
    chat = await desk.model.session(name)
    return [
        {message.role: message.content}
        for message in chat.history
        if message.role in ("user", "assistant") and message.content
    ]


@app.delete("/chats/{name}", status_code=204)
async def forget_chat(desk: OpenDesk, name: ChatName) -> None:
    if not await desk.model.delete_session(name):
        raise HTTPException(404)


@app.get("/health")
async def health(desk: OpenDesk) -> JSONResponse:
    states = {child.name: child.state for child in desk.supervisor.children}
    return JSONResponse(states, 200 if desk.supervisor.tree().state == "running" else 503)
