"""The wasm target under Wasmtime, against portable code that is built in the same way, and against this CPU's own."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import wasmtime

from basalt_compile.targets import WASM
from benchmarks import export, frameworks, tables, timing
from benchmarks.workloads import WORKLOADS

NAMES = ("run-tower", "run-dscnn", "int8-dscnn")
LINKED = ("-mexec-model=reactor", "-Wl,--export=model_run,--export=malloc,--export-if-defined=model_weights")


def in_wasmtime(folder, inputs, like):
    """A call of an export whose inputs are in place, and its output."""
    subprocess.run([*WASM.compiler, *WASM.flags, "-O2", *LINKED, "model.c", "-o", "model.wasm"], cwd=folder, check=True)
    store = wasmtime.Store()
    c = wasmtime.Instance(store, wasmtime.Module.from_file(store.engine, folder / "model.wasm"), []).exports(store)

    def placed(content):
        c["memory"].write(store, content, address := c["malloc"](store, len(content) + 64) + 63 & -64)
        return address

    file = folder / "model_weights.bin"
    weights = placed(file.read_bytes()) if file.exists() else c["model_weights"].value(store)
    blocks = [bytes(export.macro(folder, "WORKSPACE_BYTES")), *(x.tobytes() for x in (*inputs, np.zeros_like(like)))]
    addresses = [weights, 0, *map(placed, blocks)]
    assert c["model_run"](store, *addresses) == 0
    output = np.frombuffer(c["memory"].read(store, addresses[-1], addresses[-1] + like.nbytes), like.dtype)
    return (lambda: c["model_run"](store, *addresses)), output.reshape(like.shape)


def measure(workload, folder):
    function, inputs = frameworks.basalt(workload, 1, folder=folder), workload.batches(1)[0]
    expected, calls = function(*inputs), {"native": lambda: function(*inputs)}
    for target in ("portable", "wasm"):
        calls[target], found = in_wasmtime(
            function.export(folder / target, name="model", target=target), inputs, expected
        )
        allowed = 0.05 if workload.int8 else timing.ANSWER_TOLERANCE  # a code that rounds the other way is magnified
        assert np.abs(found - expected).max() <= allowed * np.abs(expected).max(), f"{target} is wrong"
    times = timing.medians(timing.in_turns({x: lambda x=x: timing.take_turn(calls[x], [()]) for x in calls}))
    tables.row(workload.name, *map(tables.duration, times.values()), tables.ratio(times["portable"], times["wasm"]))


def main():
    tables.header("workload", "`compile`, on this CPU", "`portable`, built for WebAssembly", "`wasm`", "ratio")
    for name in NAMES:
        with tempfile.TemporaryDirectory() as folder:
            measure(WORKLOADS[name], Path(folder))


if __name__ == "__main__":
    main()
