"""Comparing results with the NumPy references, within what rounding can explain.

No fixed tolerance suits a random graph, which may cancel, amplify or threshold an error. So the reference is run
again with noise of a few ULP added wherever C may round otherwise, and the spread of those runs is the tolerance.
An element that no such op feeds must be exact.
"""

import numpy as np

from basalt_compile.graph.node import Family
from basalt_compile.ops import attention, leaves, reference

NOISE_ULP = 4
MARGIN = 4  # times the spread
RUNS = (2, 6, 24, 96)  # more are made only while a difference is unexplained
SUMS = {"sum", "cumsum", "matmul", "convolution", "overlap_add", "scatter"}  # the error scales with the terms
ABSOLUTE = {"gelu", "gelu_slope", "normal_cdf", "log_softmax", "logsumexp", "normalize"}  # it scales with 1, too
EITHER_ZERO = {"max", "min", "maximum", "minimum", "first_max", "sign"}  # of 0.0 and -0.0, either may come out
EXACT = {
    *("add", "subtract", "multiply", "divide", "sqrt", "negative", "abs", "relu", "where", "cast", "gather"),
    *("floor", "ceil", "trunc", "rint", "floor_divide", "remainder", "fmod", "hash_uniform"),
    *("centred", "nibbles", "bits_as_float32", "bits_as_float64"),
}


def _noise(scale, rng):
    limits = np.finfo(scale.dtype)
    size = NOISE_ULP * (np.abs(scale, dtype=np.float64) * limits.eps + limits.smallest_subnormal)
    return size * rng.uniform(-1, 1, scale.shape)


def _shaken(x, scale, rng):
    noise = _noise(scale, rng)
    moved = np.where(np.abs(x) < noise, 0, x + noise)  # what nearly cancels may do so exactly
    return np.where(np.isfinite(x) & (scale != 0), moved, x).astype(x.dtype)


def _from_mean(node, operands, rng):
    """The backward kernel finds the weights' mean gradient from the result, so it rounds apart from their gradients."""
    if node.attrs.get("of") not in ("q", "k"):
        return 0
    (g, q, k, v, *rest), attrs = operands, {name: value for name, value in node.attrs.items() if name != "of"}
    result = attention.ATTENTION.reference(q, k, np.abs(v), *rest, **attrs)
    error = _noise((np.abs(g) * result).sum(-1, keepdims=True).astype(g.dtype), rng) * attrs["scale"]
    if node.attrs["of"] == "q":
        return (error * attention.ATTENTION.reference(q, k, k, *rest, **attrs)).astype(g.dtype)
    return node.op.reference(error * q, q, k, k, *rest, of="v", **attrs).astype(g.dtype)


def _as_streamed(value, operands, rng):
    """Attention's kernel takes subnormal weights as zero, and need not multiply a weight of zero by a NaN."""
    largest = np.prod([np.abs(x[np.isfinite(x)], dtype=float).max(initial=1) for x in operands if x.dtype.kind == "f"])
    moved = value + largest * np.finfo(value.dtype).tiny * rng.uniform(-1, 1, value.shape)
    spared = ~np.isfinite(value) & (rng.random(value.shape) < 0.5)
    return np.where(spared, rng.choice([-np.inf, -1, 0, 1, np.inf], value.shape), moved).astype(value.dtype)


def _noisy(node, operands, dims, rng):
    name, family = node.op.name, node.op.family
    moves = family in (Family.LEAF, Family.VIRTUAL, Family.VIEW, Family.ASSEMBLY, Family.EFFECT)
    if node.dtype.kind != "f" or moves or name in EXACT:
        return reference.apply(node, operands, dims)
    if name.startswith("attention") or name == "round_rows":
        stand_ins = [leaves.placeholder("operand", x.shape, x.dtype) for x in node.inputs]
        parts = node.op.expand(*stand_ins, **node.attrs)
        value = _evaluate_noisily([parts], dict(zip(stand_ins, operands, strict=True)), rng)[0]
        return value if name == "round_rows" else _as_streamed(value + _from_mean(node, operands, rng), operands, rng)
    if name in ("softmax", "log_softmax", "normalize"):
        operands = [_shaken(x, x, rng) for x in operands]
    value = scale = reference.apply(node, operands, dims)
    if name == "normalize" and np.isinf(np.sum(operands[0] * operands[0], where=np.isfinite(operands[0]))):
        # The squares overflow, which the reference's float64 hides, and C divides by infinity.
        return value * value.dtype.type(rng.choice([0, np.nan]))
    if name == "softmax":  # a zero that is an underflow is rounded, not exact
        underflows = (value == 0) & (node.op.reference(operands[0].astype(np.float64), **node.attrs) > 0)
        scale = np.where(underflows, np.finfo(node.dtype).smallest_subnormal, value)
    if name in SUMS:
        scale = reference.apply(node, [np.abs(x) if x.dtype.kind == "f" else x for x in operands], dims)
        if any((np.isfinite(x) & (np.abs(x) > np.sqrt(np.finfo(node.dtype).max))).any() for x in operands):
            value = np.where(np.isinf(scale), np.nan, value)  # a partial sum may overflow, either way
    if name not in EITHER_ZERO:
        value = _shaken(value, np.asarray(np.abs(scale) + 1) if name in ABSOLUTE else scale, rng)
    return np.where((value == 0) & (rng.random(value.shape) < 0.5), -value, value)


def _evaluate_noisily(outputs, feeds, rng):
    return reference.evaluate(outputs, feeds, lambda *arguments: _noisy(*arguments, rng))


def _distance(a, b):
    apart = np.maximum(np.abs(a.astype(np.float64) - b), np.finfo(np.float64).smallest_subnormal)
    return np.where((a == b) | ((a != a) & (b != b)), 0, np.where(np.isnan(apart), np.inf, apart))


@np.errstate(all="ignore")
def disagreement(results, outputs, feeds):
    """Words for the first result that is not the value of its output, or None. No size may be named."""
    expected = reference.evaluate(outputs, feeds)
    for index, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"result {index} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
    errors = [_distance(got, wanted) for got, wanted in zip(results, expected, strict=True)]
    spreads, rng = [np.zeros(error.shape) for error in errors], np.random.default_rng(0)
    for runs in (0, *RUNS):
        for _ in range(runs):
            noisy = _evaluate_noisily(outputs, feeds, rng)
            spreads = [np.maximum(old, _distance(*pair)) for old, *pair in zip(spreads, noisy, expected, strict=True)]
        wrong = [error > MARGIN * spread for error, spread in zip(errors, spreads, strict=True)]
        if not any(each.any() for each in wrong):
            return None
    index = next(index for index, each in enumerate(wrong) if each.any())
    at = tuple(int(place) for place in np.argwhere(wrong[index])[0])
    return (
        f"result {index} is wrong at {wrong[index].sum()} of {wrong[index].size} elements: at {at} it is "
        f"{results[index][at]!r}, not {expected[index][at]!r} ± {MARGIN * spreads[index][at]:.3g}"
    )
