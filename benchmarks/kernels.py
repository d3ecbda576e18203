"""Basalt against the machine and itself: the FMA peak, subnormals, and the growth of compile time."""

import itertools
import os
import statistics
import tempfile
import time
import timeit

import numpy as np

import basalt_compile as bc
from basalt_compile import nn, optim
from basalt_compile.observe.peak import fma_peak
from benchmarks import frameworks, tables
from benchmarks.workloads import WORKLOADS


def share_of_peak(threads, side=1024, turns=20):
    """The peak is the best of many runs, so it is set against the product's best; a busy host lowers the median."""
    a, b = (bc.input(name, (side, side)) for name in "ab")
    product = bc.compile([a, b], a @ b, threads=threads)
    left, right = np.random.default_rng(0).standard_normal((2, side, side), np.float32)
    out = product(left, right)
    np.testing.assert_allclose(out[:, 0], (left * right[:, 0]).sum(1), atol=1e-3)
    times, peak = [], 0
    for _ in range(turns):
        times += timeit.repeat(lambda: product(left, right, out=out), number=1, repeat=20)
        peak = max(peak, fma_peak(threads))
    best, median = (2 * side**3 / seconds / peak for seconds in (min(times), statistics.median(times)))
    return f"{best:.0%} of {peak / 1e9:.0f} GFLOP/s at best, {median:.0%} in the median call"


def late_in_training(steps=6000):
    """On one batch the gradients die away, and Adam's averages decay through the subnormal range."""
    step, (batch,) = frameworks.basalt(WORKLOADS["train-mlp"], 1), WORKLOADS["train-mlp"].batches(1)
    times = timeit.repeat(lambda: step(*batch), number=1, repeat=steps)
    early, *later = (statistics.median(times[start : start + 500]) for start in range(0, steps, 500))
    return f"first 500 steps {tables.duration(early)}, slowest later 500 {tables.duration(max(later))}"


def compile_seconds(layers):
    """Each layer has its own width, so that no two share a kernel. Any depth spans the same widths, and so methods."""
    x, widths = bc.input("x", ("batch", 16)), range(16, 97, 80 // layers)
    net = nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)))
    start = time.perf_counter()
    bc.compile([x], net(x).mean(), optimizer=optim.AdamW(net.parameters()))
    return time.perf_counter() - start


def main():
    tables.header("measure", "result")
    for threads in (1, 2):
        tables.row(f"1024³ product, {threads} thread{'s' * (threads > 1)}, of the FMA peak", share_of_peak(threads))
    tables.row("train-mlp on one batch for 6,000 steps, 1 thread", late_in_training())
    with tempfile.TemporaryDirectory() as os.environ["BASALT_CACHE_DIR"]:
        few, many = map(compile_seconds, (8, 80))
    tables.row("compiling a training step of 8 and of 80 different layers", f"{few:.1f} s and {many:.1f} s")


if __name__ == "__main__":
    main()
