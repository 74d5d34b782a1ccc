"""Generate with llama-cpp-python and with us in one process: `beside.py MODEL FIRST_MODULE`.

Each copy of llama.cpp has one log callback. So the lines that reach llama-cpp-python's show whose
work its copy did.
"""

import asyncio
import ctypes
import importlib
import json
import sys


def main(model: str, first: str) -> None:
    importlib.import_module(first)

    import llama_cpp

    # The worst case, which any library in the process can bring about: their symbols answer for everyone.
    ctypes.CDLL(llama_cpp.llama_cpp._lib._name, ctypes.RTLD_GLOBAL)

    from generate import PROMPT, TOKENS, complete

    before = asyncio.run(complete(model))
    theirs = llama_cpp.Llama(model, n_ctx=64, n_threads=2, verbose=False)
    lines: list[bytes] = []
    listener = llama_cpp.llama_log_callback(lambda level, text, data: lines.append(text))
    llama_cpp.llama_log_set(listener, None)

    after = asyncio.run(complete(model))
    lines_of_ours = len(lines)
    their_reply = theirs.create_completion(PROMPT, max_tokens=TOKENS, temperature=0)
    theirs.close()
    report = {
        "ours": [before, after],
        "their_tokens": their_reply["usage"]["completion_tokens"],
        "lines_of_ours": lines_of_ours,
        "lines_of_theirs": len(lines) - lines_of_ours,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
