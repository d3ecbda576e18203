"""From `import` to the first answer of an ONNX file, and the memory that it takes. Each figure is from a new process.

Name ONNX files, each with its inputs in a `.npz` beside it, to measure those instead.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from benchmarks import startup, tables

REPEATS = 5
CHILD = "--answer"


def basalt(path, feeds):
    import basalt_compile as bc

    return bc.compile(bc.from_onnx(path), threads=2)(*feeds)


def onnx_runtime(path, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session.run(None, {each.name: feed for each, feed in zip(session.get_inputs(), feeds, strict=True)})[0]


def answer(runtime, path, inputs, result):
    feeds, start = list(np.load(inputs).values()), time.perf_counter()
    found = {"basalt": basalt, "onnx_runtime": onnx_runtime}[runtime](path, feeds)
    print(json.dumps([time.perf_counter() - start, startup.megabytes("VmHWM")]))
    np.save(result, found)


def in_new_cache(path, inputs):
    """Seconds and peak megabytes: for Basalt with an empty cache, for Basalt again, and for ONNX Runtime."""
    figures, answers = [], []
    with tempfile.TemporaryDirectory() as folder:
        environment, result = os.environ | {"BASALT_CACHE_DIR": folder}, Path(folder, "result.npy")
        for runtime in ("basalt", "basalt", "onnx_runtime"):
            command = [sys.executable, "-m", __spec__.name, CHILD, runtime, path, inputs, result]
            figures.append(json.loads(subprocess.check_output(command, env=environment)))
            answers.append(np.load(result))
    np.testing.assert_array_equal(answers[0], answers[1])
    np.testing.assert_allclose(answers[0], answers[2], rtol=0, atol=1e-3 * np.ptp(answers[2]))
    return figures


def published_files(folder):
    from benchmarks import frameworks
    from benchmarks.workloads import WORKLOADS

    for name in ("resnet18", "minilm", "whisper"):
        workload = WORKLOADS[f"run-{name}"]
        np.savez(folder / f"{name}.npz", *workload.batches(1)[0])
        yield workload.name, frameworks.onnx_file(workload, folder), folder / f"{name}.npz"


def main(paths):
    tables.header("model", "ONNX Runtime", "Basalt: empty cache", "warm cache", "peak memory")
    with tempfile.TemporaryDirectory() as folder:
        given = [(path.stem, path, path.with_suffix(".npz")) for path in paths]
        for name, path, inputs in given or list(published_files(Path(folder))):
            onnx.checker.check_model(path)  # which also brings the file into the page cache
            cold, warm, peer = np.median([in_new_cache(path, inputs) for _ in range(REPEATS)], axis=0)
            times = (f"{ours[0]:.2f} s: {ours[0] / peer[0]:.1f} times" for ours in (cold, warm))
            peak = max(cold[1], warm[1])
            tables.row(name, f"{peer[0]:.2f} s, {peer[1]:.0f} MB", *times, f"{peak:.0f} MB: {peak / peer[1]:.2f} times")


if __name__ == "__main__":
    answer(*sys.argv[2:]) if CHILD in sys.argv else main(map(Path, sys.argv[1:]))
