import logging
import stat
from unittest.mock import patch

import pytest

from llama_actors import LoadError
from llama_actors.engine.cache import disk
from llama_actors.engine.cache.disk import SnapshotFolder
from tests.support import tiny
from tests.support.bench import Bench
from tests.support.driving import GREEDY, assert_same, fresh, open_tiny, until
from tests.support.tiny import words

pytestmark = pytest.mark.anyio

OPTIONS = GREEDY | {"max_tokens": 12}


@pytest.fixture
def files(tmp_path):
    return {"store": tmp_path / "chats.db", "cache_dir": tmp_path / "cache"}


def snapshots(files):
    return sorted(files["cache_dir"].iterdir())


async def take_turn(opening, message, **options):
    async with opening as model:
        session = await model.session("alice", **options)
        return await session.send(message, **OPTIONS), session.history[:-1]


@pytest.mark.parametrize(
    ("isolation", "dedicated"), [("thread", False), ("thread", True), ("process", False)]
)
async def test_a_session_resumes_without_prefill(kind, files, isolation, dedicated):
    first, _ = await take_turn(kind.open(isolation=isolation, **files), words(300), dedicated=dedicated)
    (snapshot,) = snapshots(files)
    assert stat.S_IMODE(snapshot.stat().st_mode) == 0o600
    second, prompt = await take_turn(kind.open(**files), words(5, 1))
    assert second.usage.cached_tokens == first.usage.prompt_tokens + 11
    assert_same(second, await fresh(kind.path, prompt, **OPTIONS))
    assert len(snapshots(files)) == 1, "the new snapshot replaces the old"


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: flip(data, 150), lambda data: flip(data, -100)],
    ids=["empty", "truncated", "flipped in the header", "flipped in the state"],
)
async def test_a_damaged_snapshot_is_dropped_and_rebuilt(kind, files, damage, caplog):
    await take_turn(kind.open(**files), words(100))
    (snapshot,) = snapshots(files)
    snapshot.write_bytes(damage(snapshot.read_bytes()))
    with caplog.at_level(logging.WARNING):
        reply, prompt = await take_turn(kind.open(**files), words(5, 1))
    assert "snapshot dropped" in caplog.text
    assert (reply.usage.cached_tokens, snapshot.exists()) == (0, False)
    assert_same(reply, await fresh(kind.path, prompt, **OPTIONS))


async def test_another_models_snapshot_under_our_name_is_dropped(kind, files, tmp_path, caplog):
    theirs = {"cache_dir": tmp_path / "theirs"}
    await take_turn(open_tiny(tiny.write_dense(tmp_path / "other.gguf", seed=2), **theirs), words(100))
    await take_turn(kind.open(**files), words(100))
    snapshots(files)[0].write_bytes(snapshots(theirs)[0].read_bytes())
    reply, _ = await take_turn(kind.open(**files), words(5, 1))
    assert reply.usage.cached_tokens == 0
    assert "another model" in caplog.text


@pytest.mark.parametrize("change", ["weights", "kv_type", "adapter", "rope", "flash_attention", "drafter"])
async def test_state_is_not_reused_by_a_context_that_would_compute_it_differently(tmp_path, files, change):
    write = tiny.write_hybrid if change == "drafter" else tiny.write_dense
    path = write(tmp_path / "model.gguf")
    await take_turn(open_tiny(path, **files), words(100))
    options = {
        "kv_type": {"kv_type": "f16"},
        "adapter": {"adapters": [tiny.write_adapter(tmp_path / "adapter.gguf")]},
        "rope": {"rope_base": 500},
        "flash_attention": {"flash_attention": False},
        "drafter": {"speculation": "auto"},
    }.get(change, {})
    if change == "weights":
        write(path, seed=2)
    reply, _ = await take_turn(open_tiny(path, **files, **options), words(5, 1))
    assert reply.usage.cached_tokens == 0


async def test_state_is_reused_only_under_the_same_scale_of_an_adapter(dense, tmp_path, files):
    adapter, reused = tiny.write_adapter(tmp_path / "adapter.gguf"), []
    for scale in (1, 1, 0.5):
        reply, _ = await take_turn(open_tiny(dense, adapters={adapter: scale}, **files), words(100))
        reused.append(reply.usage.cached_tokens > 0)
    assert reused == [False, True, False]


async def test_budgets_hold_and_show_while_sessions_move_through_the_tiers(kind, files):
    budgets = {"ram_cache_bytes": 1_000_000, "disk_cache_bytes": 2_000_000}
    async with kind.open(slots=1, **files, **budgets) as model:
        sessions = [await model.session(f"user {number}") for number in range(20)]
        for number, session in enumerate(sessions):
            await session.send(words(250, number), **OPTIONS)
            assert all(getattr(model.stats(), tier) <= budget for tier, budget in budgets.items())
        assert (
            min(model.stats().kv_cache_bytes, model.stats().ram_cache_bytes, model.stats().disk_cache_bytes)
            > 0
        )
        recent, forgotten = [await sessions[number].send("more", **OPTIONS) for number in (-5, 0)]
        assert recent.usage.cached_tokens > 250 > 20 > forgotten.usage.cached_tokens
    assert 0 < sum(path.stat().st_size for path in snapshots(files)) <= budgets["disk_cache_bytes"]
    assert_same(recent, await fresh(kind.path, sessions[-5].history[:-1], **OPTIONS))


async def test_deleting_a_session_erases_its_snapshot_and_nothing_else(kind, files):
    await take_turn(kind.open(**files), words(100))
    (stranger := files["cache_dir"] / "notes.kv").write_text("not ours")
    async with kind.open(**files) as model:
        assert await model.delete_session("alice")
        await until(lambda: model.stats().disk_cache_bytes == 0)
    assert snapshots(files) == [stranger]


async def test_a_cache_folder_that_goes_away_is_made_again(dense, files, caplog):
    async with open_tiny(dense, slots=1, ram_cache_bytes=0, **files) as model:
        files["cache_dir"].rmdir()
        replies = [await model.generate(words(100, seed), **OPTIONS) for seed in (0, 1, 0)]
    assert_same(replies[2], replies[0])
    assert replies[2].usage.cached_tokens > 100
    assert stat.S_IMODE(files["cache_dir"].stat().st_mode) == 0o700
    assert "snapshot dropped" not in caplog.text


async def test_a_cache_folder_that_cannot_be_made_again_costs_only_speed(dense, files, caplog):
    async with open_tiny(dense, slots=1, ram_cache_bytes=0, **files) as model:
        files["cache_dir"].rmdir()
        files["cache_dir"].touch()
        replies = [await model.generate(words(100, seed), **OPTIONS) for seed in (0, 1, 0)]
    assert_same(replies[2], replies[0])
    assert "snapshot dropped" in caplog.text


async def test_a_cache_folder_that_cannot_be_made_is_refused_at_open(dense):
    with pytest.raises(LoadError, match="cache_dir"):
        async with open_tiny(dense, cache_dir=dense / "inside a file"):
            pass


async def test_a_default_cache_folder_that_cannot_be_made_costs_a_warning(dense, files, monkeypatch, caplog):
    monkeypatch.delenv("LLAMA_ACTORS_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(dense / "inside a file"))
    async with open_tiny(dense, store=files["store"], slots=1, ram_cache_bytes=0) as model:
        for name, dedicated in [("alice", False), ("bob", False), ("carol", True)]:
            await (await model.session(name, dedicated=dedicated)).send("Hello", **OPTIONS)
        assert await model.delete_session("alice")
        assert model.stats().disk_cache_bytes == 0
    (warning,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "disk cache turned off" in warning.getMessage()


async def test_models_that_share_a_folder_share_its_budget_and_its_deletions(dense, files):
    options = files | {"disk_cache_bytes": 1_000_000}
    async with open_tiny(dense, **options) as early:
        await take_turn(open_tiny(dense, **options), words(100))
        await early.delete_session("alice")
        await until(lambda: not snapshots(files))
        async with open_tiny(dense, **options) as late:
            for seed in range(8):
                await (early, late)[seed % 2].generate(words(200, seed), max_tokens=1)
    assert 500_000 < sum(path.stat().st_size for path in snapshots(files)) <= 1_000_000


async def test_a_sessions_older_snapshot_from_another_process_does_not_replace_its_newer(dense, files):
    async with open_tiny(dense, **files) as late:
        await take_turn(open_tiny(dense, **files), words(100))
        second = await (await late.session("alice")).send(words(200, 1), **OPTIONS)
    third, _ = await take_turn(open_tiny(dense, **files), words(5, 2))
    assert third.usage.cached_tokens == second.usage.prompt_tokens + 11


def test_forgetting_many_sessions_takes_few_scans(tmp_path, monkeypatch):
    folder, scans = SnapshotFolder(tmp_path, 1 << 20, print), []
    monkeypatch.setattr(folder._io, "add", scans.append)
    for owner in range(100):
        folder.forget(str(owner))
    assert len(scans) == 1
    scans[0]()
    folder.forget("later")
    assert len(scans) == 2


def test_closing_writes_the_latest_sessions_that_fit_and_no_others(tmp_path):
    folder = SnapshotFolder(tmp_path, 30_000, lambda line: None)
    folder.open()
    bench = Bench(slots=1, idle_slots=1, ram_cache_bytes=10**6, folder=folder)
    for request, owner in enumerate("abcdefgh"):
        bench.submit(request, [99] * 1400 + [ord(owner)] * 10, max_tokens=1, owner=owner)
        bench.finish()
    written = []
    with patch.object(disk, "encode", lambda header, snapshot: written.append(header.owner) or []):
        bench.cache.save_to_disk()
        folder.close()
    assert written == ["h", "g", "f"]
