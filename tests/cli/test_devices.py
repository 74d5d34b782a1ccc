import socket

import pytest

from llama_actors import _native
from tests.devices.peers import GRAPH_COMPUTE, Relay, Worker


def test_run_takes_rpc_servers(command, dense):
    arguments = ["run", dense, "hi", "--temperature", 0, "--max-tokens", 8, "--threads", 1]
    with Worker() as worker, Relay(worker) as relay:
        assert command(*arguments, "--rpc-servers", relay.address) == command(*arguments)
    assert relay.commands[GRAPH_COMPUTE]


@pytest.mark.parametrize(
    "start", [["chat", "m"], ["run", "m", "hi"], ["embed", "m", __file__], ["serve", "m"]]
)
@pytest.mark.parametrize("flags", [["a:1, a:1"], ["a:1", "--rpc-servers", "b:1,a:1"]])
def test_rpc_servers_are_separated_by_commas_or_repeated(command, start, flags):
    port = ["--port", 0] if start[0] == "serve" else []
    status, _, errors = command(*start, *port, "--rpc-servers", *flags)
    assert (status, errors) == (1, "llama-actors: rpc_servers names a:1 twice\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rpc-worker", "--device", "TPU"], "no device called 'TPU'; this build finds "),
        (["rpc-worker", "--host", "::1"], "an IPv4 address"),
        (["serve", "a", "b", "--rpc-servers", "a:1"], "one client at a time"),
    ],
)
def test_each_mistake_is_one_line_that_names_it(command, arguments, cause):
    status, _, errors = command(*arguments)
    assert (status, errors.count("\n"), cause in errors) == (1, 1, True)


def test_a_worker_checks_that_its_port_is_free(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = command("rpc-worker", "--port", taken.getsockname()[1])
    assert (status, errors.count("\n"), "in use" in errors) == (1, 1, True)


def test_doctor_and_the_worker_say_how_to_get_rpc_in_a_build_without_it(command, monkeypatch):
    assert "\nRPC\tprotocol " in command("doctor")[1]
    monkeypatch.setattr(_native, "rpc_version", lambda: None)
    assert "-DGGML_RPC=ON" in command("doctor")[1]
    status, _, errors = command("rpc-worker", "--port", 0)
    assert (status, "-DGGML_RPC=ON" in errors) == (1, True)


@pytest.mark.parametrize("start", [["embed", "m", __file__], ["serve", "m", "--port", 0]])
def test_replicas_reach_the_model(command, start):
    status, _, errors = command(*start, "--replicas", 2, "--rpc-servers", "a:1")
    assert (status, "replicas cannot share rpc_servers" in errors) == (1, True)
