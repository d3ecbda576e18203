"""A test graph is a short script, so a failure prints its own reproduction and shrinks line by line.

n = dimension("n", 5, 0)               # its size in the first call and in the second
x0 = feed(0, (n, 17), "float32")       # or constant, parameter, state; the number seeds the data
selected = selection(1, n)             # how many of a random mask are true, which each call finds out
t1 = bc.softmax(chosen(x0, 0, selected))
output(t1)                             # or gradients(t1), or update(a state, t1)
"""

import numpy as np

import basalt_compile as bc
from basalt_compile import ops
from basalt_compile.frontend.tensor import lift
from basalt_compile.graph import dtypes, sizes, walk

LEAVES = ("feed", "constant", "parameter", "state")
QUANTISING = {
    name: lift(getattr(ops.quantization, name)) for name in ("quantize", "dequantize", "centred", "round_rows")
}
QUANTISING["nibbles"] = lift(lambda packed: ops.quantization.NIBBLES.make(packed))
SPECIAL = [np.inf, -np.inf, np.nan, 0.0, -0.0, 1.0, -1.0, 1e-40, 100.0, -100.0]


def random_array(seed, shape, dtype, special):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtypes.is_float(dtype):
        usual, rare = rng.standard_normal(shape), SPECIAL
    else:
        usual, rare = (
            rng.integers(-9 if dtype.kind == "i" else 0, 10, shape),
            [np.iinfo(dtype).min, np.iinfo(dtype).max],
        )
    chosen = rng.random(shape) < (0.1 if special else 0)
    return np.where(chosen, rng.choice(np.array(rare, dtype), shape), np.asarray(usual).astype(dtype))


class Build:
    """The graph of a script. With `call` (0 or 1), each dimension is a plain number: its size in that call."""

    def __init__(self, script="", *, prefix="", call=None):
        self.prefix, self.call = prefix, call
        self.sizes, self.leaves, self.outputs, self.updates = {}, [], [], {}
        self.names = {"bc": bc, "np": np, "ops": ops, "lift": lift, "max": sizes.maximum}
        self.names |= {
            name: getattr(self, name) for name in ("dimension", "selection", "chosen", "output", "gradients", "update")
        }
        self.names |= {kind: lambda *args, kind=kind, **more: self.leaf(kind, *args, **more) for kind in LEAVES}
        self.names |= QUANTISING
        self.run(script)

    def run(self, script):
        exec(script, self.names)

    def dimension(self, name, *lengths):
        self.sizes[self.prefix + name] = lengths
        size = sizes.named(self.prefix + name) if self.call is None else lengths[self.call]
        self.leaf("feed", 0, (size,), "bool")
        return size

    def selection(self, seed, length):
        self.mask, data = self.leaf("feed", seed, (length,), "bool"), self.leaves[-1][2]
        if self.call is not None:
            self.mask = np.flatnonzero(data(self.call))
            return len(self.mask)
        (size,) = bc.nonzero(self.mask)[0]._node.shape
        self.sizes[size.name] = [int(data(call).sum()) for call in (0, 1)]
        return size

    def chosen(self, tensor, axis, size):
        return tensor[(*[slice(None)] * axis, self.mask)]

    def dims(self, call):
        return {name: lengths[call] for name, lengths in self.sizes.items()}

    def leaf(self, kind, seed, shape, dtype, special=False):
        def data(call):
            fixed = walk.resized(tuple(shape), self.dims(call))
            return random_array([seed, 0 if kind == "constant" else call], fixed, dtype, special)

        if kind == "feed":
            tensor = bc.input(f"{self.prefix}x{len(self.leaves)}", shape, dtype)
        else:
            tensor = getattr(bc, kind)(data(0), dtype=dtype)
        self.leaves.append((kind, tensor, data))
        return tensor

    def output(self, tensor):
        self.outputs.append(tensor)

    def gradients(self, tensor, only=slice(None)):
        wrt = [leaf for kind, leaf, _ in self.leaves if kind != "constant" and leaf.dtype.kind == "f"][only]
        incoming = self.leaf("feed", 99, tensor._node.shape, tensor.dtype)
        self.outputs += bc.grad((tensor * incoming).sum(), wrt)

    def update(self, variable, tensor):
        self.updates[variable] = tensor.astype(variable.dtype)
