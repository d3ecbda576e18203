"""Reverse-mode differentiation, from a graph to a graph."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

from basalt_compile.errors import ParameterError, ShapeError, UnsupportedError
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import arithmetic, assembly, leaves, reductions, scan, views
from basalt_compile.ops.composite import Composite
from basalt_compile.ops.scan_gradient import loop_gradient


def _piece(share: Node) -> tuple[int, Size] | None:
    """If a share is the gradient of a slice, the slice's axis and start."""
    if share.op is not assembly.PAD or share.inputs[1] is not leaves.scalar(0, share.dtype):
        return None
    padded = [(axis, pair[0]) for axis, pair in enumerate(share.attrs["widths"]) if pair != (0, 0)]
    return padded[0] if len(padded) == 1 else None


def _total(shares: list[Node]) -> Node:
    """The sum of shares. Those of the parts of a split are joined, which spares adding up all of their zeros."""
    pieces = {place: share for share in shares if (place := _piece(share))}
    for axis in sorted({axis for axis, _ in pieces}):
        end: Size = 0
        parts = []
        while part := pieces.pop((axis, end), None):
            parts.append(part)
            end += part.inputs[0].shape[axis]
        if parts and end == parts[0].shape[axis]:
            for part in parts:
                shares.remove(part)
            shares.append(assembly.concatenate([part.inputs[0] for part in parts], axis))
    return arithmetic.add_all(shares)


def _through_parts(op: Composite, node: Node, g: Node) -> Iterable[tuple[Node, Node | None]]:
    """The shares of a composite's operands, by way of its expansion over stand-ins for them."""
    stand_ins = {leaves.placeholder("operand", x.shape, x.dtype): x for x in (g, *node.inputs)}
    seed, *operands = stand_ins
    shares = zip(node.inputs, pull_back({op.expand(*operands, **node.attrs): seed}, operands), strict=True)
    return [(x, share and walk.substitute([share], stand_ins)[0]) for x, share in shares]


def _shares(node: Node, g: Node) -> Iterable[tuple[Node, Node | None]]:
    if node.op.gradient is None and isinstance(node.op, Composite):
        return _through_parts(node.op, node, g)
    if node.op.gradient is None:
        raise UnsupportedError(f"{node.op.name} has no gradient: put stop_gradient around it")
    shares = node.op.gradient(g, node, *node.inputs)
    return zip(node.inputs, shares if isinstance(shares, Sequence) else [shares], strict=True)


def pull_back(seeds: Mapping[Node, Node], wrt: Sequence[Node], stop_at: Container[Node] = ()) -> list[Node | None]:
    """The gradients of `wrt`, given those of some results. None stands for a node that no result depends on."""
    order, wanted = walk.ordered(seeds, stop_at), set(wrt)
    active: set[Node] = set()
    for node in order:
        if dtypes.is_float(node.dtype) and (
            node in wanted or (node not in stop_at and not active.isdisjoint(node.inputs))
        ):
            active.add(node)

    arriving = {node: [seed] for node, seed in seeds.items() if node in active}
    gradients: dict[Node, Node] = {}
    of_results: dict[Node, dict[Node, Node]] = {}  # a loop is differentiated once, for all of its results
    for node in reversed(order):
        shares: Iterable[tuple[Node, Node | None]] = ()
        if node in of_results:
            shares = loop_gradient(node, of_results.pop(node), active, pull_back)
        elif node in arriving:
            gradients[node] = _total(arriving.pop(node))
            if node in stop_at or active.isdisjoint(node.inputs):
                continue
            if node.op in (scan.FINAL, scan.STACKED):
                of_results.setdefault(node.inputs[0], {})[node] = gradients[node]
            else:
                shares = _shares(node, gradients[node])
        for operand, share in shares:
            if share is not None and operand in active:
                arriving.setdefault(operand, []).append(reductions.sum_to(share, operand.shape))
    return [gradients.get(node) for node in wrt]


def gradients(y: Node, wrt: Sequence[Node]) -> list[Node | None]:
    """The gradients of the scalar `y`. None stands for a node that it does not depend on."""
    if y.count != 1:
        raise ShapeError(f"a gradient needs a scalar, but {y.describe('the value')}: take its sum or mean")
    for node in (y, *wrt):
        if not dtypes.is_float(node.dtype):
            raise ParameterError(f"gradients are of floats, but {node.name or 'a tensor'} is {node.dtype}")
    return pull_back({y: views.ones_like(y)}, wrt)


def grad(y: Node, wrt: Sequence[Node]) -> list[Node]:
    """The gradients of the scalar `y`, with zeros for a node that it does not depend on."""
    return [g or views.zeros_like(node) for node, g in zip(wrt, gradients(y, wrt), strict=True)]
