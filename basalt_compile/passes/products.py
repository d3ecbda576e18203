"""The one place that chooses how a product is computed: as a loop, in parts, or by a microkernel and its `Method`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import assembly, views
from basalt_compile.ops.contraction import CONTRACT
from basalt_compile.ops.indexing import GATHER
from basalt_compile.ops.lowered import EXPANDING, GROUPED, PACK, PRODUCT, WIDENING
from basalt_compile.ops.reductions import SUM
from basalt_compile.passes.access import Access, Accesses
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.passes.freezing import frozen_nodes
from basalt_compile.passes.panels import looked_up, packed, packed_with_scales
from basalt_compile.passes.reductions import ENOUGH_TASKS, with_leading_part
from basalt_compile.targets import Target
from basalt_compile.targets.microkernels import (
    FLOAT32,
    SCALED,
    WEIGHT_FORMATS,
    Formats,
    Microkernel,
    WeightFormat,
    microkernels_for,
)

LONG_DEPTH = 2048
SMALL_OPERAND_BYTES = 1 << 15  # it stays in L1
ROWS_TO_PACK = 2.5  # for each column of a panel: with fewer, a copy costs more than reading in place
DEPTH_TO_HALVE = 4  # steps for each row: the weight must outweigh the result, which is then written twice
HALVED_WEIGHT_BYTES = 1 << 18  # a smaller one moves between cores in less time than another kernel takes
SHALLOW = 64  # steps: so few rows of the right operand stay in cache, however far apart they are
SHALLOW_INTEGERS = 192  # elements
CACHE_LINE = 64

Panels = Literal["packed", "in place", "copied"]


@dataclass(frozen=True)
class Method:
    """How a product is computed. kernels/product/ works out the blocks that follow from this."""

    microkernel: Microkernel
    # The right operand's panels are packed beforehand, read where they lie, or copied by each task that has many rows.
    panels: Panels
    prefetches: bool  # each panel, while the one before it is used
    by_rows: bool  # mostly for a left operand of which each step is a row, as in a weight's gradient
    # If the panels are narrow, each task expands them: their format, and their zero point if they have only one.
    weights: WeightFormat | None = None
    zero: int | None = 0


def axes_of(node: Node) -> tuple[Shape, Shape, Shape, Shape]:
    """The batch, rows, depth and columns of a contraction."""
    a, batch = node.inputs[0], node.attrs["batch"]
    kept = a.rank - node.attrs["depth"]
    return a.shape[:batch], a.shape[batch:kept], a.shape[kept:], node.shape[kept:]


def choose_microkernel(target: Target, formats: Formats, columns: Size) -> Microkernel:
    """The microkernel that covers so many columns in the fewest cycles."""
    usable = (
        row for row in microkernels_for(target, formats) if not row.registers_across or columns % row.columns == 0
    )
    return min(usable, key=lambda row: (row.cycles(sizes.estimate(columns)), row.columns))


def _microkernel(target: Target, node: Node, steps: Layout | None = None) -> Microkernel:
    """Where one widens a copy of its rows, another reads a single row in place, if that is one run."""
    formats = {EXPANDING: FLOAT32, GROUPED: SCALED}.get(node.op) or Formats(
        *(x.dtype.name for x in (*node.inputs, node))
    )
    (_, rows, _, columns), usable = map(sizes.product, axes_of(node)), microkernels_for(target, formats)
    if any(row.widens for row in usable):
        single = rows == 1 and steps is not None and steps.is_contiguous
        return min((row for row in usable if row.widens or single), key=lambda row: row.rows)
    return choose_microkernel(target, formats, columns)


def rows_to_pack(microkernel: Microkernel) -> int:
    """The rows that must read a panel for a copy of it to pay."""
    return int(ROWS_TO_PACK * microkernel.columns)


def narrow_products(computation: Computation, options: Options) -> Computation:
    """A product with one column, or a depth of one, would waste a tile: it becomes a loop, which also fuses better."""

    def rule(node: Node) -> Node:
        if node.op is not CONTRACT:
            return node
        (a, b), (batch, rows, depth, columns) = node.inputs, axes_of(node)
        no_rows = (1,) * len(rows)
        if sizes.product(depth) == 1:
            return views.reshape(a, batch + rows + (1,) * len(columns)) * views.reshape(b, batch + no_rows + columns)
        if sizes.product(columns) == 1:
            products = a * views.reshape(b, batch + no_rows + depth)
            return views.reshape(SUM.make(products, axes=tuple(range(len(batch + rows), a.rank))), node.shape)
        return node

    return computation.rewritten(rule)


def _in_parts(node: Node, parts: Shape) -> Node:
    """A contraction whose depth is taken as `parts`, the first of which becomes a last axis of the batch."""
    (a, b), (batch, rows, _, columns) = node.inputs, axes_of(node)
    a = views.moveaxis(views.reshape(a, batch + rows + parts), len(batch + rows), len(batch))
    return CONTRACT.make(a, views.reshape(b, batch + parts + columns), batch=len(batch) + 1, depth=len(parts) - 1)


def split_products(computation: Computation, options: Options) -> Computation:
    """A long sum into few tiles, such as a small filter's gradient, becomes a batch of shorter ones and their sum."""

    def rule(node: Node) -> Node:
        if node.op is not CONTRACT or not options.target.threads:
            return node
        batch, rows, depth, columns = axes_of(node)
        stack, height, length, width = (sizes.estimate(sizes.product(part)) for part in (batch, rows, depth, columns))
        tile, parts = _microkernel(options.target, node), with_leading_part(depth)
        tiles = stack * -(-height // tile.rows) * -(-width // tile.columns)
        if parts is None or length < LONG_DEPTH or tiles >= ENOUGH_TASKS:
            return node
        return views.reshape(SUM.make(_in_parts(node, parts), axes=(len(batch),)), node.shape)

    return computation.rewritten(rule)


def halve_products(computation: Computation, options: Options) -> Computation:
    """A few rows times a deep weight that is being trained become the sum of two halves of the depth.

    Threads share out the weight's update by its rows. Were they to share out this product's columns, each would read
    what the other has just written, and lines that move between cores can cost more than a small batch's arithmetic.
    """
    target, trained = options.target, {variable for variable, _ in computation.updates}

    def rule(node: Node) -> Node:
        if node.op is not CONTRACT or node.dtype != dtypes.FLOAT32 or node.inputs[1] not in trained:
            return node
        batch, rows, depth, columns = axes_of(node)
        height, length, width = (sizes.estimate(sizes.product(part)) for part in (rows, depth, columns))
        in_place = width % target.lanes == 0 and sizes.smallest(sizes.product(rows)) < rows_to_pack(
            _microkernel(target, node)
        )
        # A named batch may be large, and then halves cost some time: only a larger weight is worth that risk.
        least = HALVED_WEIGHT_BYTES if isinstance(sizes.product(rows), int) else target.cache_bytes
        deep = length >= DEPTH_TO_HALVE * height and length * width * node.dtype.itemsize >= least
        if batch or len(depth) != 1 or length % 2 or not (in_place and deep and target.threads):
            return node
        halves = _in_parts(node, (2, length // 2))
        return views.reshape(views.slice_axis(halves, 0, 0, 1) + views.slice_axis(halves, 0, 1, 1), node.shape)

    return computation.rewritten(rule)


def _steps(left: Layout, depth: int) -> Layout:
    """The walk along one row of the left operand."""
    return left.select(range(len(left.shape) - depth, len(left.shape))).coalesced()


def _method(target: Target, node: Node, left: Layout, right: Layout, frozen: bool) -> Method:
    """`right` has the columns as one axis."""
    _, rows, depth, columns = map(sizes.product, axes_of(node))
    steps = _steps(left, node.attrs["depth"])
    microkernel = _microkernel(target, node, steps)
    itemsize, quick = node.inputs[1].dtype.itemsize, target.minimises == "time"
    transposed = len(steps.shape) == 1 and sizes.estimate(steps.strides[0]) * itemsize >= CACHE_LINE
    one_run = len(right.select(range(node.attrs["batch"], len(right.shape) - 1)).coalesced().shape) <= 1
    loadable = isinstance(columns, int) and columns % microkernel.lanes == 0 and right.strides[-1] == 1
    small = sizes.estimate(depth * columns) * itemsize <= SMALL_OPERAND_BYTES
    may_copy = quick and one_run and len(steps.shape) == 1 and node.dtype == dtypes.FLOAT32

    panels: Panels
    if node.op is EXPANDING:
        return Method(microkernel, "packed", False, False, WEIGHT_FORMATS[node.attrs["format"]], node.attrs["zero"])
    if microkernel.fixed:
        return Method(microkernel, "packed", prefetches=False, by_rows=True)
    if microkernel.depth > 1:
        # A shallow product of integers takes as long over its epilogue, which is quicker along whole rows.
        panels, transposed = "packed", len(steps.shape) == 1 and sizes.estimate(depth) <= SHALLOW_INTEGERS
    elif loadable and (small or not target.threads or sizes.estimate(columns) <= microkernel.columns):
        panels = "in place"
    elif frozen or not loadable:
        panels = "packed"
    elif transposed:
        panels = (
            "packed"
            if sizes.smallest(depth) > SHALLOW and sizes.estimate(rows) >= rows_to_pack(microkernel)
            else "in place"
        )
    elif may_copy and sizes.smallest(rows) < rows_to_pack(microkernel) <= sizes.estimate(rows):
        panels = "copied"
    else:
        panels = "packed" if sizes.estimate(rows) >= rows_to_pack(microkernel) else "in place"
    # With far more rows than columns, it is the left operand that comes from memory.
    prefetches = frozen and panels == "packed" and not small and sizes.smallest(rows) < 2 * sizes.estimate(columns)
    return Method(microkernel, panels, prefetches and not transposed, by_rows=transposed)


def choose_methods(computation: Computation, options: Options) -> Computation:
    """Give each product its method, and lay out its operands as that needs."""
    accesses, frozen = Accesses(), frozen_nodes(computation, options)
    tied: dict[Access, tuple[Node, Microkernel]] = {}  # the panels of each weight, by its transpose

    def rule(node: Node) -> Node:
        if node.op not in (CONTRACT, WIDENING, EXPANDING, GROUPED):
            return node
        (a, b, *tables), (batch, rows, depth, columns) = node.inputs, axes_of(node)
        flat, parts = (
            views.reshape(b, (*batch, *depth, sizes.product(columns))),
            {"batch": len(batch), "depth": len(depth)},
        )
        reused = frozen(b) and not frozen(a)  # or else the product itself is computed only once
        method = _method(options.target, node, accesses[a].layout, accesses[flat].layout, reused)
        if method.microkernel.fixed:  # each run is padded to whole steps, so the runs should be few
            runs = _steps(accesses[a].layout, len(depth)).shape or (1,)
            a, flat = views.reshape(a, batch + rows + runs), views.reshape(flat, (*batch, *runs, flat.shape[-1]))
            parts["depth"], more = len(runs), 0 if method.microkernel.widens else -runs[-1] % method.microkernel.depth
            a = assembly.pad_axis(a, a.rank - 1, 0, more)
        elif method.microkernel.depth > 1 and accesses[a].layout.strides[-1] != 1:
            a = assembly.copy(a)
        if node.op is GROUPED:
            flat, tables = packed_with_scales(flat, tables[0], method.microkernel), []
        elif method.panels == "packed":
            nibbles = method.weights is not None and method.weights.bits == 4
            access, flat = accesses[flat], packed(flat, method.microkernel, nibbles=nibbles, **parts)
            unpadded = access.layout.shape[0] % method.microkernel.depth == 0
            if frozen(b) and len(access.layout.shape) == 2 and unpadded and not nibbles:
                tied[Access(access.source, access.layout.select((1, 0)))] = flat, method.microkernel
        tables = [PACK.make(table, width=method.microkernel.columns, batch=0, depth=1) for table in tables]
        return PRODUCT.make(a, flat, *tables, columns=columns, method=method, dtype=node.dtype, **parts)

    def from_panels(node: Node) -> Node:
        """An embedding that a product shares is held only in that one's panels."""
        found = tied.get(accesses[node.inputs[0]]) if node.op is GATHER and node.attrs["axis"] == 0 else None
        return looked_up(*found, node.inputs[1], node.inputs[0].shape[0]) if found else node

    chosen = computation.rewritten(rule)
    return chosen.rewritten(from_panels) if tied else chosen
