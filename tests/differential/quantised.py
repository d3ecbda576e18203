"""The Hypothesis strategy for scripts of quantised layers. A tenth of their codes are -128, 127, 0 or 255."""

import contextlib

from hypothesis import strategies as st

import basalt_compile as bc
from tests.differential.drawing import Writer

CHANNELS = (16, 3, 1, 7, 8, 17, 24, 33, 64)


class Layers(Writer):
    first_sizes, second_sizes = (2, 1, 7), (1, 0, 3, 13)

    def codes(self, shape, kinds=("constant", "constant", "feed", "parameter"), dtype=None):
        dtype = dtype or self.pick(["int8", "uint8"])
        return self.define(f'{self.pick(kinds)}({len(self.lines)}, {shape}, "{dtype}", True)'), dtype

    def zero(self, dtype, shape=()):
        if shape and self.chance(4):
            return self.codes(shape, ("constant", "feed"), dtype)[0]
        return f"np.{dtype}({self.pick([0, 0, 127, -128, 5] if dtype == 'int8' else [128, 0, 255, 3])})"

    def weight(self, shape, form="dequantize"):
        """Its first axis is the outputs."""
        name, dtype = self.codes(shape)
        each = (shape[0], *[1] * (len(shape) - 1))
        if form == "centred":
            return f"centred({name}, {self.zero(dtype, each)})"
        scale = self.pick(["0.01", f'constant({len(self.lines)}, {each}, "float32") / 100'])
        return f"dequantize({name}, {scale}, {self.zero(dtype, each)})"

    def narrow_matrix(self, outputs, inputs):
        form, seed = self.pick(range(4)), len(self.lines)
        if form == 0:
            return f'constant({seed}, {outputs, inputs}, "{self.pick(["float16", "bfloat16"])}").astype("float32")'
        if form == 1 and inputs % 8 == 0:
            packed, _ = self.codes((outputs, inputs // 2), dtype="uint8")
            scales = f'constant({seed + 1}, {outputs, inputs // 4}, "float32")'
            return f"dequantize(nibbles({packed}), {scales}, np.uint8(8))"
        return self.weight((outputs, inputs))

    def rounded(self, expression):
        scale, zero = self.pick([0.05, 0.5, 0.013]), self.zero(self.pick(["int8", "uint8"]))
        return self.define(f"dequantize(quantize({expression}, {scale}, {zero}), {scale}, {zero})")

    def convolution(self, x, channels, form="dequantize"):
        groups = self.pick([1, 1, channels, 2 - channels % 2])
        each, taps = self.pick([1] if groups > 2 else CHANNELS), self.pick([(3, 3), (1, 1), (2, 5)])
        options = f"stride={self.pick([1, 1, 2])}, padding={self.pick([1, 0, 2])}, dilation={self.pick([1, 1, 2])}"
        weight = self.weight((groups * each, channels // groups, *taps), form)
        return f"bc.conv2d({x}, {weight}, {options}, groups={groups})"

    def step(self):
        x = list(self.tensors)[-1]
        shape = self.tensors[x]._node.shape
        kind = self.pick(["product", "product", "pool", "join", "residual", "function", "flatten"])
        if kind == "product" and len(shape) == 4:
            y = self.convolution(x, shape[1]) + self.pick(["", " + 0.3"])
        elif kind in ("product", "pool") and len(shape) == 2:
            left = self.pick([x, f"round_rows({x})", f"bc.tanh({x})"])
            y = f"{left} @ {self.narrow_matrix(self.pick(CHANNELS), shape[1])}.T"
        else:
            y = {
                "pool": f"bc.{self.pick(['max', 'avg'])}_pool2d({x}, 3, stride=2, padding=1)",
                "join": f"bc.concatenate([{x}, -{x}], 1)",
                "residual": f"{x} + {x}[:, ::-1]",
                "function": f"bc.sigmoid({x})",
                "flatten": f"{x}.mean((2, 3))",
            }[kind]
        self.rounded(self.pick(["{}", "bc.relu({})"]).format(y))


@st.composite
def quantised_layers(draw):
    writer = Layers(draw)
    batch, channels = "n" if writer.dimensions else writer.pick([1, 2, 7]), writer.pick(CHANNELS)
    sides = writer.pick([(), (9, 8), (5, 14)])
    x, dtype = writer.codes(f"({batch}, {channels}, *{sides})", ["feed"])
    with contextlib.suppress(bc.ShapeError):
        exact = f"centred({x}, {writer.zero(dtype)})"
        dense = f"{exact} @ {writer.weight((writer.pick(CHANNELS), channels), 'centred')}.T" if not sides else ""
        writer.emit(f"output({writer.define(dense or writer.convolution(exact, channels, 'centred'))})")
    writer.define(f"dequantize({x}, 0.02, {writer.zero(dtype)})")
    for _ in range(writer.pick([3, 2, 4])):
        writer.attempt(writer.step)
    return "\n".join([*writer.lines, f"output({list(writer.tensors)[-1]})"])
