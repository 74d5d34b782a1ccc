"""What a context takes of the machine."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.native.test_context import make_context

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="both rest on what only Linux does")

CSRC = Path(__file__).parents[2] / "csrc"
PEAK_GROWTH = """
import sys
from llama_actors import _native
model, parameters = _native.Model(sys.argv[1].encode()), _native.ContextParameters()
parameters.cache_size = 32768
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
before = peak()
context = _native.Context(model, parameters)
context.run([(0, range(100), 0)])
print(peak() - before - model.size_bytes, len(context.save(0)) // 100 * parameters.cache_size)
"""
SHARING = """
#include <cstdio>
#include <cstdlib>
#include "core/core_share.hpp"
// A rival leaves after ten periods. Its cores then stay idle, or go to a job of low priority.
int main(int, char** arguments) {
    const int cores = std::atoi(arguments[1]), stay_idle = std::atoi(arguments[2]);
    llama_actors::ThreadLimit limits[2];
    for (int period = 0; period < 80; ++period) {
        const int threads[] = {limits[0].threads(cores), period < 10 ? limits[1].threads(cores) : 0};
        const double total = threads[0] + threads[1], excess = std::max(total - cores, 0.0);
        const double idle = stay_idle * std::max(cores - total, 0.0);
        for (int i : {0, 1}) limits[i].adapt({cores, idle, excess * threads[i] / total}, cores);
        std::printf("%d ", limits[0].threads(cores));
    }
}
"""


def test_a_kv_cache_takes_memory_only_as_it_fills(smollm):
    printed = subprocess.check_output([sys.executable, "-c", PEAK_GROWTH, smollm], text=True)
    taken, cache_bytes = map(int, printed.split())
    assert taken < cache_bytes / 10


def test_a_context_gives_up_threads_while_others_want_the_cores(dense):
    context = make_context(dense, threads=2)
    with ExitStack() as stack:
        for _ in range(2 * len(os.sched_getaffinity(0))):
            stack.callback(
                stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill
            )
        counts = []
        while 1 not in counts:
            context.rewind(0, 0)
            context.run([(0, range(50), 0)])
            counts.append(context.threads)
    assert counts[0] == 2


def test_two_processes_settle_near_half_of_the_cores_and_one_alone_gets_all_back(tmp_path):
    program = tmp_path / "sharing"
    subprocess.run(
        ["c++", "-std=c++20", f"-I{CSRC}", "-xc++", "-", "-o", program], input=SHARING, text=True, check=True
    )
    for cores in (2, 4, 7, 16, 64):
        for stay_idle, recovered in [(1, 12), (0, 70)]:
            counts = list(map(int, subprocess.check_output([program, str(cores), str(stay_idle)]).split()))
            assert all(abs(count - cores / 2) <= 0.5 for count in counts[6:10]), counts
            assert set(counts[recovered:]) == {cores}
