"""What only a whole process can show: signals, forks and exits."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

_PRELUDE = """
import os, signal, sys, threading, time
from llama_actors import blocking
from llama_actors.testing import Script
"""


def run(program, *arguments):
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", _PRELUDE + program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_ctrl_c_cancels_the_request_and_leaves_the_model_usable():
    program = """
signal.signal(signal.SIGINT, signal.default_int_handler)
script = Script(["la" * 5000, "abc" + "la" * 5000, "fine"], tokens_per_second=20)
model = blocking.open_model(script, slots=1)

def until(condition):
    while not condition():
        time.sleep(0.001)

def interrupt_a_wait_once(condition):
    def wait():
        until(condition)
        until(lambda: sys._current_frames()[main].f_code is threading.Condition.wait.__code__)
        signal.pthread_kill(main, signal.SIGINT)
    main = threading.get_ident()
    threading.Thread(target=wait).start()

chat = model.session("a")
try:
    interrupt_a_wait_once(lambda: model.stats().completion_tokens)
    chat.send("one")
except KeyboardInterrupt:
    print("interrupted", chat.history)

until(lambda: not model.stats().active)
script.stall(after_tokens=10)
stream, events = chat.stream("two"), []
try:
    interrupt_a_wait_once(lambda: len(events) == 10)
    for event in stream:
        events.append(event)
except KeyboardInterrupt:
    script.resume()
    *texts, done = [*events, *stream]
    print(done.reply.finish_reason, "".join(event.text for event in texts) == done.reply.text)
print(chat.send("three").text, len(chat.history))
"""
    assert run(program) == ["interrupted []", "cancelled True", "fine 2"]


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_program_that_never_closes_exits_quietly_and_saves_its_state(dense, tmp_path, isolation):
    program = """
model = blocking.open_model(sys.argv[1], threads=1, isolation=sys.argv[2], cache_dir=sys.argv[3])
model.session("a").send("hi", max_tokens=3)
stream = model.stream("hi")
print(type(next(stream)).__name__)
"""
    assert run(program, dense, isolation, tmp_path) == ["Text"]
    assert list(tmp_path.glob("*.kv"))


def test_a_forked_child_is_refused_the_parents_model_and_can_open_its_own(dense):
    program = """
import gc, warnings
warnings.simplefilter("ignore", DeprecationWarning)
with blocking.open_model(sys.argv[1], threads=1, isolation="process") as model:
    chat = model.session("a")
    if not os.fork():
        for use in (lambda: model.generate("hi"), model.stats, lambda: chat.history):
            try:
                use()
            except RuntimeError as error:
                print("fork" in str(error))
        gc.collect()
        print(blocking.open_model(Script("child")).generate("hi").text)
        sys.exit()
    print(os.wait()[1], chat.send("hi", max_tokens=2).finish_reason, model.stats().restarts)
"""
    assert run(program, dense) == ["True", "True", "True", "child", "0 length 0"]


@pytest.mark.parametrize("patched", ["before", "after"])
def test_it_works_under_nest_asyncio_and_keeps_its_worker_threads(patched):
    program = """
import asyncio
nest_asyncio = __import__("nest_asyncio2" if sys.version_info >= (3, 14) else "nest_asyncio")
from llama_actors import ToolCall

threads = set()

def note() -> str:
    threads.add(threading.current_thread())
    return "noted"

def ask():
    with blocking.open_model(Script([ToolCall("note"), "ok"])) as model:
        print(model.session("a").send("hi", tools=[note]).text)

async def cell():
    ask()

if sys.argv[1] == "after":
    ask()
loop = asyncio.new_event_loop()
nest_asyncio.apply(loop)
loop.run_until_complete(cell())
loop.close()
time.sleep(0.2)
print(all(thread.is_alive() for thread in threads))
"""
    assert run(program, patched) == ["ok"] * (1 + (patched == "after")) + ["True"]


def test_the_manuals_example_runs():
    text = (Path(__file__).parents[2] / "docs" / "blocking.md").read_text()
    example = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
    assert run(re.sub(r'"HuggingFaceTB/.*?"', 'Script("ok")', example)) == ["ok"] * 5
