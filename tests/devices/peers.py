"""Real RPC workers, and things that only look like one, all on loopback."""

import math
import signal
import socket
import socketserver
import struct
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress

COMMAND = [sys.executable, "-m", "llama_actors.cli", "rpc-worker"]
SET_TENSOR, GRAPH_COMPUTE, DEVICE_MEMORY, HELLO, GRAPH_RECOMPUTE = 6, 10, 11, 14, 16
REQUEST = struct.Struct("<BQ")


class Worker:
    def __init__(self, *flags, port=0):
        self._flags = ["--threads", "1", *flags]
        self._launch(port)

    def __enter__(self):
        self.said = [self.process.stderr.readline() for _ in range(2)]
        assert self.said[1].startswith("Serving"), self.said
        self.address = self.said[1].split()[-1]
        self.port = int(self.address.partition(":")[2])
        return self

    def __exit__(self, *failure):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stderr.close()

    def revive(self):
        self._launch(self.port)
        self.__enter__()

    def _launch(self, port):
        self.process = subprocess.Popen(
            [*COMMAND, "--port", str(port), *self._flags], stderr=subprocess.PIPE, text=True
        )

    @contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class Mock(socketserver.ThreadingTCPServer):
    """Calls `talk(reader, connection)` for each client."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, talk, port=0):
        super().__init__(("127.0.0.1", port), None)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.connections = 0
        self._talk = talk

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *failure):
        self.shutdown()
        self.server_close()

    def finish_request(self, connection, client):
        self.connections += 1
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), connection.makefile("rb") as reader:
            self._talk(reader, connection)


def saying(reply):
    """Answers a greeting with these bytes, and then says nothing more."""

    def talk(reader, connection):
        reader.read(REQUEST.size + 24)
        connection.sendall(reply)
        reader.read()

    return talk


def hello(version):
    return struct.pack("<Q3B25x", 28, *version)


def hang_up(reader, connection):
    pass


class Relay(Mock):
    """Stands before a worker and counts what it is sent. It can claim another size, or go silent."""

    def __init__(self, worker, *, memory_bytes=None, silent_from=None):
        super().__init__(self._relay)
        self.commands, self.bytes = Counter(), Counter()
        self._silent_from = silent_from
        self._worker = worker
        self._memory_bytes = memory_bytes
        self._graphs_left = math.inf
        self._released = threading.Event()

    def hold_after(self, graphs):
        """So that a stream cannot finish before the test is ready."""
        self._graphs_left = graphs

    def release(self):
        self._released.set()

    def _relay(self, reader, client):
        with socket.create_connection(("127.0.0.1", self._worker.port)) as server:
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=_copy, args=[server, client], daemon=True)
            replies.start()
            try:
                self._pass_on_requests(reader, client, server)
            finally:
                server.shutdown(socket.SHUT_RDWR)
                replies.join()

    def _pass_on_requests(self, reader, client, server):
        while len(header := reader.read(REQUEST.size)) == REQUEST.size:
            command, size = REQUEST.unpack(header)
            body = reader.read(size)
            self.commands[command] += 1
            self.bytes[command] += size
            self._graphs_left -= command in (GRAPH_COMPUTE, GRAPH_RECOMPUTE)
            if self._graphs_left < 0:
                self._released.wait()
            if command == self._silent_from:
                reader.read()
            elif command == DEVICE_MEMORY and self._memory_bytes:
                client.sendall(struct.pack("<3Q", 16, self._memory_bytes, self._memory_bytes))
            else:
                server.sendall(header + body)


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
