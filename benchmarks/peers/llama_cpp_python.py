"""llama-cpp-python, as an asynchronous program would use it: one request at a time, on a thread."""

import asyncio
import math
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from benchmarks.harness import Setup
from benchmarks.peers.peer import CONTEXT_SIZE, Messages, Peer, Trace, user
from tools import upstream


class LlamaCppPython(Peer):
    def __init__(self, llama: Any, thread: ThreadPoolExecutor) -> None:
        self._llama = llama
        self._thread = thread

    async def chat(self, messages: Messages, tokens: int, trace: Trace) -> Trace:
        def stream() -> None:
            before = self._llama._input_ids.tolist()
            for chunk in self._llama.create_chat_completion(
                messages,
                max_tokens=tokens,
                temperature=0,
                logit_bias={self._llama.token_eos(): -math.inf},
                stream=True,
            ):
                if text := chunk["choices"][0]["delta"].get("content"):
                    trace.add(text)
            after = self._llama._input_ids.tolist()
            trace.prefilled = len(after) - (tokens - 1) - self._llama.longest_token_prefix(before, after)

        await self._in_turn(stream)
        return trace

    async def json(self, prompt: str, schema: dict[str, Any]) -> str:
        shape = {"type": "json_object", "schema": schema}
        reply = await self._in_turn(
            self._llama.create_chat_completion, user(prompt), temperature=0, response_format=shape
        )
        return str(reply["choices"][0]["message"]["content"])

    async def embed(self, texts: list[str]) -> Any:
        return await self._in_turn(self._llama.embed, texts, normalize=True)

    async def _in_turn(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(partial(function, *arguments, **options)))


@asynccontextmanager
async def open_llama_cpp_python(setup: Setup, **options: Any) -> AsyncIterator[LlamaCppPython]:
    """The llama.cpp that `make` builds is an installation of it, so it has the same kernels as we do."""
    sys.path.append(str(upstream.libraries()))
    from llama_cpp import Llama

    defaults = {"n_ctx": CONTEXT_SIZE, "n_threads": setup.threads, "n_threads_batch": setup.threads}
    with ThreadPoolExecutor(1) as thread:
        yield LlamaCppPython(Llama(str(setup.model), verbose=False, **defaults | options), thread)
