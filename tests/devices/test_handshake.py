"""Whatever is at an address that is not a usable server, the error says which address and why."""

import socket
import time

import pytest

from llama_actors import LoadError, _native, open_embedder, open_model
from llama_actors.llama import rpc
from tests.devices.peers import Mock, hang_up, hello, saying
from tests.embeddings.encoders import write_encoder

MAJOR, MINOR, PATCH = _native.rpc_version()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(rpc, "HANDSHAKE_SECONDS", 0.2)


@pytest.mark.anyio
@pytest.mark.parametrize("opener", [open_model, open_embedder])
async def test_a_first_start_does_not_wait_for_a_dead_server(opener, dense, tmp_path):
    path = dense if opener is open_model else write_encoder(tmp_path / "encoder.gguf")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(LoadError, match=f"^cannot reach the RPC server {address}: .*refused"):
            async with opener(path, rpc_servers=[address]):
                pass


@pytest.mark.parametrize(
    ("talk", "message"),
    [
        (saying(b"HTTP/1.1 400 Bad Request\r\n\r\n"), "is not an RPC server"),
        (saying(bytes(8)), "is not an RPC server"),
        (hang_up, "hung up"),
        (
            saying(hello((MAJOR + 1, 0, 0))),
            rf"speaks protocol {MAJOR + 1}\.0\.0, and this build speaks {MAJOR}\.",
        ),
        (saying(hello((MAJOR, MINOR + 1, PATCH))), "speaks protocol"),
        (saying(hello((MAJOR, MINOR, PATCH + 1))), "speaks protocol"),
    ],
)
def test_a_foreign_or_mismatched_server_is_named(servers, talk, message):
    with Mock(talk) as peer, pytest.raises(LoadError, match=f"{peer.address} {message}"):
        rpc.greet([servers[0], peer.address])


def trickle(reader, connection):
    for byte in hello((MAJOR, MINOR, PATCH)):
        connection.sendall(bytes([byte]))
        time.sleep(0.05)


@pytest.mark.parametrize("talk", [saying(b""), saying(hello((MAJOR, MINOR, PATCH))[:12]), trickle])
def test_the_time_limit_covers_the_whole_answer(impatient, talk):
    with Mock(talk) as peer, pytest.raises(LoadError, match=f"{peer.address} did not answer"):
        rpc.greet([peer.address])


def test_a_server_takes_a_second_client_only_when_the_first_has_left(workers, monkeypatch):
    worker = workers[0]
    with socket.create_connection(("127.0.0.1", worker.port)), monkeypatch.context() as patch:
        patch.setattr(rpc, "HANDSHAKE_SECONDS", 0.2)
        with pytest.raises(LoadError, match="one client at a time"):
            rpc.greet([worker.address])
    rpc.greet([worker.address])


def test_one_server_under_two_names_is_refused(impatient, workers):
    with pytest.raises(LoadError, match="one client at a time"):
        rpc.greet([workers[0].address, f"localhost:{workers[0].port}"])


def test_a_build_without_rpc_says_how_to_get_one(monkeypatch, servers):
    monkeypatch.setattr(_native, "rpc_version", lambda: None)
    with pytest.raises(LoadError, match="-DGGML_RPC=ON"):
        rpc.greet(servers)
