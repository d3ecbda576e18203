"""Sums of products: one primitive, and the matmul and einsum that are built on it."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, rules, shapes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import assembly, reductions, views
from basalt_compile.ops.elementwise import cast


def _contracted(a: Node, b: Node, batch: int, depth: int) -> tuple[Shape, DType]:
    return a.shape[: a.rank - depth] + b.shape[batch + depth :], a.dtype


def contract_reference(a: Array, b: Array, batch: int, depth: int) -> Any:
    """The meaning of `CONTRACT`; floats are added up in float64."""
    kept = a.ndim - depth
    columns = range(a.ndim, a.ndim + b.ndim - batch - depth)
    wide = np.float64 if a.dtype.kind == "f" else a.dtype
    right = [*range(batch), *range(kept, a.ndim), *columns]
    return np.einsum(a.astype(wide), [*range(a.ndim)], b.astype(wide), right, [*range(kept), *columns], optimize=True)


def _exchange(x: Node, batch: int, first: int) -> Node:
    """[batch, P, Q] as [batch, Q, P], where P has `first` axes."""
    return views.transpose(x, [*range(batch), *range(batch + first, x.rank), *range(batch, batch + first)])


def _contract_gradient(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    batch, depth = y.attrs["batch"], y.attrs["depth"]
    rows, columns = a.rank - batch - depth, b.rank - batch - depth
    of_a = contract(g, _exchange(b, batch, depth), batch, columns)
    if b.op is views.TRANSPOSE and batch <= b.attrs["axes"].index(b.rank - 1) < batch + depth:
        # `b` lies transposed in memory, so its gradient is computed that way round too.
        return of_a, _exchange(contract(_exchange(g, batch, rows), a, batch, rows), batch, columns)
    return of_a, contract(_exchange(a, batch, rows), g, batch, rows)


def _valid_contract(a: Node, b: Node, *, batch: int, depth: int) -> None:
    rules.check_computable(a, b)
    rules.expect(a.dtype != dtypes.BOOL, "it does not take bool")
    rules.expect(min(batch, depth) >= 0 and batch + depth <= min(a.rank, b.rank), "the operands have too few axes")
    rules.expect(a.shape[:batch] + a.shape[a.rank - depth :] == b.shape[: batch + depth], f"{a} and {b} do not fit")


# [batch, rows, depth] and [batch, depth, columns] give [batch, rows, columns]. Each part is any number of axes; the
# attributes count those of batch and depth. With a view of windows on the left, this is a convolution.
CONTRACT = Op("matmul", Family.CONTRACTION, _contracted, contract_reference, _contract_gradient, valid=_valid_contract)


def contract(a: Node, b: Node, batch: int, depth: int) -> Node:
    """`CONTRACT` on operands whose shapes already agree, in their common dtype."""
    stored = dtypes.promote(a.dtype, b.dtype)
    working = dtypes.INT64 if stored == dtypes.BOOL else dtypes.computing(stored)
    return cast(CONTRACT.make(cast(a, working), cast(b, working), batch=batch, depth=depth), stored)


def matmul(a: Node, b: Node) -> Node:
    """The matrix product, with NumPy's rules for vectors and for stacks of matrices."""
    described = f"{a.describe('the left operand')} and {b.describe('the right operand')}"
    if a.rank == 0 or b.rank == 0:
        raise ShapeError(f"matmul: both operands need an axis, but {described}: use * for a scalar")
    inner_axis = max(b.rank - 2, 0)
    inner = shapes.unify([a.shape[-1], b.shape[inner_axis]])
    if inner is None:
        raise ShapeError(f"matmul: the inner sizes differ: {described}")
    a = views.assume_shape(a, (*a.shape[:-1], inner), "matmul")
    b = views.assume_shape(b, shapes.replaced(b.shape, inner_axis, inner), "matmul")
    if b.rank <= 2:
        return contract(a, b, 0, 1)
    stack = shapes.broadcast(a.shape[:-2], b.shape[:-2])
    if stack is None:
        raise ShapeError(f"matmul: the leading axes do not broadcast: {described}")
    a, b = (views.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
    return contract(a, b, len(stack), 1)


def _parse(subscripts: str, operands: Sequence[Node]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand's axes and of the result's. Those of an ellipsis are numbered from its end."""

    def labels(term: str, rank: int) -> list[str]:
        before, ellipsis, after = term.partition("...")
        if set(before + after) - set(string.ascii_letters):
            raise ParameterError(f"einsum: {subscripts!r} may hold only letters, commas, '->' and one '...' a term")
        spare = rank - len(before + after) if ellipsis else 0
        return [*before, *(str(index) for index in range(spare, 0, -1)), *after]

    if not isinstance(subscripts, str):
        raise ParameterError("einsum: the first argument must be the subscripts, such as 'ij,jk->ik'")
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ParameterError(f"einsum: {subscripts!r} has {len(terms)} terms, but there are {len(operands)} operands")
    inputs = [labels(term, operand.rank) for term, operand in zip(terms, operands, strict=True)]
    for term, names, operand in zip(terms, inputs, operands, strict=True):
        if len(names) != operand.rank:
            raise ShapeError(f"einsum: {operand.describe()}, which does not fit the term {term!r}")
    counts = Counter(label for names in inputs for label in names)
    if not arrow:
        right = "..." + "".join(sorted(label for label in counts if counts[label] == 1 and label.isalpha()))
    output = labels(right, len(right.replace("...", "")) + sum(label.isdigit() for label in counts))
    if len(set(output)) != len(output) or not set(output) <= set(counts):
        raise ParameterError(f"einsum: each label of the result in {subscripts!r} must be an operand's, and occur once")
    return inputs, output


def _arranged(x: Node, labels: list[str], wanted: list[str]) -> Node:
    """`x` with the wanted axes in order, summed over the rest."""
    summed = reductions.reduce(reductions.SUM, x, [axis for axis, label in enumerate(labels) if label not in wanted])
    kept = [label for label in labels if label in wanted]
    return views.transpose(summed, [kept.index(label) for label in wanted])


def _diagonals(x: Node, labels: list[str]) -> tuple[Node, list[str]]:
    """`x` with each repeated label taken along its diagonal."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        pair = (first, labels.index(repeated[0], first + 1))
        rest = [axis for axis in range(x.rank) if axis not in pair]
        length = x.shape[first]
        flat = views.reshape(views.transpose(x, [*rest, *pair]), [*(x.shape[axis] for axis in rest), length * length])
        # In rows one longer than the matrix's, the diagonal is the first column.
        rows = views.reshape(assembly.pad_axis(flat, len(rest), 0, length), (*flat.shape[:-1], length, length + 1))
        x = views.squeeze(views.slice_axis(rows, rows.rank - 1, 0, 1), -1)
        labels = [*(labels[axis] for axis in rest), repeated[0]]
    return x, labels


def einsum(subscripts: str, *operands: Node) -> Node:
    """A sum of products in Einstein's notation. Operands are combined from left to right."""
    inputs, output = _parse(subscripts, operands)
    lengths: dict[str, Size] = {}
    for labels, operand in zip(inputs, operands, strict=True):
        for label, size in zip(labels, operand.shape, strict=True):
            common = shapes.broadcast((lengths.get(label, 1),), (size,))
            if common is None:
                raise ShapeError(f"einsum: in {subscripts!r}, one axis has the sizes {lengths[label]} and {size}")
            lengths[label] = common[0]
    dtype = dtypes.promote(*(operand.dtype for operand in operands))
    terms = [
        _diagonals(views.broadcast_to(cast(operand, dtype), [lengths[label] for label in labels]), labels)
        for labels, operand in zip(inputs, operands, strict=True)
    ]
    a, left = terms.pop(0)
    while terms:
        b, right = terms.pop(0)
        needed = {*output, *(label for _, labels in terms for label in labels)}
        batch = [label for label in left if label in right and label in needed]
        depth = [label for label in left if label in right and label not in needed]
        rows = [label for label in left if label not in right and label in needed]
        columns = [label for label in right if label not in left and label in needed]
        a, b = _arranged(a, left, batch + rows + depth), _arranged(b, right, batch + depth + columns)
        a, left = contract(a, b, len(batch), len(depth)), batch + rows + columns
    return _arranged(a, left, output)
