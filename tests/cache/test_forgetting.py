"""What a session no longer holds is left in no tier, even after the engine has closed."""

import os
from queue import SimpleQueue

import pytest

from llama_actors.engine.cache import disk
from llama_actors.engine.cache.disk import SnapshotFolder, erase_snapshots, read_header
from llama_actors.engine.cache.index import Segment, Snapshot, pack
from llama_actors.engine.host import ModelHost
from llama_actors.engine.protocol import (
    Close,
    Closed,
    ContextSettings,
    Forget,
    Open,
    Opened,
    Report,
    Sampling,
    Submit,
    WeightsSettings,
)
from llama_actors.llama.backend import LlamaWeights
from tests.support.bench import Bench
from tests.support.driving import before

KEPT, SECRET = list(range(10, 90)), [200] * 30


class Host:
    """A real host with one slot, driven by its commands."""

    def __init__(self, kind, folder):
        mtp = kind.speculation != "off"
        settings = WeightsSettings(
            parts=(os.fsencode(kind.path),), cache_dir=os.fsencode(folder), drafting="mtp" if mtp else "off"
        )
        self._events = SimpleQueue()
        self._host = ModelHost(LlamaWeights(settings), settings, self._events.put)
        self.send = self._host.handle
        self.send(
            Open(
                0, ContextSettings(slots=1, idle_slots=0, context_size=1024, threads=1, draft_tokens=3 * mtp)
            )
        )

    def wait(self, kind, condition=lambda event: True):
        while not (isinstance(event := self._events.get(timeout=60), kind) and condition(event)):
            pass
        return event

    def submit(self, prompt, owner, max_tokens=1):
        """Return how many tokens were cached, as soon as the job has sampled."""
        sampling = Sampling(logit_bias=((2, -1e9),))
        self.send(Submit(0, 0, prompt, max_tokens, sampling, owner=owner, boundaries=(60,)))
        started = self.wait(Report, lambda report: report.started).started
        self.wait(Report, lambda report: report.outputs)
        return started[0][1]

    def close(self):
        self._host.stop()
        self._host.join()


def saved_tokens(folder):
    saved = []
    for path in folder.iterdir():
        with path.open("rb") as file:
            saved.append(read_header(file).tokens.tolist())
    return saved


@pytest.mark.parametrize("keep", [[], KEPT], ids=["deleted", "rewound"])
@pytest.mark.parametrize("place", ["idle slot", "busy slot", "ram", "disk"])
def test_only_what_is_kept_reaches_the_disk(kind, tmp_path, place, keep):
    host = Host(kind, tmp_path)
    host.submit(KEPT + SECRET, "alice", max_tokens=900 if place == "busy slot" else 1)
    if place == "ram":
        host.submit([5, 6], None)
    elif place == "disk":
        host.close()
        host = Host(kind, tmp_path)
        host.wait(Opened)
    host.send(Forget(0, "alice", keep))
    host.close()
    expected = [KEPT if kind.rewindable else KEPT[:60]] if keep and place.endswith("slot") else []
    emptied_by_the_stop = place == "busy slot" and not kind.rewindable  # If that came inside a step.
    assert saved_tokens(tmp_path) in ([expected, []] if emptied_by_the_stop else [expected])


def test_what_is_kept_is_reused(kind, tmp_path):
    host = Host(kind, tmp_path)
    host.submit(KEPT + SECRET, "alice")
    host.send(Forget(0, "alice", KEPT))
    cached = host.submit(KEPT + SECRET, "alice")
    host.close()
    assert cached == (80 if kind.rewindable else 60)


@pytest.mark.parametrize("moment", ["while it saves", "after it has closed"])
def test_an_engine_that_closes_still_forgets(kind, tmp_path, moment):
    host = Host(kind, tmp_path)
    host.submit(KEPT + SECRET, "alice")
    with before("save", lambda *_: moment == "while it saves" and host.send(Forget(0, "alice"))):
        host.send(Close(0))
        host.wait(Closed)
    if moment == "after it has closed":
        host.send(Forget(0, "alice"))
    host.close()
    assert saved_tokens(tmp_path) == []


def test_a_job_that_was_still_waiting_runs_and_leaves_nothing():
    bench = Bench(ram_cache_bytes=10**6)
    bench.submit(0, KEPT + SECRET, owner="alice")
    bench.engine.handle([Forget(0, "alice", KEPT)])
    bench.finish()
    assert (bench.text(0), bench.backend.tokens) == ("aaaa", [KEPT, []])


def test_a_failed_engine_sends_its_traceback(kind, tmp_path):
    host = Host(kind, tmp_path)
    with before("run", lambda *_: 1 / 0):
        host.send(Submit(0, 0, KEPT, 1))
        closed = host.wait(Closed)
    host.close()
    assert closed.error.startswith("ZeroDivisionError")
    assert "in step" in closed.traceback


def write(folder, owner, fingerprint="model"):
    earlier = set(folder.iterdir())
    header = disk.Header.of(fingerprint.encode().hex().ljust(64, "0"), snapshot := snapshot_of(owner))
    path = folder / f"{header.key[:16]}-{len(earlier):016}.kv"  # As version 0.1 named it.
    path.write_bytes(b"".join(disk.encode(header, snapshot)))
    return path


def snapshot_of(owner):
    return Snapshot("", owner, pack([ord(owner[0])]), [Segment(0, 1, b"state")], {})


def test_erasing_takes_old_and_unfinished_files_of_any_model_and_then_reads_no_more(tmp_path, monkeypatch):
    folder = SnapshotFolder(tmp_path, 1 << 20, print)
    folder.open()
    for owner in ("alice", "carol"):
        folder.put("model", snapshot_of(owner))
    folder.close()
    write(tmp_path, "alice", "other")
    write(tmp_path, "bob")
    (unfinished := write(tmp_path, "alice")).rename(unfinished.with_suffix(".part"))

    erase_snapshots(tmp_path, "alice")
    assert sorted(saved_tokens(tmp_path)) == [[ord("b")], [ord("c")]]
    monkeypatch.setattr(disk, "read_header", None)
    erase_snapshots(tmp_path, "bob")
    assert saved_tokens(tmp_path) == [[ord("c")]]


def test_erasing_makes_no_folder(dense, tmp_path):
    for missing in (tmp_path / "absent", dense / "inside a file"):
        erase_snapshots(missing, "alice")
        assert not missing.exists()
