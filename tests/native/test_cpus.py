import os

import pytest

from basalt_compile.native import cpus
from basalt_compile.native.context import resolve_threads


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/pod/a:b", {"pod/a:b/cpu.max": "500000 100000", "pod/cpu.max": "150000 50000"}, 3),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/id", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("2:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
        (None, {}, 8),
    ],
)
def test_the_default_threads_keep_within_a_containers_quota(tmp_path, monkeypatch, membership, files, threads):
    for name, text in {**files, **({"membership": membership} if membership else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cpus, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cpus, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8), raising=False)
    monkeypatch.delenv("BASALT_NUM_THREADS", raising=False)
    assert resolve_threads(0) == threads
