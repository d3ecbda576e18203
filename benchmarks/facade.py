"""A facade loop against eager PyTorch on train-tiny: python -m benchmarks.facade."""

import statistics
import time

import numpy as np
import torch

import basalt_compile as bc
from benchmarks import tables

ROUNDS, STEPS = 9, 400


def basalt_step(b, layers):
    hidden, output = layers
    optimizer = b.adamw([*hidden.parameters(), *output.parameters()], 1e-3)

    def step(x, y):
        optimizer.zero_grad()
        loss = output(hidden(b.tensor(x)).relu()).mse(b.tensor(y))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def torch_step(layers, fused):
    hidden, output = copies = [torch.nn.Linear(*layer.weight.shape) for layer in layers]
    for twin, layer in zip(copies, layers, strict=True):
        twin.load_state_dict({"weight": torch.tensor(layer.weight.numpy().T), "bias": torch.tensor(layer.bias.numpy())})
    optimizer = torch.optim.AdamW([*hidden.parameters(), *output.parameters()], 1e-3, fused=fused)

    def step(x, y):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(output(hidden(torch.from_numpy(x)).relu()), torch.from_numpy(y))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def timed(step, batch):
    start = time.perf_counter()
    step(*batch)
    return time.perf_counter() - start


def main():
    rng = np.random.default_rng(0)
    batches = [tuple(rng.standard_normal((32, width), np.float32) for width in (8, 1)) for _ in range(STEPS)]
    torch.set_num_threads(1)  # a model this small is fastest on one thread in both
    with bc.Basalt(1) as b:
        layers = b.linear(8, 16), b.linear(16, 1)
        steps = {
            "Basalt facade": basalt_step(b, layers),
            "PyTorch, fused AdamW": torch_step(layers, fused=True),
            "PyTorch, default AdamW": torch_step(layers, fused=None),
        }
        ours, *theirs = ([step(*batch) for batch in batches[:50]] for step in steps.values())
        for losses in theirs:
            np.testing.assert_allclose(ours, losses, rtol=1e-4)
        times = {name: [] for name in steps}
        for _ in range(ROUNDS):
            for name, step in steps.items():
                times[name] += [timed(step, batch) for batch in batches]
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    tables.header("train-tiny, one thread", "a step", "time / Basalt's")
    for name, median in medians.items():
        tables.row(name, tables.duration(median), f"{median / medians['Basalt facade']:.2f}×")


if __name__ == "__main__":
    main()
