"""The eleven workloads: the fastest peer's median time divided by Basalt's."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import frameworks, tables, timing
from benchmarks.workloads import AWKWARD, WORKLOADS

NAMED = "Basalt, named sizes"


def draw_chart(results, path):
    """Bars for the ratios, and ticks for the targets."""
    import matplotlib

    matplotlib.rcParams.update({"svg.hashsalt": "basalt", "svg.fonttype": "none"})
    from matplotlib.figure import Figure

    labels, ratios, targets = zip(*reversed(results), strict=True)
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b6cb0" if ratio >= target else "#c05621" for ratio, target in zip(ratios, targets, strict=True)]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.scatter(targets, labels, marker="|", s=220, color="black", label="target (orange bars miss it)", zorder=3)
    for label, ratio, target in zip(labels, ratios, targets, strict=True):
        axes.text(max(ratio, target) * 1.03, label, f"{ratio:.2f}×", va="center")
    axes.set(xscale="log", xlim=(min(0.9, *ratios) * 0.95, max(ratios + targets) * 1.35))
    axes.set_xticks([1, 2, 3, 5, 10], ["1×", "2×", "3×", "5×", "10×"])
    axes.minorticks_off()
    axes.axvline(1, color="grey")
    axes.set_xlabel("speed against the fastest peer")
    axes.legend(loc="upper right", frameon=False)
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
    workloads, results = AWKWARD if arguments.awkward else WORKLOADS, []
    if size := arguments.batch:
        workloads = {name: each.with_batch(size) for name, each in workloads.items() if each.feeds[0].shape[0] != size}
    if length := arguments.length:
        workloads = {name: each.with_length(length) for name, each in workloads.items() if each.reads_tokens}
    tables.header("workload", "Basalt", "with named sizes", "peers, fastest first", "ratio", "target")
    start = timing.cpu_ticks()
    with tempfile.TemporaryDirectory() as folder, timing.Contest(arguments.threads, Path(folder)) as contest:
        for workload in map(workloads.__getitem__, arguments.names or workloads):
            turns = contest.run(workload, [*frameworks.peers(workload), "Basalt", NAMED])
            named, times = timing.excess(turns.pop(NAMED), turns["Basalt"]), timing.medians(turns)
            ours = times.pop("Basalt")
            peers = sorted(times, key=times.get)
            ratio, target = times[peers[0]] / ours, workload.target if arguments.threads == 2 else 1
            listed = ", ".join(f"{peer} {tables.duration(times[peer])}" for peer in peers)
            cells = tables.duration(ours), f"{named:+.0%}", listed, tables.verdict(ratio, target)
            tables.row(workload.name, *cells, f"{target}×")
            results.append((f"{workload.name} (vs {peers[0]})", ratio, target))
    stolen, total = timing.cpu_ticks() - start
    print(f"\nThe host withheld {stolen / total:.1%} of the CPUs' time during this run.")
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
