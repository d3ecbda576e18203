"""Upper bounds on the magnitudes of gradients, from which an optimizer knows beforehand that its step stays finite.

A large weight's update is fused into the product that gives its gradient, which is never whole. Its operands bound it:
|Σₖ a[i, k] b[k, j]| ≤ Σₖ max |a[:, k]| max |b[k, :]|, where k runs over the batch.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable

import numpy as np

from basalt_compile.graph import sizes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.ops import arithmetic, assembly, leaves, reductions, views
from basalt_compile.ops.arithmetic import absolute
from basalt_compile.ops.contraction import CONTRACT
from basalt_compile.ops.indexing import SCATTER

SMALL = 8192  # elements: a tensor up to this size fits L1, and is always measured
STORING_COST = 3  # an unfused gradient is written, measured and read again


def harmless(dtype: DType) -> float:
    """A magnitude that can be added to any finite number: half of what would round the largest one up to infinity."""
    limits = np.finfo(dtype)
    return float(limits.max) * float(limits.eps) / 8


def _peaks(x: Node, kept: range) -> Node:
    """The largest magnitude at each position of some axes."""
    return reductions.max(absolute(x), [axis for axis in range(x.rank) if axis not in kept])


def _from_operands(x: Node) -> Node | None:
    """A bound that does not read `x`, if there is one that costs less than measuring it."""
    if x.op in (views.RESHAPE, views.TRANSPOSE):
        return _from_operands(x.inputs[0])
    if x.op is arithmetic.add and all(term.shape == x.shape for term in x.inputs):
        terms = {term: _from_operands(term) for term in x.inputs}
        if any(terms.values()):
            return arithmetic.add_all([terms[term] or _measured([term]) for term in x.inputs])
    if x.op is CONTRACT:
        (a, b), batch, depth = x.inputs, x.attrs["batch"], x.attrs["depth"]
        if sizes.estimate(a.count + b.count) < STORING_COST * sizes.estimate(x.count):
            # Scaled inside its maximum, `a` is read just before the product needs it, and not as the call begins.
            scaled = a * _peaks(b, range(batch, batch + depth))
            return reductions.sum(_peaks(scaled, range(a.rank - depth, a.rank)))
    if x.op is SCATTER and x.attrs["combine"] == "add":
        (base, indices, rows), axis = x.inputs, x.attrs["axis"]
        if base is views.zeros_like(base) and sizes.estimate(rows.count) < sizes.estimate(x.count):
            return reductions.sum(_peaks(rows, range(axis, axis + indices.rank)))
    return None


def _measured(tensors: list[Node]) -> Node:
    flat = [views.reshape(x, (x.count,)) for x in tensors]
    return reductions.max(absolute(assembly.concatenate(flat, 0) if len(flat) > 1 else tensors[0]))


def largest(tensors: Iterable[Node], dtype: DType) -> Node:
    """A number that no element of these tensors exceeds in magnitude, but for rounding. It is NaN if one of them is."""
    filled = [x for x in dict.fromkeys(tensors) if x.count != 0]
    # Small tensors are measured together, since a kernel for each would cost more. But one that is written into the
    # joined vector has a kernel of its own, so the gradients of equal layers, which share theirs, are kept out of it.
    alike = collections.Counter(x.shape for x in filled)
    joined = [x for x in filled if sizes.estimate(x.count) <= SMALL and alike[x.shape] <= 2]
    bounds = [_measured(joined)] if joined else []
    for x in filled:
        if x not in joined:
            bounds.append((sizes.estimate(x.count) > SMALL and _from_operands(x)) or _measured([x]))
    return functools.reduce(arithmetic.maximum, bounds or [leaves.scalar(0, dtype)])
