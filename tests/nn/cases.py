"""Seeded random configurations of each layer, and one compiled function that runs many of them."""

from dataclasses import dataclass, field

import numpy as np

import basalt_compile as bc
from basalt_compile import nn


@dataclass
class Case:
    """A layer that has the same name and arguments in PyTorch, and the shape of an input."""

    kind: str
    arguments: tuple
    shape: tuple
    options: dict = field(default_factory=dict)
    named: tuple = (0,)  # the axes whose sizes are given only at run time

    def build(self, rng):
        return randomised(getattr(nn, self.kind)(*self.arguments, **self.options), rng)


def randomised(layer, rng):
    """Biases of 0 and gains of 1 would hide faults. Variances must stay positive."""
    weights = layer.state_dict()
    layer.load_state_dict({n: rng.uniform(0.5 if "var" in n else -1, 1, w.shape) for n, w in weights.items()})
    return layer


def ints(rng, low, high, count=None):
    """From low to high, inclusive."""
    drawn = rng.integers(low, high + 1, count).tolist()
    return drawn if count is None else tuple(drawn)


def convolution(rng, kind, rank):
    groups = int(rng.choice([1, 1, 2, 3, 9]))
    channels = (9, 9) if groups == 9 else tuple(groups * n for n in ints(rng, 1, 7, 2))
    stride = ints(rng, 1, 3, rank)
    options = {"stride": stride, "padding": ints(rng, 0, 2, rank), "dilation": ints(rng, 1, 2, rank)}
    options |= {"groups": groups, "bias": rng.random() < 0.7}
    if kind == "ConvTranspose2d":
        options["output_padding"] = tuple(ints(rng, 0, step - 1) for step in stride)
    named = (0, *range(2, 2 + rank)) if rng.random() < 0.4 else (0,)
    shape = (ints(rng, 1, 3), channels[0], *ints(rng, 7, 11, rank))
    return Case(kind, (*channels, ints(rng, 1, 4, rank)), shape, options, named)


def pooling(rng, kind):
    kernel = ints(rng, 2, 4, 2)
    options = {"stride": ints(rng, 1, 3, 2), "padding": ints(rng, 0, 1, 2), "ceil_mode": rng.random() < 0.5}
    options |= {"dilation": ints(rng, 1, 2)} if kind == "MaxPool2d" else {"count_include_pad": rng.random() < 0.5}
    named = (0, 2, 3) if rng.random() < 0.4 else (0,)
    return Case(kind, (kernel,), (2, ints(rng, 1, 10), *ints(rng, 7, 11, 2)), options, named)


def layer_norm(rng):
    shape = ints(rng, 3, 11, 3)
    return Case("LayerNorm", (shape[-ints(rng, 1, 2) :],), shape, {"elementwise_affine": rng.random() < 0.7})


def group_norm(rng):
    groups, share = ints(rng, 1, 4, 2)
    shape = (3, groups * share, *ints(rng, 3, 6, ints(rng, 1, 3)))
    return Case("GroupNorm", (groups, groups * share), shape, {"affine": rng.random() < 0.7}, (0, 2))


def batch_norm(rng, kind, sides):
    shape = (ints(rng, 4, 6), ints(rng, 1, 11), *ints(rng, 2, 5, sides))
    return Case(kind, (shape[1],), shape, {"momentum": rng.uniform(0.1, 0.9), "affine": rng.random() < 0.7})


def linear(rng):
    shape = ints(rng, 1, 19, ints(rng, 2, 3))
    return Case("Linear", (shape[-1], ints(rng, 1, 40)), shape, {"bias": rng.random() < 0.7})


DRAWS = {
    "Linear": linear,
    "Conv1d": lambda rng: convolution(rng, "Conv1d", 1),
    "Conv2d": lambda rng: convolution(rng, "Conv2d", 2),
    "ConvTranspose2d": lambda rng: convolution(rng, "ConvTranspose2d", 2),
    "MaxPool2d": lambda rng: pooling(rng, "MaxPool2d"),
    "AvgPool2d": lambda rng: pooling(rng, "AvgPool2d"),
    "LayerNorm": layer_norm,
    "GroupNorm": group_norm,
    "BatchNorm1d": lambda rng: batch_norm(rng, "BatchNorm1d", ints(rng, 0, 1)),
    "BatchNorm2d": lambda rng: batch_norm(rng, "BatchNorm2d", 2),
    "Flatten": lambda rng: Case("Flatten", (ints(rng, 0, 1), ints(rng, -2, -1)), ints(rng, 1, 4, 4)),
}


def placeholder(name, array, named=()):
    shape = [f"{name}_{axis}" if axis in named else size for axis, size in enumerate(array.shape)]
    return bc.input(name, shape, array.dtype)


def normal(rng, shape):
    return rng.standard_normal(shape).astype(np.float32)
