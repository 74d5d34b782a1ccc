import gc
import logging
import tracemalloc

import pytest

from tests.support.driving import gather, open_tiny
from tests.support.levels import allocations, descriptors, library_threads
from tests.support.tiny import WORDS, words

pytestmark = [pytest.mark.anyio, pytest.mark.soak, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture(autouse=True)
def _no_routine_logs():
    """pytest keeps every record, which would look like a leak."""
    logging.disable(logging.INFO)
    yield
    logging.disable(logging.NOTSET)


def assert_level(before, after):
    most = {"native heap in kB": 4000, "Python allocations": 10_000}
    assert all(after[name] - before[name] < most[name] for name in before), (before, after)


async def test_memory_levels_off_over_distinct_requests(dense):
    async with open_tiny(dense, ram_cache_bytes=2_000_000) as model:
        sizes = []
        for wave in range(0, 2000, 100):
            await gather(*(model.generate(words(70, seed), max_tokens=2) for seed in range(wave, wave + 100)))
            sizes.append(allocations() if wave in (400, 1900) else None)
    assert_level(sizes[4], sizes[-1])


async def test_memory_levels_off_over_distinct_grammars(dense):
    async with open_tiny(dense, ram_cache_bytes=0) as model:
        sizes = []
        for wave in (WORDS[:100], WORDS[100:400]):
            await gather(*(model.generate("hi", choices=["yes", word]) for word in wave))
            sizes.append(allocations())
    assert_level(*sizes)


@pytest.mark.parametrize(("isolation", "times"), [("thread", 50), ("process", 6)])
async def test_opening_and_closing_leaks_no_memory_threads_or_descriptors(hybrid, tmp_path, isolation, times):
    readings = []
    for done in range(times):
        options = {
            "isolation": isolation,
            "speculation": "auto",
            "store": tmp_path / "db",
            "cache_dir": tmp_path / "kv",
        }
        async with open_tiny(hybrid, **options) as model:
            await (await model.session("alice", dedicated=True)).send("hi", max_tokens=2)
        if done in (1, times // 2, times - 1):
            readings.append((allocations(), (descriptors(), len(library_threads()))))
    early, halfway, last = readings
    assert last[1] == early[1]
    assert_level(halfway[0], last[0])


async def test_an_idle_session_holds_under_20_kilobytes(dense):
    async with open_tiny(dense) as model:
        await (await model.session("warm-up")).send("hi", max_tokens=1)
        tracemalloc.start()
        try:
            for number in range(200):
                await (await model.session(str(number))).send("hi", max_tokens=1)
            gc.collect()
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert held / 200 < 20_000
