"""What this process holds of the things that leak."""

import ctypes
import gc
import os
import subprocess
import threading
from pathlib import Path


def resident_megabytes() -> float:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc holds on to what was freed.
        trim(0)
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


def descriptors() -> int:
    return len(list(Path("/dev/fd").iterdir()))


def library_threads() -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if "llama-actors" in thread.name}


def is_child(pid: int) -> bool:
    """Whether it is a process of ours that is running, or was never waited for."""
    try:
        os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:
        return False
    return True
