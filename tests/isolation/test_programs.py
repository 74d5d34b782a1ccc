"""Whole programs, with no `__main__` guard, and how they end."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager

import pytest

HEADER = """
import anyio, asyncio, os, sys, threading
from llama_actors import *
PATH, ISOLATION = sys.argv[1:]
"""
isolations = pytest.mark.parametrize("isolation", ["thread", "process"])


@contextmanager
def program(tmp_path, source, path, isolation):
    (script := tmp_path / "program.py").write_text(HEADER + textwrap.dedent(source))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, script, path, isolation], text=True, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until_gone(pid):
    for _ in range(3000):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
        if not state or state.startswith("Z"):
            return True
        time.sleep(0.01)
    return False


@isolations
@pytest.mark.parametrize(
    ("phase", "backend"), [("load", "asyncio"), ("prefill", "trio"), ("decode", "asyncio")]
)
def test_ctrl_c_is_a_bare_keyboard_interrupt_and_a_quiet_exit(tmp_path, smollm, isolation, phase, backend):
    source = f"""
        def reached(name):
            if name == {phase!r}:
                print(flush=True)

        async def main():
            async with open_model(PATH, isolation=ISOLATION, progress=lambda _: reached("load")) as model:
                async with model.stream_complete("1 2 3 " * {1200 if phase == "prefill" else 2}) as stream:
                    await anyio.sleep(0.1)
                    reached("prefill")
                    async for _ in stream:
                        reached("decode")
                await anyio.sleep_forever()

        try:
            anyio.run(main, backend={backend!r})
        except KeyboardInterrupt:
            sys.exit(42)
    """
    with program(tmp_path, source, smollm, isolation) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        assert (process.communicate(timeout=20)[1], process.returncode) == ("", 42)


@isolations
@pytest.mark.parametrize("leave", ["sys.exit(0)", "return"])
def test_exiting_mid_stream_without_closing_is_quiet(tmp_path, dense, isolation, leave):
    source = f"""
        async def main():
            global opening
            opening = open_model(PATH, isolation=ISOLATION, threads=1)
            model = await opening.__aenter__()
            print(model.stats().pid)
            async for _ in model.stream("hello"):
                {leave}

        asyncio.run(main())
    """
    with program(tmp_path, source, dense, isolation) as process:
        pid, errors = process.communicate(timeout=20)
    assert (errors, process.returncode) == ("", 0)
    assert wait_until_gone(int(pid))


@isolations
def test_exiting_while_a_daemon_threads_loop_still_streams_is_quiet(tmp_path, dense, isolation):
    source = """
        streaming = threading.Event()

        async def main():
            async with open_model(PATH, isolation=ISOLATION, threads=1) as model:
                async for _ in model.stream("hello"):
                    streaming.set()

        threading.Thread(target=anyio.run, args=[main], daemon=True).start()
        streaming.wait()
    """
    with program(tmp_path, source, dense, isolation) as process:
        assert (process.communicate(timeout=20)[1], process.returncode) == ("", 0)


def test_the_worker_leaves_with_a_killed_parent_and_ignores_the_terminals_ctrl_c(tmp_path, dense):
    source = """
        import signal

        async def main():
            signal.signal(signal.SIGINT, lambda *_: None)
            async with open_model(PATH, isolation=ISOLATION, threads=1) as model:
                os.killpg(0, signal.SIGINT)
                await model.generate("hello", max_tokens=50)
                print(model.stats().restarts, model.stats().pid, flush=True)
                await anyio.sleep_forever()

        anyio.run(main)
    """
    with program(tmp_path, source, dense, "process") as process:
        restarts, worker = map(int, process.stdout.readline().split())
    assert restarts == 0
    assert wait_until_gone(worker)


@isolations
def test_a_handle_used_after_a_fork_fails_at_once_and_the_parent_goes_on(tmp_path, dense, isolation):
    source = """
        async def main():
            async with open_model(PATH, isolation=ISOLATION, threads=1) as model:
                chat = await model.session("alice")
                if os.fork() == 0:
                    for call in (model.generate("hi"), chat.send("hi"), model.session("bob")):
                        try:
                            call.send(None)
                        except RuntimeError as error:
                            print("fork" in str(error), flush=True)
                    os._exit(0)
                os.wait()
                print((await chat.send("hi", max_tokens=2)).finish_reason)

        anyio.run(main)
    """
    with program(tmp_path, source, dense, isolation) as process:
        assert process.communicate(timeout=20)[0].split() == ["True"] * 3 + ["length"]
