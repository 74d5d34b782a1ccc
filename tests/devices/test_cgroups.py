"""Default sizes follow the tightest limit among the process's cgroups, laid out as the kernel does it."""

import os

import proclimits
import pytest
from proclimits import _cgroup

from llama_actors.llama import hardware

V1 = {"cpu,cpuacct": "cgroup cgroup rw,cpu,cpuacct", "memory": "cgroup cgroup rw,memory"}


def files_of_level(version, limited):
    if version == 1:
        return {
            "cpu,cpuacct/{}/cpu.cfs_quota_us": 250_000 if limited else -1,
            "cpu,cpuacct/{}/cpu.cfs_period_us": 100_000,
            "cpu,cpuacct/{}/cpuacct.usage": 1,
            "memory/{}/memory.limit_in_bytes": 1 << 28 if limited else 9223372036854771712,
            "memory/{}/memory.usage_in_bytes": 4096,
            "memory/{}/memory.stat": "total_inactive_file 0",
        }
    return {
        "unified/{}/cgroup.controllers": "cpu memory",
        "unified/{}/cpu.max": "250000 100000" if limited else "max 100000",
        "unified/{}/cpu.stat": "usage_usec 1",
        "unified/{}/memory.max": 1 << 28 if limited else "max",
        "unified/{}/memory.current": 4096,
        "unified/{}/memory.stat": "inactive_file 0",
    }


@pytest.fixture
def sixteen_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(10_000, 10_016))
    for name in ("_PROC_SELF_CGROUP", "_PROC_SELF_MOUNTINFO", "_SYS_CPU_ONLINE"):
        monkeypatch.setattr(_cgroup, name, tmp_path / name)
    _cgroup._SYS_CPU_ONLINE.write_text("0-15\n")
    proclimits.clear_cache()
    yield
    proclimits.clear_cache()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("limited", [".", "pod", "pod/container", None])
def test_a_limit_at_any_level_is_honoured(tmp_path, sixteen_cores, version, limited):
    mounts = V1 if version == 1 else {"unified": "cgroup2 cgroup2 rw"}
    _cgroup._PROC_SELF_MOUNTINFO.write_text(
        "".join(f"37 36 0:33 / {tmp_path / name} rw,relatime - {kind}\n" for name, kind in mounts.items())
    )
    groups = ["4:memory", "2:cpu,cpuacct"] if version == 1 else ["0:"]
    _cgroup._PROC_SELF_CGROUP.write_text("".join(f"{group}:/pod/container\n" for group in groups))
    for level in (".", "pod", "pod/container"):
        for name, value in files_of_level(version, level == limited).items():
            (path := tmp_path / name.format(level)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert (hardware.usable_cores(), hardware.memory_bytes()) == ((3, 1 << 28) if limited else (16, physical))
