"""The way from an ONNX file to its first answer, and the memory that it takes. Each figure is from a new process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import startup, tables


def feeds(name):
    rng = np.random.default_rng(0)
    if name == "resnet18":
        return {"x": rng.standard_normal((1, 3, 224, 224), np.float32)}
    ids = rng.integers(0, 30000, (1, 32))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def answer(runtime, name, path, result):
    if runtime == "Basalt":
        import onnx  # noqa: F401  (the clock starts after imports)

        import basalt_compile as bc

        start = time.perf_counter()
        found = bc.compile(bc.from_onnx(path))(**feeds(name))
    else:
        import onnxruntime

        start = time.perf_counter()
        (found,) = onnxruntime.InferenceSession(path).run(None, feeds(name))
    seconds = time.perf_counter() - start
    np.save(result, found)
    print(json.dumps([seconds, startup.megabytes("VmHWM")]))


def measure(runtime, name, path, folder):
    """Seconds to the first answer, the process's peak megabytes, and the answer."""
    command = [sys.executable, "-m", __spec__.name, runtime, name, path, folder / "result.npy"]
    environment = {**os.environ, "BASALT_CACHE_DIR": str(folder / "cache")}
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return *json.loads(printed), np.load(folder / "result.npy")


def main():
    from benchmarks import published

    tables.header("model", "first answer: empty cache", "warm cache", "ONNX Runtime", "peak memory", "ONNX Runtime")
    for name in ("minilm", "resnet18"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(getattr(published, name)(Path(folder)))
            cold, warm, peer = (measure(runtime, name, path, Path(folder)) for runtime in ("Basalt", "Basalt", "peer"))
        np.testing.assert_allclose(warm[2], peer[2], rtol=0, atol=1e-4 * np.ptp(peer[2]))
        tables.row(
            name,
            tables.duration(cold[0]),
            tables.duration(warm[0]),
            f"{peer[0]:.2f} s: {peer[0] / warm[0]:.2f}×",
            f"{max(cold[1], warm[1]):.0f} MB",
            f"{peer[1]:.0f} MB",
        )


if __name__ == "__main__":
    answer(*sys.argv[1:]) if sys.argv[1:] else main()
