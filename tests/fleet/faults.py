"""Three workers race for the same turns while they are killed and frozen. Then all that they saw is checked.

A worker signals itself at a seeded point: before, inside or after a transaction, or inside a tool. On
PostgreSQL, connections are also cut at seeded commits, and the server crashes once.
"""

import argparse
import json
import math
import os
import random
import secrets
import signal
import string
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import anyio

from llama_actors import ActorStopped, Done, Message, StoreError, Tool, ToolCall, open_model
from llama_actors.sessions.ledger import OUTCOME_UNKNOWN
from llama_actors.sessions.store.database import Database
from llama_actors.testing import Script
from tests.support.postgres import Proxy, random_cuts, running_server

LEASE_SECONDS = 0.5
TALKING, APPROVING = ("talk 1", "talk 2"), "approvals"
SIGNALS = signal.SIGKILL, signal.SIGSTOP


class Worker:
    """It writes down what it sees before it acts on it, so that a kill cannot hide anything."""

    def __init__(self, store, folder, seed, faults):
        self._chance = random.Random(seed)
        self._lock = threading.Lock()
        self._countdown = self._chance.randrange(30, 1500) if faults else math.inf
        self._log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._letter = string.ascii_lowercase[seed % 26]
        self.tools = [self.pay, Tool(self.refund, needs_approval=True)]
        script = Script(self._reply, tokens_per_second=500)
        self.opening = open_model(script, store=store, cache_dir=folder, lease_seconds=LEASE_SECONDS)

    def note(self, *fields):
        os.write(self._log, json.dumps(fields).encode() + b"\n")

    def point(self, name, weight=1):
        with self._lock:
            self._countdown -= weight
            if self._countdown <= 0:
                fault, self._countdown = self._chance.choice(SIGNALS), self._chance.randrange(30, 1500)
                self.note("fault", fault.name, name)
                os.kill(os.getpid(), fault)

    def _reply(self, prompt):
        """In its own letter, so that text that was generated twice would differ."""
        last = prompt.messages[-1]
        if last.role == "user" and (tool := last.content.split()[0]) in ("pay", "refund"):
            return Message(
                "assistant", self._letter * 3, tool_calls=(ToolCall(tool, arguments={"job": last.content}),)
            )
        return self._letter * 30

    async def pay(self, job: str):
        self.note("ran", job)
        self.point("in a tool", weight=100)
        await anyio.sleep(0.01)
        return f"done {job}"

    async def refund(self, job: str):
        return await self.pay(job)

    async def take(self, chat, number):
        verb = "refund" if chat.name == APPROVING else "pay" if number % 2 else "say"
        turn = await chat.start(f"{verb} {chat.name} {number}", id=f"job {number}", tools=self.tools)
        self.note("started", chat.name, turn.id)
        position = after = self._chance.choice([0, 0, 2])
        async for event in turn.events(after):
            if isinstance(event, Done):
                self.note("acknowledged", chat.name, turn.id, event.reply.text)
            else:
                self.note("event", chat.name, turn.id, position, repr(event))
                position += 1
        if calls := event.reply.pending_calls:
            await chat.resume({calls[0].id: True}, tools=self.tools)

    async def work(self, model, name):
        while True:
            with suppress(StoreError, ActorStopped):
                chat = await model.session(name)
                # It begins with the last, whose approval may be missing.
                for number in count(max(sum(turn.id.startswith("job") for turn in chat.turns) - 1, 0)):
                    await self.take(chat, number)
                    if name in TALKING and self._chance.random() < 0.3:
                        reply = await chat.send(message := f"say {secrets.token_hex(8)}")
                        self.note("sent", name, message, reply.text)

    async def run(self):
        async def run(database, work, *arguments, **keywords):
            def with_point(transaction):
                result = work(transaction)
                self.point("inside a transaction")
                return result

            self.point("before a transaction")
            result = await really_run(database, with_point, *arguments, **keywords)
            self.point("after a transaction")
            return result

        really_run, Database.run = Database.run, run
        with suppress(StoreError):  # The server may be down, and then another worker takes this one's place.
            async with self.opening as model, anyio.create_task_group() as group:
                for name in (*TALKING, APPROVING):
                    group.start_soon(self.work, model, name)


def torment(store, folder, seed, faults, halfway):
    """Replace the workers that die, and thaw those that freeze, before or after their leases end."""

    def spawn():
        command = ["-m", __spec__.name, "--worker", store, str(folder), "--seed", str(chance.getrandbits(32))]
        return subprocess.Popen([sys.executable, *command], env=os.environ | {"TMPDIR": str(folder)})

    chance, seen, thaw_at = random.Random(seed), 0, {}
    workers = [spawn() for _ in range(3)]
    try:
        while seen < faults:
            time.sleep(0.01)
            for place, worker in enumerate(workers):
                if thaw_at.get(worker, math.inf) < time.monotonic():
                    del thaw_at[worker]
                    os.kill(worker.pid, signal.SIGCONT)
                if not (
                    change := os.waitid(
                        os.P_PID, worker.pid, os.WNOHANG | os.WSTOPPED | os.WEXITED | os.WNOWAIT
                    )
                ):
                    continue
                if change.si_code == os.CLD_STOPPED:
                    os.waitid(os.P_PID, worker.pid, os.WSTOPPED)
                    thaw_at[worker] = time.monotonic() + chance.uniform(0.1, 3) * LEASE_SECONDS
                else:
                    assert worker.wait() in (0, -signal.SIGKILL), "a worker failed by itself"
                    workers[place] = spawn()
                if change.si_status:
                    seen += 1
                    if seen == faults // 2:
                        halfway()
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


async def check(store, folder):
    """Finish what is unfinished, and hold the log to the store."""
    worker, events, turns = Worker(store, folder, seed=0, faults=False), {}, {}
    async with worker.opening as model:
        for name in (*TALKING, APPROVING):
            chat = await model.session(name)
            for identifier in await chat.unfinished_turns():
                await (await chat.turn(identifier, tools=worker.tools)).result()
            turns[name] = (await model.session(name)).turns
            for turn in turns[name]:
                events[name, turn.id] = [repr(event) async for event in (await chat.turn(turn.id)).events()][
                    :-1
                ]

    noted = defaultdict(list)
    for line in (folder / "log").read_text().splitlines():
        kind, *fields = json.loads(line)
        noted[kind].append(tuple(fields))
    stored = [(name, turn) for name in turns for turn in turns[name]]
    texts = {
        (name, key): "".join(message.content for message in turn.messages if message.role == "assistant")
        for name, turn in stored
        for key in (turn.id, turn.messages[0].content)
    }
    questions = Counter(turn.messages[0].content for _, turn in stored if turn.messages[0].role == "user")
    results = Counter(
        message.content for _, turn in stored for message in turn.messages if message.role == "tool"
    )
    unknown, runs = results.pop(OUTCOME_UNKNOWN, 0), Counter(job for (job,) in noted["ran"])

    assert [entry for entry in noted["started"] if entry not in texts] == [], "turns were lost"
    answered = noted["acknowledged"] + noted["sent"]
    assert [entry for entry in answered if texts.get(entry[:2]) != entry[2]] == [], (
        "replies were lost or changed"
    )
    assert max(questions.values()) == 1, "a turn was doubled"
    assert max(runs.values()) == 1, "a tool ran twice"
    assert results <= Counter(f"done {job}" for job in runs), "a result was doubled or made up"
    assert [entry for entry in noted["event"] if events[entry[:2]][entry[2] :][:1] != [entry[3]]] == [], (
        "events changed"
    )
    return {
        "turns": len(stored),
        "carried on by another worker": sum(len(set(texts[name, turn.id])) > 1 for name, turn in stored),
        "events read": len(noted["event"]),
        "tools run": len(runs),
        "outcomes unknown": unknown,
        **Counter(name for fault in noted["fault"] for name in fault),
    }


def drill(store, server, folder, seed, faults):
    """`server` is None for SQLite."""
    if not server:
        torment(store, folder, seed, faults, halfway=lambda: None)
        return anyio.run(check, store, folder)
    with Proxy(server, random_cuts(seed)) as proxy:
        torment(proxy.url(store), folder, seed, faults, halfway=lambda: (server.crash(), server.start()))
    return anyio.run(check, store, folder) | {"connections cut": proxy.cut_count}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", choices=["sqlite", "postgres"], action="append")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        store, folder = arguments.worker
        worker = Worker(store, Path(folder), arguments.seed, faults=True)
        return anyio.run(worker.run, backend="trio" if arguments.seed % 2 else "asyncio")
    for kind in arguments.store or ["sqlite", "postgres"]:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = stack.enter_context(running_server()) if kind == "postgres" else None
            store = server.new_database() if server else str(folder / "chats.db")
            print(kind, drill(store, server, folder, arguments.seed, arguments.faults), flush=True)
    return None


if __name__ == "__main__":
    main()
