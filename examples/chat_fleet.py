"""A chat service for any number of workers. A reply survives its connection and its worker.

Usage: STORE=chats.db uvicorn chat_fleet:app --app-dir examples --workers 2 --timeout-graceful-shutdown 5

STORE may also be a postgresql:// URL. It has no log-in: anyone who can reach it can use any chat.

PUT  /chats/alice/turns/ID   {"message": "..."}       Starts a turn. It is safe to repeat.
GET  /chats/alice/turns/ID                            Streams it, from after Last-Event-ID.
DELETE /chats/alice/turns/ID                          Cancels it.
GET  /chats/alice                                     The history, and the calls that wait for approval.
POST /chats/alice/decisions  {"CALL_ID": true, ...}   Answers those calls. It is safe to repeat.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent

import llama_actors as llama


async def refund(order: int) -> str:
    """Refund an order."""
    print(f"Refunding order {order}.", flush=True)
    return "The money is on its way."


TOOLS = [llama.Tool(refund, needs_approval=True)]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, llama.Model]]:
    async with llama.open_model(
        os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct"),
        store=os.environ.get("STORE", "chats.db"),
        lease_seconds=float(os.environ.get("LEASE_SECONDS", 10)),
    ) as model:
        yield {"model": model}
        await model.drain(20)


app = FastAPI(lifespan=lifespan)


@app.exception_handler(ValueError)
@app.exception_handler(llama.LlamaError)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 400 if isinstance(error, ValueError) else 503)


async def find_chat(request: Request, name: str) -> llama.Session:
    model: llama.Model = request.state.model
    if request.method != "PUT" and not await model.has_session(name):
        raise HTTPException(404)
    return await model.session(name, system="You answer a wool shop's customers, briefly.")


Chat = Annotated[llama.Session, Depends(find_chat)]


async def find_turn(chat: Chat, id: str) -> llama.Turn:
    try:
        return await chat.turn(id, tools=TOOLS)  # With the tools, this worker can take it over.
    except KeyError:
        raise HTTPException(404) from None


Turn = Annotated[llama.Turn, Depends(find_turn)]


@app.put("/chats/{name}/turns/{id}", status_code=202)
async def start(chat: Chat, id: str, message: Annotated[str, Body(embed=True, max_length=10_000)]) -> None:
    await chat.start(message, id=id, tools=TOOLS, max_tokens=200)


@app.get("/chats/{name}/turns/{id}", response_class=EventSourceResponse)
async def follow(
    turn: Turn, last_event_id: Annotated[int, Header(ge=0)] = 0
) -> AsyncIterator[ServerSentEvent]:
    number = last_event_id
    try:
        async for event in turn.events(after=last_event_id):
            number += 1
            match event:
                case llama.Text(text):
                    yield ServerSentEvent(id=str(number), event="text", data=text)
                case llama.ToolCall(name):
                    yield ServerSentEvent(id=str(number), event="tool", data=name)
                case llama.Done(reply):
                    yield ServerSentEvent(event="done", data=reply.finish_reason)
    except (llama.ActorStopped, llama.StoreError):
        pass  # The client reconnects, and some worker carries on.
    except llama.LlamaError as error:
        yield ServerSentEvent(event="failed", data=str(error))


@app.delete("/chats/{name}/turns/{id}", status_code=204)
async def cancel(turn: Turn) -> None:
    await turn.cancel()


@app.get("/chats/{name}")
async def read(chat: Chat) -> dict[str, Any]:
    return {"turns": chat.turns, "unfinished": await chat.unfinished_turns(), "pending": chat.pending_calls}


@app.post("/chats/{name}/decisions")
async def decide(chat: Chat, decisions: dict[str, bool]) -> dict[str, Any]:
    reply = await chat.resume(decisions, tools=TOOLS, max_tokens=200)
    return {"text": reply.text, "pending": reply.pending_calls}
