"""One worker: the library's server over every model, and a few routes of an application's own for sessions.

Usage: python -m tests.support.soak.fleet.worker STORE FOLDER

It prints its port. All that goes wrong is written to its standard error.
"""

import gc
import logging
import math
import os
import pickle
import random
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from functools import partial, wraps
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import psycopg
from msgspec import Struct
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Mount, Route

from llama_actors import Done, Message, Model, SessionConflict, open_embedder, open_model
from llama_actors.engine import host
from llama_actors.generation.journal import Emitted
from llama_actors.server import create_app, open_response_store
from llama_actors.server.standalone import Uvicorn, listen
from llama_actors.sessions.journal import decode, encode
from tests.support.levels import allocations, descriptors
from tests.support.soak.orders import Order, draw_order

CONTEXT_SIZE = 4096
_OPTIONS = {
    "threads": 1,
    "slots": 2,
    "context_size": CONTEXT_SIZE,
    "cache_size": CONTEXT_SIZE,
    "kv_type": "f32",
    "batch_size": 64,
    "step_budget_seconds": math.inf,
    "ram_cache_bytes": 1 << 20,
    "disk_cache_bytes": 1 << 24,
    "lease_seconds": 2,
    "session_idle_seconds": 0.5,
}


class Served(NamedTuple):
    path: Path
    speculation: Any
    takes_images: bool = False


class Call(Struct):
    """To /sessions/VERB. The answer is a stream of JSON objects, each with one key."""

    model: str
    session: str
    seed: int = 0
    """Of the order. It is also the id of a started turn."""
    sent: list[Message] = []
    after: int = 0
    """How many events to skip."""


def order_of(seed: int) -> Order:
    """Both sides draw it, since a tool cannot be sent. It has no type, and is not meant to fail."""
    rng = random.Random(seed)
    return next(
        order for _ in count() if not (order := draw_order(rng)).error and "type" not in order.options
    )


def _noting(tool: Callable[..., Any], seed: int, folder: Path) -> Callable[..., Any]:
    @wraps(tool)
    async def noted(**arguments: Any) -> Any:
        with (folder / "tool runs").open("a") as file:
            print(seed, file=file)
        await anyio.sleep(0.1)  # So that kills and cancels find it running.
        return await tool(**arguments)

    return noted


async def _perform(verb: str, call: Call, model: Model, folder: Path) -> AsyncIterator[dict[str, Any]]:
    chat, options = await model.session(call.session), order_of(call.seed).options
    options["tools"] = [_noting(tool, call.seed, folder) for tool in options.get("tools", ())]
    async with AsyncExitStack() as stack:
        if verb == "send":
            events = await stack.enter_async_context(chat.stream(call.sent, **options))
        elif verb == "start":
            events = (await chat.start(call.sent, id=str(call.seed), **options)).events(call.after)
        else:
            if verb == "cancel":
                await (await chat.turn(str(call.seed))).cancel()
            elif verb == "history":
                await chat.rewind(0)  # It takes the lease, so it waits for a turn that is being committed.
            else:
                await chat.delete()
            yield {"history": chat.history}
            return
        async for event in events:
            yield {"reply": event.reply} if isinstance(event, Done) else {"part": Emitted.of(event)}


async def _sessions(models: dict[str, Any], folder: Path, request: Request) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        try:
            async for line in _perform(request.path_params["verb"], call, models[call.model], folder):
                yield f"data: {encode(line)}\n\n"
        except SessionConflict:  # A busy machine can hold a worker up for longer than its lease.
            yield f"data: {encode({'conflict': True})}\n\n"

    call = decode(await request.body(), Call)
    return StreamingResponse(lines())


async def _levels(models: dict[str, Any], request: Request) -> JSONResponse:
    levels = allocations()
    connections = sum(type(each) is psycopg.Connection and not each.closed for each in gc.get_objects())
    levels["descriptors, less those of connection pools"] = descriptors() - connections
    levels["threads, less those of pools"] = len(os.listdir("/proc/self/task")) - _pooled(models)  # noqa: PTH208
    return JSONResponse(levels)


def _pooled(models: dict[str, Any]) -> int:
    """Pools grow when work happens to overlap. Grammar threads past the models' limit count as leaked."""
    names = [thread.name for thread in threading.enumerate()]
    compilers = sum(name.startswith("llama-actors-grammars") for name in names)
    most_compilers = host._GRAMMAR_THREADS * sum(isinstance(each, Model) for each in models.values())
    return names.count("AnyIO worker thread") + min(compilers, most_compilers)


async def _stats(models: dict[str, Any], request: Request) -> JSONResponse:
    stats = {name: model.stats() for name, model in models.items()}
    return JSONResponse(
        {
            "busy": [name for name, each in stats.items() if each.active or each.queued],
            "drafted": {name: getattr(each, "drafted_tokens", 0) for name, each in stats.items()},
        }
    )


async def serve(store: str, folder: Path) -> None:
    served: dict[str, Served] = pickle.loads((folder / "models").read_bytes())
    options = _OPTIONS | {"store": store, "cache_dir": folder / "snapshots"}
    async with AsyncExitStack() as stack:
        openings = {
            name: open_model(each.path, speculation=each.speculation, **options)
            for name, each in served.items()
        }
        openings["encoder"] = open_embedder(folder / "encoder.gguf", workers=2, threads=2)
        models = {name: await stack.enter_async_context(opening) for name, opening in openings.items()}
        responses = await stack.enter_async_context(open_response_store(store))
        routes = [
            Route("/sessions/{verb}", partial(_sessions, models, folder), methods=["POST"]),
            Route("/levels", partial(_levels, models)),
            Route("/stats", partial(_stats, models)),
            Mount("/", create_app(models, responses=responses)),
        ]
        server, listener = Uvicorn(Starlette(routes=routes)), listen("127.0.0.1", 0)
        print(listener.getsockname()[1], flush=True)
        async with anyio.create_task_group() as group:
            group.start_soon(server.serve, [listener])
            await anyio.to_thread.run_sync(sys.stdin.read)  # It also ends if the run itself is killed.
            server.should_exit = True


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s %(message)s")
    anyio.run(serve, sys.argv[1], Path(sys.argv[2]))
