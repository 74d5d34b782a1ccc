"""`rpc_servers` is checked before anything is opened."""

import pytest

from llama_actors import EmbedderSpec, ModelSpec

pytestmark = pytest.mark.parametrize("spec", [ModelSpec, EmbedderSpec])
SERVER = "127.0.0.1:50052"


@pytest.mark.parametrize(
    "server",
    ["", "host", "host:", ":1", "host:0", "host:65536", "host:1x", "host:1\n", "[::1]:1", "a:1,b:2", "a\0:1"],
)
def test_a_malformed_address_is_refused(spec, server):
    with pytest.raises(ValueError, match="rpc_servers takes 'host:port'"):
        spec("unopened.gguf", rpc_servers=[server])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rpc_servers": SERVER}, TypeError, "rpc_servers"),
        ({"rpc_servers": [SERVER, SERVER]}, ValueError, "twice"),
        ({"rpc_servers": [f"127.0.0.1:{port}" for port in range(1, 17)]}, ValueError, "<= 15"),
        ({"isolation": "thread"}, ValueError, "ends its process"),
        ({"gpu_layers": 0}, ValueError, "no layer"),
        ({"rpc_patience_seconds": 0}, ValueError, "rpc_patience_seconds"),
    ],
)
def test_options_that_cannot_work_are_refused(spec, options, error, message):
    with pytest.raises(error, match=message):
        spec("unopened.gguf", **{"rpc_servers": [SERVER]} | options)
