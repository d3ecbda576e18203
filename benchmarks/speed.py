"""The float32 workloads: the fastest peer's median time divided by Basalt's."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import frameworks, tables, timing
from benchmarks.workloads import AWKWARD, WORKLOADS

NAMED = "Basalt, named sizes"


def draw_chart(results, path):
    """A bar for each ratio."""
    import matplotlib

    matplotlib.rcParams.update({"svg.hashsalt": "basalt", "svg.fonttype": "none"})
    from matplotlib.figure import Figure

    labels, ratios = zip(*reversed(results), strict=True)
    figure = Figure(figsize=(7.5, 5), layout="constrained")
    axes = figure.subplots()
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color="#2b6cb0")
    for label, ratio in zip(labels, ratios, strict=True):
        axes.text(max(ratio, 1) * 1.03, label, f"{ratio:.2f}×", va="center")
    axes.set(xscale="log", xlim=(min(0.9, *ratios) * 0.95, max(ratios) * 1.35))
    axes.set_xticks([1, 2, 3, 5, 10], ["1×", "2×", "3×", "5×", "10×"])
    axes.minorticks_off()
    axes.axvline(1, color="grey")
    axes.set_xlabel("speed against the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads; all by default")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--awkward", action="store_true", help="use sizes that no tile divides")
    parser.add_argument("--batch", type=int, help="use this batch size, in the workloads that have another")
    parser.add_argument("--length", type=int, help="use one sequence of so many tokens, in the workloads that read any")
    parser.add_argument("--chart", type=Path, help="write an SVG here")
    arguments = parser.parse_args()
    workloads = {name: each for name, each in (AWKWARD if arguments.awkward else WORKLOADS).items() if not each.int8}
    if size := arguments.batch:
        workloads = {name: each.with_batch(size) for name, each in workloads.items() if each.feeds[0].shape[0] != size}
    if length := arguments.length:
        workloads = {name: each.with_length(length) for name, each in workloads.items() if each.reads_tokens}
    tables.header("workload", "Basalt", "with named sizes", "peers, fastest first", "ratio")
    start, results = timing.cpu_ticks(), []
    with tempfile.TemporaryDirectory() as folder, timing.Contest(arguments.threads, Path(folder)) as contest:
        for workload in map(workloads.__getitem__, arguments.names or workloads):
            turns = contest.run(workload, [*frameworks.peers(workload), "Basalt", *[NAMED] * workload.has_named_form])
            named = f"{timing.excess(turns.pop(NAMED), turns['Basalt']):+.0%}" if NAMED in turns else ""
            times = timing.medians(turns)
            ours, peers = times.pop("Basalt"), sorted(times, key=times.get)
            listed = ", ".join(f"{peer} {tables.duration(times[peer])}" for peer in peers)
            tables.row(workload.name, tables.duration(ours), named, listed, tables.ratio(times[peers[0]], ours))
            results.append((f"{workload.name} (vs {peers[0]})", times[peers[0]] / ours))
    stolen, total = timing.cpu_ticks() - start
    print(f"\nThe host withheld {stolen / total:.1%} of the CPUs' time during this run.")
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
