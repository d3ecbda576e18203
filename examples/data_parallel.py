"""Train one classifier on several processes: mpirun -n 2 python examples/data_parallel.py."""

import numpy as np
from mpi4py import MPI

import basalt_compile as bc
from basalt_compile import distributed, nn, optim

BATCH = 128


def main() -> None:
    rank, ranks = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    points = np.random.default_rng(0).standard_normal((5000, 2), "float32")
    rings = np.digitize(np.hypot(*points.T), [0.9, 1.5])

    x, labels = bc.input("x", ("batch", 2)), bc.input("labels", ("batch",), "int64")
    net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = optim.AdamW(net.parameters(), lr=0.02)
    step = distributed.data_parallel([x, labels], bc.cross_entropy(net(x), labels), optimizer=optimizer)

    for epoch in range(1, 6):
        for start in range(0, 4000, BATCH):
            own = slice(start + rank, min(start + BATCH, 4000), ranks)  # every rank takes a share of every batch
            loss = step(points[own], rings[own])
        if rank == 0:
            print(f"epoch {epoch}: loss {loss:.3f}")

    if rank == 0:
        predicted = bc.compile([x], net(x).argmax(axis=1))(points[4000:])
        print(f"accuracy on held-out points: {np.mean(predicted == rings[4000:]):.3f}")


if __name__ == "__main__":
    main()
