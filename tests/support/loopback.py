"""Run a command in a new network namespace, after bringing up its loopback interface.

Usage: unshare --map-root-user --net python -m tests.support.loopback COMMAND...
"""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def is_all_there_is():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


if __name__ == "__main__":
    if not is_all_there_is():
        sys.exit("this network namespace has more than loopback")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])
