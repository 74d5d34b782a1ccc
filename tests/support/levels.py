"""What this process holds of the things that leak."""

import ctypes
import gc
import os
import sys
import threading
from pathlib import Path


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


def allocations() -> dict[str, int]:
    """What is in use. Resident memory swings by tens of megabytes with what the allocator holds on to."""
    gc.collect()
    readings = {"Python allocations": sys.getallocatedblocks()}
    if heap_info := getattr(ctypes.CDLL(None), "mallinfo2", None):
        heap_info.restype = _HeapInfo
        heap = heap_info()
        readings["native heap in kB"] = (heap.uordblks + heap.hblkhd) // 1000
    return readings


def descriptors() -> int:
    """Libraries do not count, since a sanitizer opens them to find the names of functions."""
    return sum(".so" not in Path(os.path.realpath(path)).suffixes for path in Path("/dev/fd").iterdir())


def library_threads() -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if "llama-actors" in thread.name}


def is_child(pid: int) -> bool:
    """Whether it is a process of ours that is running, or was never waited for."""
    try:
        os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:
        return False
    return True
