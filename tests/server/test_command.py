"""`llama-actors serve`, in a process of its own."""

import asyncio
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import anyio
import httpx
import openai
import pytest

from llama_actors import open_embedder
from llama_actors.cli.serve import warn_if_open
from tests.server.serving import HELLO, chat, client_for, collect, metric, plain_client, posting, status_of
from tests.support.driving import gather, outcome

pytestmark = pytest.mark.anyio

COMMAND = [sys.executable, "-m", "llama_actors.cli", "serve"]
ENDLESS = {"stream": True, "logit_bias": {0: -1000, 2: -1000}}


@asynccontextmanager
async def running(*arguments):
    flags = ["--port", 0, "--threads", 1, "--quiet"]
    process = await asyncio.create_subprocess_exec(
        *COMMAND, *map(str, [*arguments, *flags]), stderr=subprocess.PIPE
    )
    try:
        line = (await process.stderr.readline()).decode()
        address = re.fullmatch(r"Serving [\w, ]+ at http://127\.0\.0\.1:(\d+)/v1\n", line)
        assert address, line
        async with client_for(address[1]) as client:
            yield process, client
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


def proc(process, name):
    return Path(f"/proc/{process.pid}/{name}").read_text()


def worker_of(process):
    (child,) = proc(process, f"task/{process.pid}/children").split()
    return int(child)


async def until_draining(client):
    async with plain_client(client.base_url.port) as plain:
        with anyio.fail_after(60):
            while (await plain.get("/health")).json() != {"status": "draining"}:
                await anyio.sleep(0.02)


async def test_it_names_its_models_and_tells_their_kinds(dense, encoders):
    flags = ["--context-size", 700, "--truncate", "--isolation", "thread", "--api-key", "secret"]
    async with running(dense, f"vectors={encoders[0]}", encoders[1], *flags) as (_, stranger):
        client = stranger.with_options(api_key="secret")
        assert [(model.id, model.kind, model.context_size) async for model in client.models.list()] == [
            ("dense", "generation", 700),
            ("vectors", "embedding", 512),
            ("rank", "reranking", 512),
        ]
        assert (
            await client.embeddings.create(model="vectors", input="bade " * 600)
        ).usage.total_tokens == 512
        with pytest.raises(openai.AuthenticationError):
            await stranger.models.list()


async def test_pooling_and_prefixes_reach_the_models_that_they_are_meant_for(dense, encoders):
    embedder, reranker = encoders
    sources = [dense, f"decoder={dense}", f"common={embedder}", f"own={embedder}", reranker]
    flags = ["--isolation", "thread", "--text-size", 64, "--pooling", "cls", "--pooling", "decoder=last"]
    flags += ["--query-prefix", "a=b ", "--query-prefix", "own=", "--document-prefix", "own=bade bade "]
    async with (
        running(*sources, *flags) as (_, client),
        open_embedder(embedder, threads=1, pooling="cls") as reference,
    ):
        kinds = [model.kind async for model in client.models.list()]
        assert kinds == ["generation", "embedding", "embedding", "embedding", "reranking"]
        for name, input_type, prefix in [
            ("common", None, ""),
            ("common", "search_query", "a=b "),
            ("own", "query", ""),
            ("own", "passage", "bade bade "),
        ]:
            extra = {"input_type": input_type}
            (item,) = (await client.embeddings.create(model=name, input="bade", extra_body=extra)).data
            assert item.embedding == pytest.approx(await reference.embed(f"{prefix}bade"), abs=1e-4)
        ranking = await client.post("/rerank", body={"query": "bade", "documents": ["bade"]}, cast_to=object)
        assert ranking["usage"]["total_tokens"] == 5  # Two words and three marks, with no prefix.


async def test_pooling_makes_an_embedder_of_a_lone_model(dense):
    async with running(dense, "--pooling", "last", "--isolation", "thread") as (_, client):
        assert [model.kind async for model in client.models.list()] == ["embedding"]


def test_a_wrong_pooling_is_one_line_before_any_model_is_sought():
    arguments = ["a=/no/such.gguf", "b=/no/such.gguf", "--pooling", "typo=mean"]
    result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n"), "pooling" in result.stderr) == (1, 1, True)


async def test_a_stream_outlives_its_worker_and_sigterm_lets_it_finish(dense):
    async with running(dense) as (process, client):
        os.kill(worker := worker_of(process), signal.SIGSTOP)
        stream = await chat(client, max_tokens=50, stream_options={"include_usage": True}, **ENDLESS)
        process.terminate()
        await until_draining(client)
        os.kill(worker, signal.SIGKILL)
        assert [chunk async for chunk in stream][-1].usage.completion_tokens == 50
        assert await process.wait() == 0
        errors = re.findall(rb"ERROR (.*)", await process.stderr.read())
        assert [b"crashed" in error for error in errors] == [True]  # The kill, and nothing from the closing.


@pytest.mark.parametrize("drain_seconds", [0, 600], ids=["deadline", "second signal"])
async def test_requests_that_outlast_the_drain_are_told_why(dense, drain_seconds):
    async with running(dense, "--slots", 1, "--drain-seconds", drain_seconds) as (process, client):
        async with posting(client.base_url.port, b"{", framing="Content-Length: 100"):
            stream = await chat(client, n=100, **ENDLESS)
            process.send_signal(signal.SIGINT)
            if drain_seconds:
                await until_draining(client)
                process.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError) as caught:
                [chunk async for chunk in stream]
            assert (caught.value.code, await process.wait()) == ("model_stopped", 0)
        assert await process.stderr.read() == b""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_any_number_of_signals_ends_it_with_status_0(dense, number):
    async with running(dense) as (process, _):
        while process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)
            await anyio.sleep(0.005)
        assert (process.returncode, await process.stderr.read()) == (0, b"")


async def test_a_pipe_gets_no_escape_codes_even_if_colour_is_forced(dense, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    async with running(dense) as (process, _):  # This checks the first line.
        process.terminate()
        assert await process.stderr.read() == b""


@pytest.mark.soak
async def test_500_clients_at_a_full_queue_get_an_answer_or_429_in_bounded_memory(dense):
    async def visit(statuses):
        body = {"messages": HELLO, "max_tokens": 2, "user": "x" * 50_000}
        async with posting(client.base_url.port, body) as reader:
            statuses[await status_of(reader)] += 1

    async def crowd():
        async def release():
            with anyio.fail_after(60):
                while statuses.total() < 490:
                    await anyio.sleep(0.01)
            os.kill(worker, signal.SIGCONT)

        statuses = Counter()
        os.kill(worker := worker_of(process), signal.SIGSTOP)
        try:
            await gather(release(), *(visit(statuses) for _ in range(500)))
        finally:
            os.kill(worker, signal.SIGCONT)
        assert statuses == {200: 10, 429: 490}
        return int(re.search(r"VmHWM:\s*(\d+)", proc(process, "status"))[1]) << 10

    async with running(dense, "--slots", 2, "--max-queue", 8) as (process, client):
        await collect(chat(client, max_tokens=1, stream=True))
        first, *_, last = [await crowd() for _ in range(4)]
        assert last - first < 20 << 20  # Each crowd sends 25 MB.
        assert await metric(client, "active") == await metric(client, "queued") == 0


async def test_the_probes_answer_while_it_loads_and_early_requests_wait(dense, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with closing(sqlite3.connect(store := tmp_path / "chats.db", isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")  # The store is opened before the models, and waits for this.
        command = [*COMMAND, *map(str, [dense, "--port", port, "--store", store, "--cache-dir", tmp_path])]
        async with await anyio.open_process(command) as process, plain_client(port) as plain:
            try:
                with anyio.fail_after(60):
                    while not isinstance(health := await outcome(plain.get("/health")), httpx.Response):
                        await anyio.sleep(0.02)
                assert (health.status_code, health.json()) == (200, {"status": "loading"})
                ready = await plain.get("/ready")
                assert (ready.status_code, ready.json()["error"]["code"]) == (503, "loading")
                async with posting(port, {"messages": HELLO, "max_tokens": 1}) as early:
                    holder.execute("ROLLBACK")
                    assert await status_of(early) == 200
                assert (await plain.get("/ready")).status_code == 200
            finally:
                process.terminate()


async def test_while_it_drains_it_is_alive_but_not_ready_and_takes_nothing_new(dense):
    async with running(dense) as (process, client), plain_client(client.base_url.port) as plain:
        os.kill(worker := worker_of(process), signal.SIGSTOP)
        stream = await chat(client, max_tokens=5, **ENDLESS)
        process.terminate()
        await until_draining(client)
        statuses = [(await plain.get(path)).status_code for path in ("/health", "/ready", "/metrics")]
        assert statuses == [200, 503, 200]
        with pytest.raises(openai.InternalServerError, match="draining"):
            await chat(client)
        os.kill(worker, signal.SIGCONT)
        assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "length"
        assert await process.wait() == 0


async def test_with_a_memory_budget_it_loads_each_model_when_it_is_asked_for(dense, encoders):
    async def loaded():
        return [model.id async for model in client.models.list() if model.loaded]

    flags = ["--memory-bytes", dense.stat().st_size * 3 // 2, "--isolation", "thread"]
    async with running(f"a={dense}", f"b={dense}", encoders[1], *flags) as (_, client):
        assert [model.kind async for model in client.models.list()] == ["generation"] * 2 + ["reranking"]
        assert await loaded() == []
        for name in "aba":
            assert (await chat(client, model=name, max_tokens=1)).timings["load_seconds"] > 0
            assert await loaded() == [name]


@pytest.mark.soak
async def test_a_background_response_is_carried_on_after_its_server_is_killed(dense, tmp_path):
    flags = ["--store", tmp_path / "chats.db", "--cache-dir", tmp_path, "--isolation", "thread", "--slots", 1]
    request = {
        "input": "hello",
        "max_output_tokens": 1500,
        "extra_body": {"logit_bias": ENDLESS["logit_bias"]},
    }
    async with running(dense, *flags) as (process, client):
        async with await client.responses.create(background=True, stream=True, **request) as stream:
            seen = [await anext(stream) for _ in range(6)]
            process.kill()
    async with running(dense, *flags) as (_, client):
        rest = await collect(client.responses.retrieve(seen[0].response.id, stream=True, starting_after=5))
    events = [*seen, *rest]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert (text, events[-1].response.usage.output_tokens) == (events[-1].response.output_text, 1500)


async def test_flags_reach_the_model(hybrid, tmp_path):
    (template := tmp_path / "template.jinja").write_text("{{ messages[0].content }}", "utf-8-sig")
    flags = ["--speculation", "mtp", "--draft-tokens", 2, "--chat-template-file", template]
    async with running(hybrid, *flags, "--isolation", "thread", "--no-flash-attention") as (_, client):
        completion = await chat(client, max_tokens=20, temperature=0)
        assert completion.usage.prompt_tokens == len("hello")
        assert await metric(client, "drafted_tokens_total") > 0


def test_a_port_in_use_is_one_line_before_any_model_is_sought():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = ["/no/such.gguf", "--port", str(taken.getsockname()[1])]
        result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n"), "in use" in result.stderr) == (1, 1, True)


def test_without_the_extra_it_says_how_to_install_it():
    program = (
        "import sys; sys.modules.update(starlette=None, uvicorn=None, prometheus_client=None);"
        "from llama_actors.cli import main; main()"
    )
    result = subprocess.run([sys.executable, "-c", program, "serve", "x"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "pip install '.[server]'" in result.stderr


@pytest.mark.parametrize(
    ("address", "key", "warns"),
    [("0.0.0.0", None, True), ("::", None, True), ("0.0.0.0", "key", False), ("::1", None, False)],
)
def test_it_warns_only_if_it_is_open_without_a_key(capsys, address, key, warns):
    warn_if_open(address, key)
    assert ("warning" in capsys.readouterr().err) == warns
