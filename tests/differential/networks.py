"""Random scripts that are stacks of layers. With a small cache, their kernels form chains."""

import dataclasses
import itertools
import random

from basalt_compile.schedule import chaining
from basalt_compile.targets import TARGETS
from tests.differential.drawing import Writer, is_valid

ACTIVATIONS = ("bc.relu({})", "{}", "bc.tanh({})", "bc.gelu({})", "bc.clip({}, 0, 6)")


def eager_to_chain(monkeypatch, name, cache_bytes):
    """A target on which tensors of a test's size do not fit in cache, and on which the longest chain always pays.

    Slices that share rows are the hardest to get right, so those chains go before all others.
    """

    def saving(growth, band):
        overlapping = any(link.span.low != link.span.high for link in growth.links)
        return (len(growth.links) + overlapping * chaining.LONGEST) << 40

    monkeypatch.setattr(chaining, "_saving", saving)
    return dataclasses.replace(TARGETS[name], cache_bytes=cache_bytes)


class Network(Writer):
    first_sizes, second_sizes = (2, 3, 1), (1, 0, 2, 3)

    def __init__(self, chance):
        self.pick = chance.choice
        super().__init__(None)
        self.activations, self.kind = [], self.pick(["parameter", "parameter", "state"])

    def script(self):
        """Some layers. An inner tensor may be a result too."""
        shape = (self.pick([1, 2, 3, *self.dimensions[:1] * 3]), *self.item())
        self.add(f'feed(0, {shape}, "float32")')
        for _ in range(self.pick([3, 4, 5, 7])):
            self.attempt(lambda: self.add(getattr(self, self.pick(self.steps))()))
        self.emit(f"output({self.activations[-1]})")
        if self.chance(4):
            self.emit(f"output({self.pick(self.activations)})")
        if self.chance(3):
            self.emit(f"gradients({self.activations[-1]})")
        return "\n".join(self.lines)

    def weight(self, *shape):
        return f'{self.kind}({len(self.lines)}, {shape}, "float32")'

    def latest(self):
        return self.activations[-1], self.tensors[self.activations[-1]]._node.shape

    def add(self, expression):
        self.activations.append(self.define(expression))

    def residual(self):
        x, shape = self.latest()
        alike = [name for name in self.activations[:-1] if self.tensors[name]._node.shape == shape]
        return f"{x} {self.pick('+*')} {self.pick(alike or [x])}"


class Images(Network):
    steps = ("depthwise", "pointwise", "dense", "pool") * 2 + ("norm", "residual", "move", "gate", "depthwise")

    def item(self):
        return self.pick([3, 8, 16]), self.pick([29, 17, 40, 32]), self.pick([28, 49, 24, 31, 56])

    def window(self):
        kernel = self.pick([(3, 3), (3, 3), (5, 5), (2, 2), (1, 3), (3, 1)])
        padding = self.pick([tuple(size // 2 for size in kernel)] * 3 + [0, (2, 0)])
        stride, dilation = self.pick([1] * 6 + [2, (2, 1), (3, 1)]), self.pick([1, 1, 1, 2])
        return kernel, f"stride={stride}, padding={padding}, dilation={dilation}"

    def convolution(self, outputs, groups, kernel, options):
        x, shape = self.latest()
        weight = f"{self.define(self.weight(outputs, shape[1] // groups, *kernel))} * 0.25"
        product = f"bc.conv2d({x}, {weight}, {self.define(self.weight(outputs))}, {options}, groups={groups})"
        return self.pick(ACTIVATIONS).format(product)

    def pointwise(self):
        return self.convolution(self.pick([16, 8, 33, 20]), 1, (1, 1), f"stride={self.pick([1] * 6 + [2])}")

    def depthwise(self):
        channels = self.latest()[1][1]
        return self.convolution(channels, channels, *self.window())

    def dense(self):
        return self.convolution(self.pick([16, 8, 5]), 1, *self.window())

    def pool(self):
        options = self.pick(
            ["2", "3, stride=2, padding=1", "3, stride=1, padding=1", "(3, 1), stride=2, ceil_mode=True"]
        )
        return f"bc.{self.pick(['max', 'avg'])}_pool2d({self.latest()[0]}, {options})"

    def norm(self):
        x, shape = self.latest()
        return self.pick([f"bc.group_norm({x}, {self.pick([1, shape[1]])}, None, None)", f"bc.softmax({x}, 1)"])

    def gate(self):
        return "{0} * bc.sigmoid({0}.mean((2, 3), keepdims=True))".format(self.latest()[0])

    def move(self):
        moves = [
            *(
                "{}[:, :, ::-1]",
                "{}[:, :, 2:]",
                "{}[:, :, :-3]",
                "{}[::-1]",
                "{}.swapaxes(2, 3)",
                "bc.repeat({}, 2, 2)",
            ),
            *("bc.pad({}, [(0, 0), (0, 0), (3, 1), (0, 2)], constant_values=1)", "bc.concatenate([{0}, -{0}], 1)"),
        ]
        return self.pick(moves).format(self.latest()[0])


class Sequences(Network):
    steps = ("linear", "attention", "norm", "linear", "residual", "attention", "move")

    def item(self):
        return self.pick([24, 50, 64, 96, *(31 * size for size in self.dimensions[1:] * 2)]), self.pick([16, 24, 32])

    def projection(self, width):
        x, shape = self.latest()
        return f"({x} @ {self.define(self.weight(shape[-1], width))} * 0.25 + {self.define(self.weight(width))})"

    def linear(self):
        return self.pick(ACTIVATIONS).format(self.projection(self.pick([32, 16, 50, 24, 128])))

    def attention(self):
        (*outer, _), heads, width = self.latest()[1], self.pick([2, 1, 3]), self.pick([8, 16, 5])
        parts = [f"{self.projection(heads * width)}.reshape({(*outer, heads, width)}).swapaxes(1, 2)" for _ in "qkv"]
        mixed = f"bc.attention({', '.join(parts)}, causal={self.chance(2)})"
        return f"{mixed}.swapaxes(1, 2).reshape({(*outer, heads * width)})"

    def norm(self):
        x, shape = self.latest()
        return f"bc.layer_norm({x}, {self.define(self.weight(shape[-1]))}, {self.define(self.weight(shape[-1]))})"

    def move(self):
        moves = ["{}[:, ::-1]", "{0} - {0}.mean(1, keepdims=True)", "{0}[:, 1:] - {0}[:, :-1]", "bc.cumsum({}, 1)"]
        return self.pick(moves).format(self.latest()[0])


def draw_networks(seed, count):
    """Convolutional networks and transformers. Hypothesis would favour small choices, and those fit any cache."""
    chance = random.Random(seed)
    drawn = (chance.choice([Images, Images, Sequences])(chance).script() for _ in itertools.count())
    return list(itertools.islice(filter(is_valid, drawn), count))
