"""The int8 workloads. Every framework runs the same file, and is measured against the float32 model's answers."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import frameworks, tables, timing
from benchmarks.workloads import AWKWARD, WORKLOADS

REFERENCE = "ONNX Runtime"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads; all by default")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--awkward", action="store_true", help="use sizes that no tile divides")
    arguments = parser.parse_args()
    workloads = {name: each for name, each in (AWKWARD if arguments.awkward else WORKLOADS).items() if each.int8}
    tables.header("workload", "Basalt", "peers, fastest first", "ratio", f"error against float32, over {REFERENCE}'s")
    with tempfile.TemporaryDirectory() as folder, timing.Contest(arguments.threads, Path(folder)) as contest:
        for workload in map(workloads.__getitem__, arguments.names or workloads):
            exact = contest.answers(workload.in_float32(), [REFERENCE])[REFERENCE]
            answers = contest.answers(workload, [*frameworks.peers(workload), "Basalt"])
            error = np.linalg.norm(answers["Basalt"] - exact) / np.linalg.norm(answers[REFERENCE] - exact)
            times = timing.medians(contest.turns(answers))
            ours, peers = times.pop("Basalt"), sorted(times, key=times.get)
            listed = ", ".join(f"{peer} {tables.duration(times[peer])}" for peer in peers)
            tables.row(
                workload.name, tables.duration(ours), listed, tables.ratio(times[peers[0]], ours), f"{error:.2f}"
            )


if __name__ == "__main__":
    main()
