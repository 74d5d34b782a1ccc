"""The example service as two real processes, driven over HTTP."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import islice

import httpx
import pytest

TURN = "/chats/alice/turns/request-41"


@pytest.fixture
def start_worker(store, tmp_path):
    @contextmanager
    def running(letter, pace):
        settings = {"STORE": store, "LEASE_SECONDS": "0.5", "LLAMA_ACTORS_CACHE": str(tmp_path)}
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            command = ["uvicorn", "tests.fleet.scripted_service:app", f"--fd={listener.fileno()}"]
            process = subprocess.Popen(
                [sys.executable, "-m", *command, "--log-level=warning"],
                env=os.environ | settings | {"LETTER": letter, "PACE": str(pace)},
                pass_fds=[listener.fileno()],
                stdout=subprocess.PIPE,
                text=True,
            )
        with process, httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
            try:
                yield process, client
            finally:
                process.kill()

    with ExitStack() as stack:
        yield lambda *settings: stack.enter_context(running(*settings))


def events(response):
    event = {}
    for line in response.iter_lines():
        name, _, value = line.partition(": ")
        if line:
            event[name] = value
        elif "data" in event:
            yield event.get("id"), event["event"], json.loads(event.pop("data"))
            event = {}


def test_a_reply_and_an_approval_each_outlive_their_worker(start_worker):
    (first, to_first), (second, to_second), (third, to_third) = map(start_worker, "abc", [20, 1000, 1000])

    assert to_first.put(TURN, json={"message": "Hello."}).status_code == 202
    with to_first.stream("GET", TURN) as response:
        seen = list(islice(events(response), 5))
    first.kill()
    with to_second.stream("GET", TURN, headers={"Last-Event-ID": seen[-1][0]}) as response:
        *rest, done = events(response)
    text = "".join(data for _, _, data in seen + rest)
    assert [number for number, _, _ in seen + rest] == [str(number) for number in range(1, 201)]
    assert (text[:5], text[-1], "ba" in text, done[1]) == ("aaaaa", "b", False, "done")
    assert to_second.put(TURN, json={"message": "Hello."}).status_code == 202
    assert to_second.put(TURN, json={"message": "Other."}).status_code == 400

    to_second.put(f"{TURN}b", json={"message": "Refund order 7."})
    with to_second.stream("GET", f"{TURN}b") as response:
        assert [data for _, _, data in events(response)] == ["refund", "tool_calls"]
    second.kill()
    [call] = (chat := to_third.get("/chats/alice").json())["pending"]
    assert (len(chat["turns"]), chat["turns"][0]["messages"][1]["content"]) == (2, text)
    for _ in range(2):
        answer = to_third.post("/chats/alice/decisions", json={call["id"]: True}).json()
        assert answer == {"text": "The money is on its way.", "pending": []}
    assert [to_third.delete(path).status_code for path in (TURN, f"{TURN}c", "/chats/b/turns/1")] == [
        204,
        404,
        404,
    ]
    third.terminate()
    assert [worker.stdout.read() for worker in (second, third)] == ["", "Refunding order 7.\n"]
