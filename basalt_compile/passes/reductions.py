"""Bringing reductions into the one form that kernels take, and splitting long ones among tasks."""

from __future__ import annotations

from basalt_compile.graph import shapes, sizes
from basalt_compile.graph.node import Family, Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.ops import views
from basalt_compile.ops.reductions import Reduction
from basalt_compile.passes.computation import Computation, Options

LONG_REDUCTION = 1 << 16  # elements; below this, a second kernel costs more than it saves
ENOUGH_TASKS = 8


def drop_empty(computation: Computation, options: Options) -> Computation:
    """Replace what has no elements, or is computed from none, by constants."""

    def rule(node: Node) -> Node:
        if node.count == 0 and node.op.family is not Family.LEAF:
            return views.zeros_like(node)
        if node.op.family in (Family.REDUCTION, Family.CONTRACTION) and node.inputs[0].count == 0:
            value = node.op.identity(node.dtype) if isinstance(node.op, Reduction) else 0
            return views.full(node.shape, value, node.dtype)
        return node

    return computation.rewritten(rule)


def separate_runs(computation: Computation, options: Options) -> Computation:
    """Make each reduction cover adjacent axes, the longest run first, and drop those over a single element."""

    def rule(node: Node) -> Node:
        if node.op.family is not Family.REDUCTION:
            return node
        (x,) = node.inputs
        runs: list[list[int]] = [[]]
        for axis, size in enumerate(x.shape):
            if size != 1 and axis in node.attrs["axes"]:
                runs[-1].append(axis)
            elif size != 1:
                runs.append([])
        lengths = {tuple(run): sizes.estimate(sizes.product(x.shape[axis] for axis in run)) for run in runs if run}
        for run in sorted(lengths, key=lengths.__getitem__, reverse=True):
            x = node.op.make(x, axes=run)
        return x

    return computation.rewritten(rule)


def with_leading_part(run: Shape) -> Shape | None:
    """The same elements under at least two axes, the first of which can be shared among tasks."""
    run = tuple(size for size in run if size != 1)
    if len(run) != 1 or not isinstance(run[0], int):
        return run if len(run) > 1 else None
    parts = max((parts for parts in range(1, 33) if run[0] % parts == 0 and run[0] >= parts * 256), default=1)
    return (parts, run[0] // parts) if parts > 1 else None


def split_reductions(computation: Computation, options: Options) -> Computation:
    """Reduce in two steps where one would be too few tasks, or would stride through more than the cache holds."""

    def rule(node: Node) -> Node:
        if node.op.family is not Family.REDUCTION or not options.target.threads:
            return node
        (x,) = node.inputs
        first, end = node.attrs["axes"][0], node.attrs["axes"][-1] + 1
        outer, run, inner = x.shape[:first], x.shape[first:end], x.shape[end:]
        rows, length, columns = (sizes.estimate(sizes.product(part)) for part in (outer, run, inner))
        parts = with_leading_part(run)
        if parts is None or rows >= ENOUGH_TASKS or length * columns < LONG_REDUCTION:
            return node
        if sizes.estimate(sizes.product(parts[1:])) < 32:
            return node
        partial = node.op.make(
            views.reshape(x, outer + parts + inner), axes=tuple(range(first + 1, first + len(parts)))
        )
        return views.reshape(node.op.make(partial, axes=(first,)), shapes.as_shape(node.shape))

    return computation.rewritten(rule)
