"""Kernels that go by indices, or along an axis in order."""

from __future__ import annotations

from dataclasses import dataclass

from basalt_compile.graph import sizes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.kernels import spelling
from basalt_compile.kernels.plan import Buffers, Helper, Loop, Nest, Plan
from basalt_compile.kernels.site import SCALAR_WORK, Site
from basalt_compile.ops import arithmetic, indexing

SCATTER_COLUMNS = 64  # for each task


@dataclass(frozen=True)
class Gather(Plan):
    """Copies a row for each index."""

    template = "movement/gather"
    buffers: Buffers
    nest: Nest
    length: str
    inner: str
    count: str


@dataclass(frozen=True)
class Scatter(Gather):
    """Tasks share out the columns, never the indices, so that updates to one place keep their order."""

    template = "movement/scatter"
    combined: str
    copies: bool  # the base; or else the result has taken over its memory
    columns: int = SCATTER_COLUMNS


@dataclass(frozen=True)
class Cumsum(Plan):
    """A running sum in a `wide` type."""

    template = "movement/cumsum"
    buffers: Buffers
    nest: Nest
    length: str
    inner: str
    wide: str
    added: str


@dataclass(frozen=True)
class Heap(Helper):
    """Finds the positions of a row's first values, in order."""

    template = "movement/heap"
    dtype: DType
    descending: bool

    @property
    def name(self) -> str:
        """Its dtype and direction."""
        return f"rank_{self.dtype.name}_{'descending' if self.descending else 'ascending'}"

    @property
    def type(self) -> str:
        """The values' C type."""
        return spelling.c_type(self.dtype)


@dataclass(frozen=True)
class Rank(Plan):
    """Calls a `Heap` on each row."""

    template = "movement/rank"
    buffers: Buffers
    nest: Nest
    length: str
    count: str


@dataclass(frozen=True)
class OverlapAdd(Plan):
    """Each task adds up the windows of one item of the batch."""

    template = "movement/overlap_add"
    buffers: Buffers
    loops: tuple[Loop, ...]
    to: str
    source: str
    item: str
    channels: str
    added: str


def _around_axis(node: Node) -> tuple[Size, Size, Size]:
    shape, axis = node.inputs[0].shape, node.attrs["axis"]
    return sizes.product(shape[:axis]), shape[axis], sizes.product(shape[axis + 1 :])


def plan_gather(site: Site, node: Node) -> Gather:
    """The kernel of `GATHER`."""
    (outer, length, inner), count, size = _around_axis(node), node.inputs[1].count, site.size
    nest = site.nest({"outer": outer, "item": count}, 4 * (sizes.estimate(inner) + SCALAR_WORK))
    work = outer * count * (inner + SCALAR_WORK) * 4
    return Gather(site.buffers(node), nest, size(length), size(inner), size(count), tasks=nest.tasks, work=work)


def plan_scatter(site: Site, node: Node) -> Scatter:
    """The kernel of `SCATTER` and of `UPDATE`."""
    (outer, length, inner), count = _around_axis(node), node.inputs[1].count
    copies = site.schedule.home_of(node) != site.schedule.home_of(site.group.members[0].operands[0].source)
    column_work, parts = count * SCALAR_WORK + length * 4 * copies, sizes.ceil_divide(inner, SCATTER_COLUMNS)
    nest = site.nest({"outer": outer, "part": parts}, SCATTER_COLUMNS * sizes.estimate(column_work))
    combine = indexing.COMBINERS[node.attrs["combine"]]
    combined = spelling.element(combine, node.dtype, ["to[c]", "from[c]"]) if combine else "from[c]"
    spelled, work = (site.size(length), site.size(inner), site.size(count)), outer * inner * column_work
    return Scatter(site.buffers(node), nest, *spelled, combined, copies, tasks=nest.tasks, work=work)


def plan_cumsum(site: Site, node: Node) -> Cumsum:
    """The kernel of `CUMSUM`."""
    (outer, length, inner), wide = _around_axis(node), spelling.accumulating(node.dtype, site.target.doubles)
    nest = site.nest({"outer": outer, "column": inner}, 4 * SCALAR_WORK * sizes.estimate(length))
    added, work = spelling.element(arithmetic.add, wide, ["total", "term"]), node.count * 4 * SCALAR_WORK
    spelled = site.size(length), site.size(inner), spelling.c_type(wide), added
    return Cumsum(site.buffers(node), nest, *spelled, tasks=nest.tasks, work=work, flops=node.count)


def plan_rank(site: Site, node: Node) -> Rank:
    """The kernel of `RANK`."""
    (x,) = node.inputs
    rows, row_work = sizes.product(x.shape[:-1]), (x.shape[-1] + node.shape[-1] * 16) * 8 * SCALAR_WORK
    nest, heap = site.nest({"row": rows}, sizes.estimate(row_work)), Heap(x.dtype, node.attrs["descending"])
    lengths = site.size(x.shape[-1]), site.size(node.shape[-1])
    return Rank(site.buffers(node), nest, *lengths, tasks=nest.tasks, work=rows * row_work, helpers=(heap,))


def plan_overlap_add(site: Site, node: Node) -> OverlapAdd:
    """The kernel of `OVERLAP_ADD`."""
    (x,), spread = node.inputs, node.attrs["window"].over(Layout.dense(node.shape))
    loops = tuple(Loop(f"i{axis}", "0", site.size(x.shape[axis])) for axis in range(1, x.rank - 1))
    indices = ["task", *(loop.variable for loop in loops)]
    return OverlapAdd(
        site.buffers(node),
        loops,
        to=site.size.index(zip(indices, spread.strides, strict=False)),
        source=site.size.index(zip(indices, Layout.dense(x.shape).strides, strict=False)),
        item=site.size(spread.strides[0]),
        channels=site.size(x.shape[-1]),
        added=spelling.element(arithmetic.add, node.dtype, ["to[c]", "from[c]"]),
        tasks=node.shape[0],
        work=x.count * 4,
        flops=x.count,
    )
