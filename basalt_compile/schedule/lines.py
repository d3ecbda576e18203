"""Lines: a kernel's work in equal parts, such as a batch's items or an image's rows, and what each touches."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from basalt_compile.graph import sizes
from basalt_compile.graph.layout import Layout, axes_between
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import assembly
from basalt_compile.ops.lowered import PACK
from basalt_compile.passes.products import axes_of
from basalt_compile.schedule.groups import Group, Member

LEAST_ROWS = 24  # of a product, in a line: fewer would waste its tiles, and reread the right operand too often


@dataclass(frozen=True)
class Cut:
    """Work as `items` times `lines` equal parts, in order."""

    items: Size
    lines: Size

    @property
    def parts(self) -> Size:
        """The lines of all items."""
        return self.items * self.lines


@dataclass(frozen=True)
class Reach:
    """Within its item of a tensor, line r touches the elements from `r * stride + low` up to `r * stride + high`."""

    stride: Size
    low: Size
    high: Size


def _divides(divisor: Size, size: Size) -> bool:
    return sizes.exact_quotient(size, divisor) is not None


def cuts_along(shape: Shape) -> Iterator[Cut]:
    """Each way to take one axis as the lines, and those before it as the items."""
    axes = list(itertools.takewhile(lambda size: isinstance(size, int) or size.name, shape))
    pairs = zip(itertools.accumulate(axes, operator.mul, initial=1), axes, strict=False)
    return (Cut(items, lines) for items, lines in pairs if lines != 1)


def natural_cuts(group: Group) -> Iterator[Cut]:
    """The cuts along the axes that a group walks."""
    first = group.contraction or group.members[0]
    return cuts_along((first.region or first.node).shape)


def can_cut(group: Group, cut: Cut, least_rows: int = LEAST_ROWS) -> bool:
    """Whether the group's kernel can have tasks that each lie in one slice, and lose little by that."""
    node = group.members[0].node
    if group.contraction:
        stack, rows, _, _ = map(sizes.product, axes_of(group.contraction.node))
        runs = sizes.exact_quotient(cut.parts, stack)
        height = None if runs is None else sizes.exact_quotient(rows, runs)
        return _divides(cut.parts, stack) or (isinstance(height, int) and height >= least_rows)
    if group.closed:
        return node.op is PACK and _divides(cut.parts, sizes.product(node.shape[: node.attrs["batch"]]))
    outer, results = (group.geometry.outer, group.geometry.results) if group.geometry else (group.count,) * 2
    if not _divides(cut.parts, outer) or results == cut.parts:
        return False
    return axes_between([*group.cuts, group.count // cut.parts, group.count]) is not None


def border_cut(pad: Node, items: Size, stride: Size) -> Cut | None:
    """The cut of the kernel that fills a padded tensor's border, if rows of `stride` elements lie along an axis."""
    if pad.op is not assembly.PAD or not isinstance(stride, int):
        return None
    if not all(isinstance(width, int) for pair in pad.attrs["widths"] for width in pair):
        return None
    return next((cut for cut in cuts_along(pad.shape) if cut.items == items and cut.parts * stride == pad.count), None)


def reads(group: Group) -> Iterator[tuple[Node, Layout]]:
    """What a group loads, and how it walks that, with the axes in the order in which its work is cut."""
    for access in group.loads():
        walk = access.layout
        if group.contraction and any(access is right for right in group.contraction.operands[1:]):
            # Every row reads all of its matrix.
            batch, rows, _, _ = axes_of(group.contraction.node)
            at = len(batch) if access is group.contraction.operands[1] else 0
            shape = (*walk.shape[:at], sizes.product(rows), *walk.shape[at:])
            walk = Layout(shape, (*walk.strides[:at], 0, *walk.strides[at:]), walk.offset)
        yield access.source, walk


def reach(node: Node, walk: Layout, cut: Cut) -> Reach | None:
    """What a line of a walk over a node touches; None unless lines are evenly spaced, and items stay apart."""
    each = sizes.exact_quotient(walk.count, cut.parts)
    inner = None if each is None else axes_between([each, *(at for at in walk.cuts() if _divides(at, each))])
    split = None if inner is None else walk.reshaped((cut.items, cut.lines, *inner))
    if split is None or (cut.items != 1 and split.strides[0] * cut.items != node.count):
        return None
    low, high = split.offset, split.offset + 1
    for size, stride in zip(split.shape[2:], split.strides[2:], strict=True):
        if sizes.never_negative(stride):
            high += (size - 1) * stride
        elif sizes.never_negative(-stride):
            low += (size - 1) * stride
        else:
            return None
    return Reach(split.strides[1], low, high)


def rows_written(member: Member, cut: Cut) -> tuple[Size, int] | None:
    """If each line stores within a row of its own: the elements in a row, and the row of line 0."""
    found = reach(member.node, member.region or Layout.dense(member.node.shape), cut)
    if found is None or not isinstance(first := found.low // found.stride, int):
        return None
    return (found.stride, first) if sizes.never_negative((first + 1) * found.stride - found.high) else None
