"""The Hypothesis strategy for scripts: each line applies a random function to earlier tensors."""

import contextlib
import copy
import itertools
import math

import hypothesis
from hypothesis import strategies as st

import basalt_compile as bc
from basalt_compile.graph import sizes, walk
from basalt_compile.ops import reference
from tests.differential.scripts import Build

# Just below, at and above the lanes and tiles of every target.
EDGES = (3, 17, 2, 8, 1, 5, 16, 4, 7, 9, 6, 12, 13, 15, 24, 25, 31, 32, 33, 48, 49, 63, 64, 65, 130, 512, 4100)
OTHER_DTYPES = ("float64", "int32", "int64", "bool", "float16", "uint8", "int8", "int16", "uint16", "uint32", "uint64")
OTHER_DTYPES += ("bfloat16", "float16")
MAX_ELEMENTS = 140_000
MAX_PRODUCTS = 4_000_000
UNARY = (
    *("bc.relu({})", "bc.tanh({})", "-{}", "abs({})", "bc.exp({})", "bc.sigmoid({})", "bc.gelu({})", "bc.silu({})"),
    *("bc.softplus({})", "bc.erf({})", "bc.sqrt(abs({}))", "bc.log(abs({}) + 1)", "bc.log1p(abs({}))", "bc.sin({})"),
    *("bc.sign({})", "bc.floor({})", "bc.square({})", "{} ** 2", "{} ** 0.5", "{} ** -1", "{} * 0.5", "{} * 1"),
    *("{} + 2", "1 - {}", "1 / {}", "{} > 0", "bc.isnan({})", "bc.clip({}, 0, 1)", "bc.stop_gradient({})"),
)
BINARY = (
    *("{} + {}", "{} * {}", "{} - {}", "{} / {}") * 3,
    *("bc.maximum({}, {})", "bc.minimum({}, {})", "{} < {}", "{} == {}", "{} // {}", "{} % {}", "{} ^ {}", "{} >> {}"),
    *("bc.where({0} > 0, {0}, {1})", "bc.where({1} < {0}, 1, {1})"),
)
REDUCTIONS = ("sum", "max", "mean", "sum", "min", "var", "logsumexp", "prod", "any", "all")
ALONG_AXIS = (
    *("bc.softmax({}, {})", "bc.log_softmax({}, {})", "bc.cumsum({}, {})", "bc.argmax({}, {})", "bc.sort({}, {})"),
    *("bc.top_k({}, 2, {})[1]", "{0} - {0}.mean({1}, keepdims=True)", "{0} * {0}.max({1}, keepdims=True)"),
)


class Writer:
    first_sizes, second_sizes = EDGES[:20], (0, 1, 2, 16, 19, 70)  # of a named dimension, in each call

    def __init__(self, draw):
        self.draw, self.build, self.lines, self.tensors = draw, Build(), [], {}
        self.special = self.chance(5)
        self.dimensions, self.masked, self.versions = [], None, {}
        for name in "nm"[: self.pick([0, 1, 2, 1])]:
            self.emit(f'{name} = dimension("{name}", {self.pick(self.first_sizes)}, {self.pick(self.second_sizes)})')
            self.dimensions.append(self.build.names[name])

    def select(self):
        """Add a dimension that depends on data."""
        self.masked = self.size(130) or 3
        self.emit(f"selected = selection({len(self.lines)}, {self.masked})")
        self.dimensions += [self.build.names["selected"]] * 2

    def pick(self, options):
        return options[self.draw(st.integers(0, len(options) - 1))]

    def chance(self, one_in):
        return self.pick(range(one_in)) == one_in - 1

    def emit(self, line):
        self.build.run(line)
        self.lines.append(line)

    def count(self, shape):
        return max(math.prod(walk.resized(tuple(shape), self.build.dims(call))) for call in (0, 1))

    def define(self, expression):
        tensor, name = eval(expression, self.build.names), f"t{len(self.lines)}"
        if self.count(tensor._node.shape) > MAX_ELEMENTS or tensor.ndim > 6:
            raise bc.ShapeError("too large")
        self.build.names[name] = self.tensors[name] = tensor
        self.lines.append(f"{name} = {expression}")
        return name

    def size(self, most=5000):
        if self.dimensions and self.chance(3):
            return self.pick(self.dimensions)
        return 0 if self.chance(60) else self.pick([size for size in EDGES if size <= most])

    def leaf(self, shape, dtype=None):
        if self.count(shape) > MAX_ELEMENTS:
            raise bc.ShapeError("too large")
        for axis, size in enumerate(shape):
            if sizes.found_in(size):  # no input has such a size, so it is cut from a longer one
                masks = size == self.build.names["selected"]
                whole = self.leaf(
                    (*shape[:axis], self.masked if masks else self.count([size]), *shape[axis + 1 :]), dtype
                )
                return self.define(
                    f"chosen({whole}, {axis}, selected)" if masks else f"bc.take({whole}, bc.arange({size}), {axis})"
                )
        fixed = all(isinstance(size, int) for size in shape)
        kind = self.pick(["feed", "parameter", "state", "feed", "constant"]) if fixed else "feed"
        dtype = dtype or (self.pick(OTHER_DTYPES) if self.chance(5) else "float32")
        special = ", special=True" if self.special else ""
        return self.define(f'{kind}({len(self.lines)}, {tuple(shape)}, "{dtype}"{special})')

    def fresh(self, rank):
        return self.leaf([self.size((5000, 5000, 5000, 33, 17)[rank]) for _ in range(rank)])

    def operand(self, ranks=range(7)):
        """Usually the latest tensor, so that chains grow long, and otherwise an earlier one, which is then shared."""
        names = [name for name in reversed(self.tensors) if self.tensors[name].ndim in ranks]
        name = (self.pick(names) if self.chance(3) else names[0]) if names else self.fresh(ranks[0])
        return name, self.tensors[name]._node.shape

    def like(self, shape, dtype=None):
        names = [name for name, tensor in self.tensors.items() if tensor._node.shape == tuple(shape)]
        return self.pick(names) if names and not self.chance(3) else self.leaf(shape, dtype)

    def axis(self, shape):
        return self.pick(range(len(shape) - 1, -1, -1))

    def unary(self):
        return self.pick(UNARY).format(self.operand()[0])

    def cast(self):
        return f'{self.operand()[0]}.astype("{self.pick(("float32", "float32", *OTHER_DTYPES))}")'

    def binary(self):
        x, shape = self.operand()
        if self.chance(2):
            shape = [1 if self.chance(3) else self.size(17) if size == 1 else size for size in shape]
            shape = shape[self.pick(range(len(shape) + 1)) :]
        pair = [x, self.like(shape)]
        return self.pick(BINARY).format(*(pair[::-1] if self.chance(2) else pair))

    def reduce(self):
        x, shape = self.operand(range(1, 7))
        axes = tuple(sorted({self.axis(shape) for _ in range(self.pick([1, 1, 2, 5]))}))
        return f"bc.{self.pick(REDUCTIONS)}({x}, {axes}, keepdims={self.chance(2)})"

    def along_axis(self):
        x, shape = self.operand(range(1, 7))
        return self.pick(ALONG_AXIS).format(x, self.axis(shape))

    def transpose(self):
        x, shape = self.operand(range(2, 7))
        return f"{x}.transpose({self.draw(st.permutations(range(len(shape))[::-1]))})"

    def reshape(self):
        x, shape = self.operand(range(1, 7))
        axis = self.axis(shape)
        size, before, after = shape[axis], shape[:axis], shape[axis + 1 :]
        factor = self.pick([1] + [f for f in (2, 3, 4, 5, 8, 16) if isinstance(size, int) and size % f == 0])
        merged = (*before[:-1], math.prod(before[-1:]) * size, *after)
        return f"{x}.reshape({self.pick([merged, (*before, factor, size // factor, *after), shape[::-1]])})"

    def slice(self):
        x, shape = self.operand(range(1, 7))
        items = [":", "1:", ":-1", "::2", "::-1", "1:4", "-3:", "2::3", "-2::-2", ":16", "0", "-1", "None, :"]
        return f"{x}[{', '.join(self.pick(items) if self.chance(2) else ':' for _ in shape)}]"

    def repeat(self):
        x, shape = self.operand(range(1, 6))
        return self.pick(
            [
                f"bc.broadcast_to({x}, {(self.size(9), *shape)})",
                f"bc.repeat({x}, 2, {self.axis(shape)})",
                f"bc.tile({x}, (2, 1))",
                f"{x} + bc.arange({shape[-1]}, dtype='{self.pick(['float32', 'int32', 'int64'])}')",
                f"bc.tril({x})",
            ]
        )

    def pad(self):
        x, shape = self.operand(range(1, 7))
        widths = [self.pick([(0, 0), (1, 1), (0, 3), (0, 0), (2, 0)]) for _ in shape]
        how = self.pick(["", ", constant_values=1", "", ", 'edge'", ", 'reflect'", ", 'wrap'"])
        return f"bc.pad({x}, {widths}{how})"

    def concatenate(self):
        x, shape = self.operand(range(1, 6))
        axis = self.axis(shape)
        if self.chance(4):
            return f"bc.stack([{x}, {self.like(shape)}], {axis + self.pick([0, 1])})"
        lengths = [self.pick([shape[axis], self.size(17)]) for _ in range(self.pick([1, 2]))]
        parts = [x, *(self.like((*shape[:axis], length, *shape[axis + 1 :])) for length in lengths)]
        return f"bc.concatenate([{', '.join(self.draw(st.permutations(parts)))}], {axis})"

    def take(self):
        x, shape = self.operand(range(1, 5))
        axis = self.axis(shape)
        if self.chance(3):
            indices = self.leaf((*shape[:axis], self.size(9), *shape[axis + 1 :]), "int64")
            return f"bc.take_along_axis({x}, {indices} % ({shape[axis]}), {axis})"
        indices = self.leaf([self.size(9) for _ in range(self.pick([1, 0, 2]))], "int32")
        return f"bc.take({x}, {indices} % ({shape[axis]}) - {self.pick([0, 1])}, {axis})"

    def matmul(self):
        x, shape = self.operand(range(1, 5))
        other, dtype, form = self.size(130), self.tensors[x].dtype.name, self.pick(range(6))
        if self.count((*shape, other)) > MAX_PRODUCTS:
            raise bc.ShapeError("too large")
        if form == 0 or len(shape) == 1:
            return f"{x} @ {self.like((shape[-1], other), dtype)}"
        if form == 1:
            return f"{x} @ {self.like((other, shape[-1]), dtype)}.T"
        if form == 2:
            return f"{self.like((other, shape[-2]), dtype)} @ {x}"
        if form == 3:
            return f"{x} @ {self.like((*shape[:-2], shape[-1], other), dtype)}"
        if form == 4:
            return f"{x} @ {self.like(shape[-1:], dtype)}"
        return f"{x}.swapaxes(-1, -2) @ {self.like((*shape[:-1], other), dtype)}"

    def image(self):
        if not any(tensor.ndim == 4 for tensor in self.tensors.values()):
            channels, sides = self.pick([3, 8, 1, 16, 17, 4]), [self.pick([5, 8, 3, 9, self.size(13)]) for _ in "hw"]
            self.leaf((self.size(3), channels, *sides), "float32")
        x, shape = self.operand([4])
        if not isinstance(shape[1], int) or not shape[1] or self.count(shape) > MAX_ELEMENTS // 10:
            raise bc.ShapeError("no image")
        return x, shape[1], (self.pick([3, 1, 2]), self.pick([3, 1, 2])), self.pick([1, 2, (1, 3)])

    def convolve(self):
        x, channels, kernel, stride = self.image()
        groups = self.pick([1, channels, 1, math.gcd(channels, 2)])
        each = self.pick([1, 1, 2] if groups > 2 else [4, 16, 1, 17, 33])
        options = f"stride={stride}, padding={self.pick([1, 0, (0, 2)])}, dilation={self.pick([1, 1, 2])}"
        if self.chance(4):
            weight = self.leaf((channels, each, *kernel), "float32")
            return f"bc.conv_transpose2d({x}, {weight}, {options}, groups={groups})"
        weight = self.leaf((groups * each, channels // groups, *kernel), "float32")
        bias = self.leaf((groups * each,), "float32") if self.chance(2) else None
        return f"bc.conv2d({x}, {weight}, {bias}, {options}, groups={groups})"

    def pool(self):
        x, channels, kernel, stride = self.image()
        if self.chance(3):
            return f"bc.group_norm({x}, {self.pick([1, channels, math.gcd(channels, 4)])}, None, None)"
        options = f"stride={self.pick([stride, None])}, padding={min(kernel) // 2}, ceil_mode={self.chance(3)}"
        return f"bc.{self.pick(['max', 'avg'])}_pool2d({x}, {kernel}, {options})"

    def layer(self):
        x, shape = self.operand(range(2, 5))
        if self.chance(2):
            return f"bc.layer_norm({x}, {self.like(shape[-1:])}, {self.like(shape[-1:])})"
        return f"bc.cross_entropy({x}, {self.leaf(shape[:-1], 'int64')} % ({shape[-1]}))"

    def attend(self):
        x, shape = self.operand(range(2, 5))
        if self.count((*shape[:-1], shape[-2])) > MAX_ELEMENTS:
            raise bc.ShapeError("too large")
        shared = (*shape[:-3], 1, *shape[-2:]) if len(shape) > 2 and self.chance(3) else shape
        scores = self.pick([shape[-2:-1], (*shape[:-1], shape[-2])])
        mask = self.pick([None, None, "bool", "float32"])
        options = f"causal={self.chance(2)}, mask={mask and self.leaf(scores, mask)}"
        return f"bc.attention({x}, {self.like(shared)}, {self.like(shared)}, {options})"

    def overwrite(self):
        """Part of a state, which may have been written before. Later lines read both its old and its new values."""
        states = list(self.versions)
        if not states or self.chance(3):
            shape = tuple(self.pick([5, 17, 8, 33, 64]) for _ in range(self.pick([2, 1, 3])))
            dtype = self.pick(["float32", "float32", "int32", "float16", "bfloat16"])
            states = [self.define(f'state({len(self.lines)}, {shape}, "{dtype}")')]
            self.versions[states[0]] = [states[0]]
        x = self.versions[state := self.pick(states)][-1]
        shape, dtype = self.tensors[x]._node.shape, self.tensors[x].dtype.name
        axis = self.axis(shape)
        indices = f"{self.leaf([self.size(9) for _ in range(self.pick([1, 0]))], 'int64')} % {shape[axis]}"
        items = [indices, "1:4", indices, "-1", "::2", "::-1", *(f":{size}" for size in self.dimensions)]
        key = ", ".join([*(self.pick([":", ":", "0", "1:"]) for _ in range(axis)), self.pick(items)])
        part = eval(f"{x}[{key}]", self.build.names)._node.shape
        values = self.pick([f'{self.like(part, dtype)}.astype("{dtype}")', "2", f"{x}[{key}] * 2"])
        self.versions[state].append(f"t{len(self.lines)}")
        return f"{x}.at[{key}].{self.pick(['set', 'add'])}({values})"

    def attempt(self, write):
        """Add a line, and the leaves that it needs; or nothing, if the function refuses these operands."""
        lines, tensors, versions = list(self.lines), dict(self.tensors), copy.deepcopy(self.versions)
        try:
            write()
        except (bc.ShapeError, bc.ParameterError, NameError):  # the last is for a size too long to be spelled
            self.lines, self.tensors, self.versions = lines, tensors, versions

    def finish(self):
        names = list(self.tensors)
        self.emit(f"output({names[-1]})")
        if self.chance(3):
            self.emit(f"output({self.pick(names)})")
        for state in [line.split()[0] for line in self.lines if " = state(" in line]:
            alike = [
                name for name in reversed(names) if self.tensors[name]._node.shape == self.tensors[state]._node.shape
            ]
            self.emit(f"update({state}, {self.versions[state][-1] if state in self.versions else self.pick(alike)})")
        if self.tensors[names[-1]].dtype.kind == "f" and self.chance(2):
            last, shape = names[-1], self.tensors[names[-1]]._node.shape
            if any(map(sizes.found_in, shape)):
                self.attempt(lambda: self.emit(f"gradients(({last} * {self.leaf(shape, 'float32')}).sum())"))
            else:
                self.emit(f"gradients({last})")
        return "\n".join(self.lines)


STEPS = (
    *("binary", "unary", "reduce", "matmul", "transpose", "reshape", "slice", "binary", "along_axis", "concatenate"),
    *("pad", "cast", "repeat", "take", "convolve", "pool", "layer", "unary", "binary", "reduce", "matmul"),
    *("overwrite", "attend"),
)


def is_valid(script):
    """Whether the script has a meaning in both calls. It has none where, say, it takes the maximum of nothing."""
    try:
        if any(kind == "feed" and any(map(sizes.found_in, x._node.shape)) for kind, x, _ in Build(script).leaves):
            return False
        for call in (0, 1):
            build = Build(script, call=call)
            nodes = [tensor._node for tensor in (*build.outputs, *build.updates.values())]
            guards = [node.inputs[1] for node in walk.ordered(nodes) if node.op.name == "guard"]
            if guards and not all(reference.evaluate(guards, {x._node: data(call) for _, x, data in build.leaves})):
                return False
            if any(need.left < need.right for n in walk.ordered(nodes) if n.op.requires for need in n.op.requires(n)):
                return False
    except (bc.ShapeError, bc.ParameterError, IndexError, NameError, ZeroDivisionError):
        return False
    return bool(nodes)


@st.composite
def scripts(draw):
    writer = Writer(draw)
    if writer.chance(4):
        writer.select()
    with contextlib.suppress(bc.ShapeError):
        writer.fresh(writer.pick([2, 3, 1, 2, 4, 2, 3, 0]))
    for _ in range(writer.pick([4, 6, 3, 8, 5, 11])):
        writer.attempt(lambda: writer.define(getattr(writer, writer.pick(STEPS))()))
    hypothesis.assume(writer.tensors)
    return writer.finish()


@st.composite
def large_products(draw):
    """A matrix product or a convolution that is large enough for panels, blocks, packing and many tasks."""

    def pick(options):
        return draw(st.sampled_from(options))

    kind, rest = pick(["feed", "parameter", "state"]), pick(["", " + t3", " * t3 + 1"])
    if draw(st.booleans()):
        lengths = [161, 1, 7, 64, 96, 257, 385, 513, 1030, 2048, 4099]
        rows, depth, columns = draw(st.tuples(*[st.sampled_from(lengths)] * 3).filter(lambda s: math.prod(s) < 4e7))
        sizes, named = [rows, depth, columns], pick([0, None, 1, 2])
        lines = [f'n = dimension("n", {sizes[named or 0]}, {pick([1, 5, 50])})']
        rows, depth, columns = ("n" if axis == named else size for axis, size in enumerate(sizes))
        for seed, (height, width), leaf in ((1, (rows, depth), "feed"), (2, (depth, columns), kind)):
            shape, view = pick([(f"{height}, {width}", ""), (f"{width}, {height}", ".T")])
            lines.append(f't{seed} = {"feed" if "n" in shape else leaf}({seed}, ({shape}), "float32"){view}')
        lines += [f't3 = feed(3, ({columns},), "float32")', f"t4 = t1 @ t2{rest}"]
    else:
        inputs, outputs, taps = pick([32, 3, 48, 70]), pick([64, 10, 33, 130]), pick([3, 1, 3, 5])
        sides, stride = (pick([14, 7, 23]), pick([16, 9, 30])), pick([1, 1, 2])
        lines = [
            f'n = dimension("n", {pick([2, 1])}, {pick([1, 3, 0])})',
            f't1 = feed(1, (n, {inputs}, *{sides}), "float32")',
            f't2 = {kind}(2, {(outputs, inputs, taps, taps)}, "float32")',
            f't3 = feed(3, ({outputs}, 1, 1), "float32")',
            f"t4 = bc.conv2d(t1, t2, stride={stride}, padding={pick([taps // 2, 0])}){rest}",
        ]
    return "\n".join([*lines, "output(t4)", *pick([[], ["gradients(t4)"]])])


def draw_scripts(seed, count, strategy=scripts):
    """`count` different valid scripts. They are only collected here, since many share one run of the C compiler."""
    found = {}

    def collect(script):
        # Hypothesis follows each new example with mutations of it; those that start alike would teach little.
        start = tuple(line for line in script.splitlines() if "dimension" not in line)[:2]
        if start not in found and is_valid(script):
            found[start] = script

    settings = hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    seeds = itertools.count(seed * 1000)
    while len(found) < count:
        hypothesis.seed(next(seeds))(settings(hypothesis.given(strategy())(collect)))()
    return list(found.values())[-count:]
