"""Score a large array in chunks on Dask workers: python examples/dask_scoring.py [scheduler address].

A compiled function pickles as its graph and weights. Each worker compiles it for its own CPU when it arrives.
"""

import sys

import dask.array as da
import numpy as np
from dask.distributed import Client

import basalt_compile as bc
from basalt_compile import nn


def score_chunk(rows: np.ndarray, function: bc.Function) -> np.ndarray:
    return function(rows)


def main() -> None:
    x = bc.input("x", ("batch", 32))
    net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1), nn.Sigmoid())
    predict = bc.compile([x], net(x), threads=1)  # Dask already keeps every core busy
    features = da.random.default_rng(0).standard_normal((100_000, 32), dtype="float32", chunks=(15_000, 32))

    local = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with Client(sys.argv[1]) if sys.argv[1:] else Client(**local) as client:
        on_workers = client.scatter(predict, broadcast=True, hash=False)  # sent once to each, not with every chunk
        empty = np.empty((0, 1), "float32")
        scores = features.map_blocks(score_chunk, on_workers, chunks=(features.chunks[0], 1), meta=empty).compute()

    print(f"scored {len(scores):,} rows; mean score {scores.mean():.4f}")
    print(f"equal to one call on all rows: {np.allclose(scores, predict(features.compute()), rtol=0, atol=1e-6)}")


if __name__ == "__main__":
    main()
