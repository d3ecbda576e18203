"""Rounding to codes with no floats, for a target that asks for it: by a table, or else in fixed point.

In fixed point the result has `shift` bits of fraction. Each term's integers are moved up to fill 30 bits, and the upper
half of their product with a multiplier is added to the offset.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.dtypes import INT32
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import arithmetic, leaves, reference, views
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.lowered import LOOK_UP, NARROW, multiply_high, round_between, saturate
from basalt_compile.passes import linear
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.passes.freezing import frozen_nodes
from basalt_compile.passes.linear import Linear, known

LEAST_SHIFT = 6  # with fewer bits of fraction, too many results would be a step off
MOST_SHIFT = 20  # an offset that is cut down to FAR then still saturates any code
LARGEST_FOLDED = 1 << 16  # elements, of what comes from numbers alone, such as the counts of an average
FAR = 1 << 30  # the terms add up to at most half of this


def _sole_codes(x: Node, steady: Callable[[Node], bool]) -> Node | None:
    """The 8-bit codes that `x` is an elementwise function of, if its other operands are single numbers."""
    found: set[Node] = set()
    stack, seen = list(x.inputs), set[Node]()
    while stack and len(seen) < 4 * linear.DEEPEST:
        if (node := stack.pop()) in seen:
            continue
        seen.add(node)
        if node.count == 1 and steady(node) and known(node) is not None:
            continue
        if node.dtype.kind in "iu" and node.dtype.itemsize == 1:
            found.add(node)
        elif node.op.family is Family.ELEMENTWISE:
            stack += node.inputs
        else:
            return None
    return found.pop() if not stack and len(found) == 1 and next(iter(found)).shape == x.shape else None


def _tabulated(x: Node, codes: Node) -> Node:
    lowest = int(dtypes.extremes(codes.dtype)[0])
    every = np.arange(lowest, lowest + 256).astype(codes.dtype)
    values = {codes: every}
    for node in walk.ordered([x], stop_at=values):
        if node not in values:
            values[node] = reference.apply(node, [values[each] for each in node.inputs], {})
    if x.dtype == codes.dtype and (values[x] == every).all():
        return codes
    return LOOK_UP.make(codes, table=tuple(values[x].ravel().tolist()), first=lowest, dtype=x.dtype)


def _in_fixed_point(x: Linear, numbers: Sequence[int], frozen: Callable[[Node], bool]) -> Node | None:
    """The nearest integer between the first two numbers, plus the third."""
    low, high, zero = numbers
    factors = [values for term in x.terms if (values := known(term.factor)) is not None]
    if len(factors) < len(x.terms) or not all(term.bound < FAR for term in x.terms):
        return None
    bits = [int(term.bound).bit_length() for term in x.terms]
    reach = sum(2.0**width * float(np.abs(values).max()) for width, values in zip(bits, factors, strict=True))
    if not reach < FAR >> LEAST_SHIFT + 1:
        return None
    shift = min(MOST_SHIFT, int(math.log2(FAR / 2 / (reach + 1))))
    # Scales that are powers of two give many ties, and give them exactly: only there is it worth sending them to even.
    exact = all((values * 2.0**shift % 1 == 0).all() for values in factors)
    scaled = arithmetic.rint((x.offset + (0 if exact else zero + 0.5)) * 2.0**shift)
    total = cast(arithmetic.where(arithmetic.isnan(scaled), -FAR, arithmetic.clip(scaled, -FAR, FAR)), INT32)
    if not frozen(total):
        if (values := known(total)) is None:
            return None
        total = leaves.constant(values, INT32)
    for term, width, factor in zip(x.terms, bits, factors, strict=True):
        multiplier = leaves.constant(np.rint(factor * 2.0 ** (shift + width + 2)), INT32)
        total = multiply_high(cast(term.whole, INT32) * (FAR >> width), multiplier, total)
    if exact:
        total += (arithmetic.right_shift(total, shift) & 1) + ((zero << shift) + (1 << shift - 1) - 1)
    least, most = (int(np.clip(np.rint(limit), low, high)) + zero for limit in (x.low, x.high))
    return saturate(arithmetic.right_shift(total, shift), least, most)


def use_fixed_point(computation: Computation, options: Options) -> Computation:
    """Take the floats out of each way from codes to codes, where their scales are constants."""
    if not options.target.fixed_point:
        return computation
    frozen = frozen_nodes(computation, options)
    constant: dict[Node, bool] = {}

    def steady(x: Node) -> bool:
        for node in (node for node in walk.ordered([x], stop_at=constant) if node not in constant):
            own = node.op is leaves.CONSTANT if not node.inputs else all(map(constant.get, node.inputs))
            constant[node] = own and isinstance(node.count, int) and node.count <= LARGEST_FOLDED
        return constant[x] or frozen(x)

    def rule(node: Node) -> Node:
        if node.op is not NARROW or node.dtype.itemsize != 1 or node.count == 0 or frozen(node):
            return node
        steps, zero, *_ = *node.inputs[0].inputs, None, None
        if node.inputs[0].op is not arithmetic.add or not steps or not zero or steps.op is not round_between:
            return node
        if codes := _sole_codes(node, steady):
            return _tabulated(node, codes)
        x, *limits = steps.inputs
        numbers = [
            int(value.item()) for each in (*limits, zero) if (value := known(each)) is not None and value.size == 1
        ]
        form = linear.Reader(steady).read(x, node.rank) if len(numbers) == 3 else None
        whole = _in_fixed_point(form, numbers, frozen) if form and form.terms else None
        return NARROW.make(views.broadcast_to(whole, node.shape), dtype=node.dtype) if whole else node

    return computation.rewritten(rule)
