"""How the right operand of a product is laid out in panels, and how a look-up reads it there."""

from __future__ import annotations

from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.ops import arithmetic, assembly, leaves, views
from basalt_compile.ops.bits import bitcast
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.indexing import GATHER
from basalt_compile.ops.lowered import PACK
from basalt_compile.targets.microkernels import Microkernel

UINT16 = dtypes.as_dtype("uint16")


def unpacked(panels: Node) -> Node:
    """[batch, panels, depth, width] as [batch, depth, columns]. Packing that at the same width costs nothing."""
    rows = assembly.copy(views.swapaxes(panels, 1, 2))
    return views.reshape(rows, (*rows.shape[:2], -1))


def _panels_behind(flat: Node, width: int) -> Node | None:
    node = flat
    for op in (views.RESHAPE, assembly.COPY, views.TRANSPOSE):
        if node.op is not op:
            return None
        (node,) = node.inputs
    return node if node.shape[3:] == (width,) and unpacked(node) is flat else None


def packed(flat: Node, tile: Microkernel, batch: int, depth: int, *, nibbles: bool) -> Node:
    """In a panel, the elements of one step of a column lie together, and two `nibbles` share a byte."""
    width, together = tile.columns, tile.depth
    *outer, columns = flat.shape
    if together > 1:
        flat = assembly.pad_axis(flat, len(outer) - 1, 0, -outer[-1] % together)
        steps = (*outer[:-1], flat.shape[-2] // together)
        flat = views.swapaxes(views.reshape(flat, (*steps, together, columns)), -1, -2)
        flat, width = views.reshape(flat, (*steps, columns * together)), width * together
    if nibbles:
        even, axis = assembly.pad_axis(flat, flat.rank - 1, 0, columns % 2), flat.rank - 1
        low, high = (views.slice_axis(even, axis, start, even.shape[-1] // 2, 2) for start in (0, 1))
        flat, width = low + high * 16, width // 2
    ready = _panels_behind(flat, width) if (batch, depth) == (1, 1) else None
    return ready or PACK.make(flat, width=width, batch=batch, depth=depth)


def packed_with_scales(codes: Node, scales: Node, tile: Microkernel) -> Node:
    """[depth, columns] from 0 to 15 and [steps, columns] of float32, as runtime_c/basalt_microkernel.h describes."""
    (steps, columns), lanes = scales.shape, tile.lanes

    def by_register(x: Node, *inner: int) -> Node:
        """From [columns, steps, ...] to [steps, registers, lanes, ...]."""
        x = views.reshape(assembly.pad_axis(x, 0, 0, -columns % lanes), (-1, lanes, steps, *inner))
        return views.moveaxis(x, 2, 0)

    pairs = views.reshape(views.transpose(codes, (1, 0)), (columns, -1, 4, 2))
    words = arithmetic.add_all([cast(views.slice_axis(pairs, 2, at, 1) ^ 8, UINT16) * 16**at for at in range(4)])
    words = views.swapaxes(by_register(words, tile.depth // 8, 2), 2, 3)
    halves = cast(arithmetic.right_shift(bitcast(views.transpose(scales, (1, 0)), dtypes.UINT32), 16), UINT16)
    flat = assembly.concatenate([views.reshape(words, (*words.shape[:2], -1)), by_register(halves)], 2)
    return PACK.make(views.reshape(flat, (steps, -1)), width=tile.columns * tile.step, batch=0, depth=1)


def looked_up(panels: Node, tile: Microkernel, ids: Node, count: sizes.Size) -> Node:
    """Some of the `count` columns of a packed matrix, each as a row."""
    ids = views.expand_dims(arithmetic.where(ids < 0, ids + count, ids), -1)
    steps, width = panels.shape[1], tile.columns
    panel, column = arithmetic.floor_divide(ids, width), arithmetic.remainder(ids, width)
    places = (panel * steps + leaves.iota(steps)) * width + column
    found = GATHER.make(views.reshape(panels, (-1, tile.depth)), places, axis=0)
    return views.reshape(found, (*ids.shape[:-1], steps * tile.depth))
