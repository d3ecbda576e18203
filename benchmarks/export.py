"""Exports: their speed on one thread, their workspace, and what it takes to make a large one."""

import ctypes
import functools
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from basalt_compile.exporting import bundle
from basalt_compile.frontend.exporting import sources
from basalt_compile.native.toolchain import toolchain
from basalt_compile.schedule.memory import aligned
from benchmarks import frameworks, startup, tables, timing
from benchmarks.workloads import WORKLOADS

WITH_PEER = ("run-tower", "run-dscnn", "run-mobilenet")
LARGE = "run-resnet18"
TUNED = ("-O3", "-march=native")


def library(source, *flags):
    path = source.with_suffix(".so")
    subprocess.run(["cc", *flags, "-shared", "-fPIC", source, "-lm", "-o", path], check=True)
    return ctypes.CDLL(str(path))


def block(size):
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


def caller(c_function, leading, inputs, like):
    """A call through ctypes, with its addresses found once. It holds its arrays, so they stay alive."""
    arrays = [*leading, *inputs, np.empty_like(like)]
    addresses = [ctypes.c_void_p(array.ctypes.data) for array in arrays]

    def call():
        c_function(*addresses)
        return arrays[-1]

    return call


def macro(folder, name):
    return int(re.search(rf"#define MODEL_{name} (\d+)", (folder / "model.h").read_text())[1])


def exported(function, folder, target, flags, inputs, like):
    built = library(function.export(folder, name="model", target=target) / "model.c", *flags)
    weights, file = block(macro(folder, "WEIGHTS_BYTES")), folder / "model_weights.bin"
    content = file.read_bytes() if file.exists() else (ctypes.c_uint8 * weights.size).in_dll(built, "model_weights")
    weights[:] = np.frombuffer(content, np.uint8)
    return caller(built.model_run, [weights, block(0), block(macro(folder, "WORKSPACE_BYTES"))], inputs, like)


def peer(workload, folder, inputs, like):
    generator, source = Path(sys.executable).with_name("emx-onnx-cgen"), folder / "peer.c"
    command = [generator if generator.exists() else generator.name, "compile", "--model-name", "peer"]
    subprocess.run([*command, frameworks.onnx_file(workload, folder), source], check=True, stdout=subprocess.DEVNULL)
    built = library(source, *TUNED)
    built.peer_load.restype = ctypes.c_bool
    assert built.peer_load(os.fsencode(folder / "peer.bin"))
    return caller(built.peer, [], inputs, like)


def medians(calls):
    """The median seconds of each call, taking turns. All must give the first one's answer."""
    expected = next(iter(calls.values()))()
    for name, call in calls.items():
        error = np.abs(call() - expected).max() / np.abs(expected).max()
        assert error < timing.ANSWER_TOLERANCE, f"{name} is off by {error:.1e}"
    turns = {name: functools.partial(timing.take_turn, call, [()]) for name, call in calls.items()}
    return timing.medians(timing.in_turns(turns))


def most_alive(function):
    """The largest sum of temporaries that are alive in one phase of a native export for one thread."""
    (entry,) = bundle.plan(sources({"run": function}), "model", "native", 1, None).entries
    temporaries = entry.routine.schedule.memory.below
    return max(
        sum(aligned(other.bytes) for other in temporaries if other.first <= each.first <= other.last)
        for each in temporaries
    )


def measure(workload, folder):
    function, inputs = frameworks.basalt(workload, 1), workload.batches(1)[0]
    like, flags = function(*inputs), ("-O2", *toolchain().native_target.flags)
    calls = {"compile": lambda: function(*inputs)}
    calls["native"] = exported(function, folder / "native", "native", flags, inputs, like)
    if workload.name in WITH_PEER:
        calls["portable"] = exported(function, folder / "portable", "portable", TUNED, inputs, like)
        calls["peer"] = peer(workload, folder, inputs, like)
    seconds = medians(calls)
    cells = ["", ""]
    if "peer" in seconds:
        ratio = tables.ratio(seconds["peer"], seconds["portable"])
        cells = [tables.duration(seconds["peer"]), f"{tables.duration(seconds['portable'])}: {ratio}"]
    workspace = macro(folder / "native", "WORKSPACE_BYTES")
    excess = workspace / most_alive(function) - 1
    tables.row(
        workload.name,
        tables.duration(seconds["compile"]),
        f"{tables.duration(seconds['native'])}: {tables.ratio(seconds['compile'], seconds['native'])}",
        *cells,
        f"{workspace:,} bytes: {excess:+.1%}",
    )


def export_and_build(folder):
    """Run in a new process on an empty cache. Prints the peak bytes of this process and of the compiler."""
    frameworks.basalt(WORKLOADS[LARGE], 1).export(folder, name="model")
    subprocess.run(["cc", "-O2", "model.c", "model_test.c", "-lm"], cwd=folder, check=True)
    own = startup.megabytes("VmHWM") * 1024
    print(json.dumps(1024 * max(int(own), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)))


def large(folder):
    start, environment = time.perf_counter(), {**os.environ, "BASALT_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, "-m", __spec__.name, folder]
    peak = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    seconds = time.perf_counter() - start
    subprocess.run([folder / "a.out"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    print(f"\nFrom an empty cache, {LARGE} compiles, exports as portable and builds with `cc -O2` in {seconds:.1f} s,")
    print(f"and no process takes more than {peak / 1e6:.0f} MB.")


def main():
    tables.header(
        *("workload", "`compile`", "`native` export", "emx-onnx-cgen", "`portable` export"),
        "workspace, and its excess over the most that is alive at once",
    )
    for workload in WORKLOADS.values():
        if workload.model and not workload.loss and not workload.int8:
            with tempfile.TemporaryDirectory() as folder:
                measure(workload, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        large(Path(folder))


if __name__ == "__main__":
    export_and_build(Path(sys.argv[1])) if sys.argv[1:] else main()
