"""The way to the first training step, and the memory that training takes. Each figure is from a new process."""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import frameworks, tables
from benchmarks.workloads import WORKLOADS

REPEATS = 5  # of Basalt and JAX, which are near enough for one run's noise to decide
# What counts as importing each. Basalt and PyTorch would load these parts only when they are used.
MODULES = {
    "Basalt": ["basalt_compile.optim", "basalt_compile.codegen.module"],
    "JAX": ["jax"],
    "PyTorch": ["torch._dynamo"],
}


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def train(framework, name):
    for module in MODULES.get(framework, ["torch"]):
        importlib.import_module(module)
    batches, imported, resident = WORKLOADS[name].batches(), time.time(), megabytes("VmRSS")
    step = frameworks.prepare(framework, WORKLOADS[name], 2, None)
    step(*batches[0])
    stepped = time.time()
    for batch in batches:
        step(*batch)
    print(json.dumps({"imported": imported, "stepped": stepped, "grown": megabytes("VmHWM") - resident}))


def measure(framework, name, cache):
    """Seconds to the first step from the start and from the end of imports, and megabytes taken since imports."""
    environment = {**os.environ, "BASALT_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
    start, command = time.time(), [sys.executable, "-m", __spec__.name, framework, name]
    found = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    return found["stepped"] - start, found["stepped"] - found["imported"], found["grown"]


def in_new_cache(name, *order):
    with tempfile.TemporaryDirectory() as cache:
        return [measure(framework, name, cache) for framework in order]


def main():
    tables.header(
        "workload",
        *("first step: Basalt", "JAX", "torch.compile"),
        "Basalt after imports: empty cache, warm cache",
        "peak memory over imports: Basalt, PyTorch",
    )
    for name in (name for name, workload in WORKLOADS.items() if workload.loss):
        cold, warm, jax = np.median([in_new_cache(name, "Basalt", "Basalt", "JAX") for _ in range(REPEATS)], axis=0)
        compiled, eager = in_new_cache(name, "torch.compile", "PyTorch")
        tables.row(
            name,
            f"{cold[0]:.1f} s",
            f"{jax[0]:.1f} s: {tables.ratio(jax[0], cold[0])}",
            f"{compiled[0]:.1f} s: {tables.ratio(compiled[0], cold[0])}",
            f"{cold[1]:.2f} s, {warm[1]:.2f} s",
            f"{cold[2]:.0f} MB, {eager[2]:.0f} MB",
        )


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
