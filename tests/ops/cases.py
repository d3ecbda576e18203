"""One list of cases for values, gradients and sanitizers. Each is an expression over the arrays a, b and c."""

from dataclasses import dataclass

from basalt_compile.graph.dtypes import SUPPORTED

ROW = (3, 35)  # whole vectors and a tail, on every target
NAMED = ("n", 19)
SIZES_OF_N = (7, 33)
INTEGERS = [name for name, dtype in SUPPORTED.items() if dtype.kind in "iu"]


@dataclass(frozen=True)
class Case:
    expression: str
    shapes: tuple
    dtype: str = "float32"
    kind: str = "feed"  # of each operand after the first
    special: bool = False

    def script(self):
        lines = [f'n = dimension("n", {SIZES_OF_N[0]}, {SIZES_OF_N[1]})']
        for seed, (name, shape) in enumerate(zip("abc", self.shapes, strict=False)):
            kind, sizes = self.kind if seed else "feed", str(shape).replace("'", "")
            lines.append(f'{name} = {kind}({seed}, {sizes}, "{self.dtype}", {self.special})')
        return "\n".join([*lines, f"y = {self.expression}", "output(y)"])


def cases(expressions, *shapes, **options):
    return [Case(expression, shapes, **options) for expression in expressions.split("; ")]


def calls(form, names):
    return "; ".join(form.format(name) for name in names.split())


ARITHMETIC = "a + b; a - b; a * b; a / b; -a; abs(a); bc.sign(a); bc.maximum(a, b); bc.minimum(a, b); bc.relu(a)"
COMPARISONS = "a < b; a <= b; a == b; a != b; bc.where(a < b, a, b); bc.clip(a, 0, 1)"
DIVISIONS = "a // b; a % b; lift(ops.arithmetic.fmod)(a, b)"
BITS = "a & b; a | b; a ^ b; ~a"
VECTOR_MATHS = calls("bc.{}(a)", "exp sin cos tanh erf sigmoid gelu silu softplus floor ceil round") + (
    "; bc.sqrt(abs(a)); bc.log(abs(a)); bc.log1p(abs(a)); lift(ops.arithmetic.trunc)(a * 3)"
    "; lift(ops.activations.normal_cdf)(a); lift(ops.activations.gelu_slope)(a)"
    "; bc.leaky_relu(a); bc.gelu(a, 'tanh')"
)
LIBM = calls("bc.{}(a)", "expm1 sinh cosh arctan arcsinh") + (
    "; bc.log2(abs(a)); bc.log10(abs(a)); bc.arccosh(a * a + 2); bc.arctan2(a, b); abs(a) ** b; a ** 2; a ** -1; "
    + calls("bc.{}(a / 8)", "tan arcsin arccos arctanh")
)
BITCAST = "lift(ops.bits.bitcast)(lift(ops.bits.bitcast)(a, np.dtype('{}')) >> 1, np.dtype('{}'))"
REDUCTIONS = "sum max min prod mean var argmax argmin"

# Their C differs between targets.
VECTOR_CASES = [
    *cases(f"{ARITHMETIC}; {COMPARISONS}; {VECTOR_MATHS}", ROW, ROW),
    *cases(f"{ARITHMETIC}; {COMPARISONS}; {VECTOR_MATHS}; bc.isnan(a); bc.isfinite(a)", (131,), (131,), special=True),
    *cases(f"a + b; a * b; {BITS}; a < b; a <= b; a == b; a.astype('float32')", ROW, ROW, dtype="int32", special=True),
    *cases(f"{BITS}; a == b; a.astype('float32'); a.astype('int32'); bc.where(a, a, b)", ROW, ROW, dtype="bool"),
    *cases("lift(ops.random.hash_uniform)(a, b, a * b)", ROW, ROW, dtype="uint32", special=True),
    *(Case("a * b + a.sum()", ((length,), (length,))) for length in (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 63, 64, 65)),
    *cases("a * b; a.T * b.T; a[::-1, ::2] + b[:, ::2]", (5, 1), (1, 33)),
    *cases(calls("bc.{}(a, 1)", REDUCTIONS), ROW),
    *cases(calls("bc.{}(a, 0)", REDUCTIONS), NAMED),
    *cases("a.sum(); a.sum(0); a.max(1); a.sum((0, 2)); bc.logsumexp(a, (0, 2))", (2, 4100, 17)),
    *cases("bc.softmax(a); bc.log_softmax(a); bc.softmax(a, 0); bc.layer_norm(a, b, c)", NAMED, (19,), (19,)),
    *cases("bc.softmax(a); bc.logsumexp(a, 1); a.max(1); a.argmin(1); a.sum(1)", (40, 5), special=True),
    # Enough short rows that several run side by side, and some left over.
    *cases("bc.softmax(a); bc.logsumexp(a, 2); bc.softmax(a + b)", ("n", 19, 35), (19, 35)),
    *cases("bc.softmax(a); bc.log_softmax(a)", ("n", 19, 35), special=True),
    *cases("a.T; a[1:, ::-2]; a[::-3]; a[9::-2]; a.T.reshape(-1); bc.broadcast_to(a, (2, n, 19)); a / n", NAMED),
    *cases("bc.pad(a, [(1, 0), (2, 3)], constant_values=2); bc.concatenate([a, a * 2], 1); bc.tril(a)", NAMED),
    *cases("lift(ops.assembly.copy)(a.T); a + bc.arange(17, dtype='float32')", (33, 17)),
    *cases("lift(ops.assembly.pad_axis)(a, 1, 1, 2, b); bc.split(bc.tile(a, (2, 1)), 2)[1] + a", NAMED, ()),
    *cases("a[: n // 2] + a[n - n // 2 :]; a[1:] - a[:-1]; a + a[1:].sum(0); a[: 2 * n][-n:] * a", NAMED),
    # Rows and columns just below, at and above each target's tiles.
    *(
        Case("a @ b", ((rows, depth), (depth, columns)), kind=("feed", "parameter")[rows % 2])
        for rows, depth, columns in [
            *((1, 9, 33), (5, 1, 7), (5, 3, 3), (6, 4, 4), (7, 5, 5), (8, 2, 8), (9, 7, 11), (4, 8, 12), (3, 9, 13)),
            *((5, 16, 15), (6, 17, 16), (7, 6, 17), (4, 5, 24), (9, 5, 25), (8, 3, 48), (13, 3, 49), (5, 7, 63)),
            *((6, 7, 64), (7, 7, 65), (11, 33, 1), (13, 1100, 70), (2, 4096, 3), (170, 130, 80)),
        ]
    ),
    *cases("a.T @ b", (601, 50), (601, 70)),  # a weight's gradient, in short passes
    *cases("a.reshape(-1, 20).T @ b.reshape(-1, 64)", ("n", 5, 20), ("n", 5, 64)),
    *cases("bc.relu(a @ b + c); a.T @ (a @ b); (a @ b) @ b.T", NAMED, (19, 21), (21,), kind="constant"),
    *cases(
        "a @ b.swapaxes(1, 2); bc.einsum('bij,bkj->ki', a, b); bc.attention(a, b, b, causal=True)", *[(2, "n", 9)] * 2
    ),
    *cases(
        "bc.conv2d(a, b, c, padding=1); bc.conv2d(a, b, stride=2, dilation=(1, 2))", (2, 3, 7, 9), (17, 3, 3, 3), (17,)
    ),
    *cases("bc.conv2d(a, b, groups=17, stride=2); bc.conv2d(a, b, groups=17, padding=1)", (2, 17, 6, 7), (17, 1, 3, 3)),
    *cases("bc.conv_transpose2d(a, b, stride=2, padding=1, groups=2)", ("n", 4, 3, 4), (4, 5, 3, 3)),
    *cases("bc.conv2d(a, b, padding=1)", (1, 64, 17, 18), (64, 64, 3, 3), kind="parameter"),
    *cases(
        "bc.max_pool2d(a, 3, stride=2, padding=1); bc.max_pool2d(a, 2); bc.avg_pool2d(a, 3, stride=1)", (2, 17, 6, 7)
    ),
    *cases("bc.group_norm(a, 3, b, c)", (2, 18, 3, 5), (18,), (18,)),
    *cases(
        "bc.mse(a, b); bc.l1_loss(a, b); bc.smooth_l1_loss(a, b, 0.5); bc.bce_with_logits(a, b.sigmoid())", ROW, ROW
    ),
    *cases("bc.cross_entropy(a, b.argmax(1)); bc.cross_entropy(a, b.softmax())", NAMED, NAMED),
]

# Their C is the same for all.
SCALAR_CASES = [
    *cases(f"{LIBM}; {DIVISIONS}", ROW, ROW),
    *cases(f"{LIBM}; {DIVISIONS}; a ** b; a ** 0.5; a ** -0.5; a ** 3", (131,), (131,), special=True),
    *cases(f"{ARITHMETIC}; {COMPARISONS}; {VECTOR_MATHS}; {DIVISIONS}", (131,), (131,), dtype="float64", special=True),
    *cases("a * b + a; bc.exp(a); a.sum(1); a @ b.T; bc.softmax(a); a.max(0)", ROW, ROW, dtype="float16"),
    *(
        case
        for dtype in ("int8", "int32", "int64", "uint8", "uint16", "uint64")
        for case in cases(
            f"a * b - a + b; abs(-a); {DIVISIONS}; a ** b; a << b; a >> b; a.sum(1); a.prod(0); a.min(1); a @ b.T",
            (9, 25),
            (9, 25),
            dtype=dtype,
            special=True,
        )
    ),
    *(Case(f"(a * 99).astype('{dtype}')", ((131,),), special=True) for dtype in SUPPORTED),
    *(Case("a.astype('float16') + a.astype('int8')", ((131,),), dtype, special=True) for dtype in INTEGERS),
    *cases("a.any(0); a.all(1); a.sum(); a @ a.T; a + a * a; a.argmax(1); bc.sort(a)", (4, 3), dtype="bool"),
    *cases("a[[2, 0, -1, 2]]; a[:, np.array([[1, 1], [18, -19]])]; a[[0, 1], [3, 3]]; bc.pad(a, 2, 'reflect')", NAMED),
    *cases("bc.cumsum(a, 0); bc.cumsum(a); bc.sort(a, 0); bc.top_k(a, 3)[0]; bc.einsum('ii', a[:5, :5])", NAMED),
    *cases("a[a > 0].sum(); bc.repeat(a, a[:, 0] > 0, 0).sum(0); bc.unique(a > 1, axis=1).sum(1)", NAMED),
    *cases("bc.non_max_suppression(a[:, :4], a[:, 4], 0.1); bc.unique(a); bc.nonzero(a)[1]", NAMED, special=True),
    *cases("bc.argsort(a); bc.top_k(a, 9)[1]; bc.top_k(a, 9, largest=False)[1]", ROW, special=True),
    *cases(calls("lift(ops.indexing.scatter)(a, np.array([1, -1, 1]), b, 0, '{}')", "set add"), (4, 70), (3, 70)),
    *cases(
        calls("lift(ops.indexing.scatter)(a, np.array([1, -1, 1]), b, 0, '{}')", "multiply maximum minimum"),
        *((4, 5), (3, 5)),
        dtype="int32",
    ),
    *cases(BITCAST.format("int32", "float32"), ROW, special=True),
    *cases(BITCAST.format("uint64", "float64"), ROW, dtype="float64"),
    *cases("a * b", ROW, ROW, kind="state"),
    *cases("bc.stop_gradient(bc.floor(a)) * a; lift(lambda x: ops.effects.by_mode(-x, x * x))(a)", ROW),
    *cases("lift(ops.effects.with_update)(a, b, b + 1) * a", ROW, (2,), kind="state"),
]

CASES = VECTOR_CASES + SCALAR_CASES
