"""A real PostgreSQL server on loopback, and a proxy that cuts connections to it."""

import os
import random
import secrets
import select
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

PASSWORD = "hunter2-secret"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    if not (initdb := shutil.which("initdb") or next(reversed(debian), None)):
        raise RuntimeError("these tests need a PostgreSQL server; install Debian's postgresql or the like")
    return Path(initdb).resolve().parent


class Server:
    def __init__(self, folder):
        self.port = free_port()
        self._folder = Path(folder)
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run(
            "initdb", "--username=app", "--pwfile=password", "--auth=md5", "--encoding=UTF8", "--no-sync"
        )

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        options += " -c max_connections=300"  # The soak has many models, and each has a pool.
        options += (
            " -c wal_writer_delay=10s"  # So that a crash loses the commits that did not wait for the disk.
        )
        self._run("pg_ctl", "start", "--wait", "--log=log", f"--options={options}")

    def crash(self):
        """It writes nothing more, and has to recover when it starts."""
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def new_database(self):
        name = f"chats_{secrets.token_hex(4)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def url(self, database):
        return f"postgresql://app:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def _run(self, program, *arguments):
        command = [_programs() / program, "--pgdata=data", *arguments]
        env = os.environ | {"LD_PRELOAD": ""}  # With a sanitizer's run-time, it hangs as it starts.
        subprocess.run(
            command, cwd=self._folder, env=env, user=self._user, check=True, stdout=subprocess.DEVNULL
        )


@contextmanager
def running_server():
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        (server := Server(folder)).start()
        try:
            yield server
        finally:
            server.crash()


def random_cuts(seed):
    """For a `Proxy`: one commit in a hundred, and one in a thousand of the other messages."""

    def cuts(data):
        is_cut = chance.random() < (0.01 if b"COMMIT\0" in data else 0.001)
        return is_cut and chance.choice(["before", "after"])

    chance = random.Random(seed)
    return cuts


class Proxy:
    """`cuts(message)` sees all that clients send. It may answer "before" or "after" the server has acted."""

    def __init__(self, server, cuts):
        self.cuts = cuts
        self.cut_count = 0
        self._server_port = server.port
        self._listener = socket.create_server(("127.0.0.1", 0))

    def url(self, direct):
        port = self._listener.getsockname()[1]
        return direct.replace(f":{self._server_port}/", f":{port}/") + "?sslmode=disable"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=self._listener.accept()[:1], daemon=True).start()

    def _relay(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._server_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                cut = source is client and self.cuts(data)
                if cut != "before":
                    (server if source is client else client).sendall(data)
                if cut:
                    self.cut_count += 1
                    select.select([server], [], [], 1 if cut == "after" else 0)
                    return
