"""`llama-actors rpc-worker`, in a process of its own."""

import signal
import socket

import pytest

from llama_actors.llama import rpc
from tests.devices.peers import Worker


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_warns_then_reports_once_it_listens_and_a_signal_ends_it_quietly(number):
    with Worker("--device", "CPU") as worker:
        warning, report = worker.said
        assert "no authentication" in warning
        assert (report.startswith("Serving CPU ("), worker.address) == (True, f"127.0.0.1:{worker.port}")
        rpc.greet([worker.address])
        with socket.create_connection(("127.0.0.1", worker.port)):
            worker.process.send_signal(number)
            assert (worker.process.wait(), worker.process.stderr.read()) == (0, "")


def test_connections_are_kept_alive_so_that_a_vanished_client_is_dropped():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        rpc._drop_vanished_clients(listener.getsockname()[1])
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
            assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 10
