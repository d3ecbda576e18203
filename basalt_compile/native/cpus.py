"""How many CPUs this process may use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _quotas() -> Iterator[float]:
    """The CPU limits of this process's control groups and of their parents, in versions 1 and 2.

    A container may see its own group at the root of the mount, so a folder that is missing is passed over.
    """
    lines: list[str] = []
    with contextlib.suppress(OSError):
        lines = MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = PurePosixPath(path.lstrip("/"))
        for folder in (CGROUPS / ("cpu" if controllers else "") / each for each in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # no limit is "max", or -1
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0 and period > 0:
                    yield quota / period


def usable_cpus() -> int:
    """Those that it may run on, but no more than a container's quota pays for: further threads would be throttled."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min([allowed, *_quotas()]))
