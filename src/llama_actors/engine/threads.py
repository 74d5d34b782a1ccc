"""Starts the threads that call into llama.cpp."""

import threading
from collections.abc import Callable

_STACK_BYTES = 8 << 20  # Some platforms give a thread too little for llama.cpp's graphs.
_stack_size_lock = threading.Lock()


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """It is a daemon, because Python would join any other before the hook that stops it could run."""
    thread = threading.Thread(target=work, name=f"llama-actors-{name}", daemon=True)
    with _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    return thread
