"""`llama-actors rpc-worker`."""

import os
import signal
import sys
from typing import Annotated, NoReturn

from typer import Option

from llama_actors.cli.terminal import complain
from llama_actors.llama.hardware import label, usable_cores
from llama_actors.llama.rpc import (
    devices_to_serve,
    dotted,
    drain_problems,
    free_address,
    protocol_version,
    start_server,
)

_LOG_SECONDS = 0.2


def rpc_worker(
    host: Annotated[str, Option(help="The IPv4 address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 50052,
    device: Annotated[
        list[str] | None,
        Option(help="One that doctor lists. It can be repeated. The default is every GPU, or else the CPU."),
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, max=512, help="CPU threads. The default is one a core.")
    ] = None,
) -> None:
    """Lend this machine's devices to a model that is opened elsewhere with --rpc-servers."""
    version = protocol_version()
    devices = devices_to_serve(device or [])
    host, port = free_address(host, port)
    complain(
        f"warning: the RPC protocol has no authentication or encryption, and whoever can reach {host}:{port} "
        "can take over this process; use it only on a network that you trust"
    )
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # Or an abort would first start a debugger.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _leave)
    server = start_server(host, port, [chosen.name for chosen in devices], threads or usable_cores())
    if server.is_alive():
        served = ", ".join(map(label, devices))
        print(f"Serving {served} with RPC protocol {dotted(version)} at {host}:{port}", file=sys.stderr)
    while server.is_alive():
        server.join(_LOG_SECONDS)
        _pass_on_log()
    _pass_on_log()
    raise OSError(f"llama.cpp cannot serve at {host}:{port}")


def _pass_on_log() -> None:
    for line in drain_problems():
        complain(line)


def _leave(number: int, frame: object) -> NoReturn:
    """There is nothing to save, and an orderly exit would free llama.cpp under the server's thread."""
    os._exit(0)
