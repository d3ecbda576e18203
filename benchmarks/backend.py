"""Training through `torch.compile`, with Basalt as its backend and with its default: python -m benchmarks.backend.

Both run the same module with PyTorch's fused AdamW. The first step is timed in new processes with empty caches.
"""

import statistics
import sys

from benchmarks import startup, tables, timing
from benchmarks.workloads import AWKWARD, WORKLOADS

OURS, DEFAULT, EAGER = "torch.compile with Basalt", "torch.compile", "PyTorch"
NAMES = ("train-cnn", "train-gpt")


def steps():
    tables.header("workload", "basalt", "default", "eager", "default / basalt")
    with timing.Contest(2, None) as contest:
        for suffix, workloads in (("", WORKLOADS), (", awkward", AWKWARD)):
            for name in NAMES:
                times = timing.medians(contest.run(workloads[name], [EAGER, DEFAULT, OURS]))
                cells = [tables.duration(times[framework]) for framework in (OURS, DEFAULT, EAGER)]
                tables.row(name + suffix, *cells, tables.ratio(times[DEFAULT], times[OURS]))


def first_steps():
    tables.header("first step, from the start of Python", "basalt", "default", "default / basalt")
    for name in NAMES:
        ours = statistics.median(startup.in_new_cache(name, OURS)[0][0] for _ in range(3))
        default = startup.in_new_cache(name, DEFAULT)[0][0]
        tables.row(name, tables.duration(ours), tables.duration(default), tables.ratio(default, ours))


if __name__ == "__main__":
    for table in sys.argv[1:] or ("steps", "first_steps"):
        {"steps": steps, "first_steps": first_steps}[table]()
