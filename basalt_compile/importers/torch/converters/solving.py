"""Inverses, determinants and Cholesky factors, each as a loop over the columns in float64. They suit small matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.importers.torch.registry import Call, converter, decomposition
from basalt_compile.ops import assembly, leaves, reductions, slicing, views
from basalt_compile.ops.arithmetic import absolute, equal, sign, where
from basalt_compile.ops.contraction import matmul
from basalt_compile.ops.custom_gradients import with_gradient
from basalt_compile.ops.effects import guard, stop_gradient
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.scan import scan
from basalt_compile.ops.transcendental import log, sqrt

TINY = 1e-30  # stands in for a pivot of 0, so that determinant · inverse is still the adjugate


def _turned(a: Node) -> Node:
    return views.swapaxes(a, -1, -2)


def _line(a: Node, axis: int, at: Node) -> Node:
    return reductions.sum(where(equal(views.positions(a.shape, axis), at), a, 0), axis, keepdims=True)


def _first_failure(failed: Node) -> Node:
    """LAPACK's `info`, from [steps, ..., 1, 1]: the first step that failed, counted from 1, or else 0."""
    return views.squeeze(where(reductions.any(failed, 0), reductions.argmax(failed, 0) + 1, 0), (-2, -1))


def _eliminated(a: Node) -> tuple[Node, Node]:
    """The inverse and the pivots, [steps, ..., 1, 1], by Gauss-Jordan elimination. An exchange negates a pivot."""
    count, rows = a.shape[-1], views.positions(a.shape, -2)

    def step(carried: Sequence[Node], items: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        (both,), (k,) = carried, items
        best = reductions.argmax(where(rows >= k, absolute(_line(both, -1, k)), -1), -2, keepdims=True)
        leading = _line(both, -2, best)
        both, pivot = where(equal(rows, best), _line(both, -2, k), both), _line(leading, -1, k)
        leading = leading / where(equal(pivot, 0), TINY, pivot)
        return [where(equal(rows, k), leading, both - _line(both, -1, k) * leading)], [
            where(equal(best, k), pivot, -pivot)
        ]

    identity = views.broadcast_to(cast(equal(rows, views.positions(a.shape, -1)), a.dtype), a.shape)
    (both,), (pivots,) = scan(step, [assembly.concatenate([a, identity], -1)], [leaves.iota(count)])
    inverse = stop_gradient(views.slice_axis(both, a.rank - 1, count, count))
    turned = _turned(inverse)
    return with_gradient(inverse, a, lambda g: -matmul(matmul(turned, g), turned)), stop_gradient(pivots)


def _checked(call: Call, result: Node, info: Node, wanted: bool) -> Node:
    holds = reductions.all(equal(info, 0))
    return guard(result, holds, f"{call.name}: a matrix is singular, or not positive definite") if wanted else result


@converter("linalg_inv_ex")
def _inverse(call: Call, a: Node, check_errors: bool = False) -> list[Node]:
    if a.count == 0:
        return [a, views.full(a.shape[:-2], 0)]
    inverse, pivots = _eliminated(cast(a, dtypes.FLOAT64))
    info = _first_failure(equal(pivots, 0))
    singular = views.reshape(info > 0, (*info.shape, 1, 1))
    return [_checked(call, where(singular, math.nan, inverse), info, check_errors), info]


@converter("_linalg_det", "_linalg_slogdet")
def _determinant(call: Call, a: Node) -> list[Node | None]:
    if a.count == 0:
        return [
            *(views.full(call.shape, each) for each in ([1.0] if call.name == "_linalg_det" else [1.0, 0.0])),
            None,
            None,
        ]
    a = cast(a, dtypes.FLOAT64)
    inverse, pivots = _eliminated(a)
    if call.name == "_linalg_det":
        nearly = reductions.prod(where(equal(pivots, 0), TINY, pivots), 0)
        results = [with_gradient(reductions.prod(pivots, 0), a, lambda g: g * nearly * _turned(inverse))]
    else:
        size = with_gradient(reductions.sum(log(absolute(pivots)), 0), a, lambda g: g * _turned(inverse))
        results = [reductions.prod(sign(pivots), 0), size]
    return [*(views.squeeze(each, (-2, -1)) for each in results), None, None]


@converter("linalg_cholesky_ex")
def _cholesky(call: Call, given: Node, upper: bool = False, check_errors: bool = False) -> list[Node]:
    if given.count == 0:
        return [given, views.full(given.shape[:-2], 0)]
    a = cast(_turned(given) if upper else given, dtypes.FLOAT64)
    rows, columns = (views.positions(a.shape, axis) for axis in (-2, -1))

    def step(carried: Sequence[Node], items: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        (rest,), (k,) = carried, items
        pivot = _line(_line(rest, -1, k), -2, k)
        column = where(rows >= k, _line(rest, -1, k) / sqrt(pivot), 0)
        return [where(equal(columns, k), column, where(columns > k, rest - column * _turned(column), rest))], [
            ~(pivot > 0)
        ]

    (factor,), (failed,) = scan(step, [a], [leaves.iota(a.shape[-1])])
    factor, info = stop_gradient(factor), _first_failure(failed)
    inverse = _eliminated(factor)[0]

    def symmetric(g: Node) -> Node:
        inner = slicing.tril(matmul(_turned(factor), g))
        return matmul(matmul(_turned(inverse), (inner + _turned(slicing.tril(inner, -1))) / 2), inverse)

    result = _checked(call, with_gradient(factor, a, symmetric), info, check_errors)
    return [_turned(result) if upper else result, info]


@decomposition("_linalg_check_errors")
def _check_errors(info: torch.Tensor, name: str, is_matrix: bool) -> None:
    torch._assert_async((info == 0).all(), f"{name}: a matrix is singular, or not positive definite")


@decomposition("cholesky")
def _old_cholesky(a: torch.Tensor, upper: bool = False) -> torch.Tensor:
    return torch.linalg.cholesky(a, upper=upper)


def _applied(inverse: torch.Tensor, b: torch.Tensor, left: bool) -> torch.Tensor:
    return (inverse @ b.double() if left else b.double() @ inverse).to(b.dtype)


@decomposition("linalg_solve_ex")
def _solve(a: torch.Tensor, b: torch.Tensor, left: bool = True, check_errors: bool = False) -> Any:
    inverse, info = torch.linalg.inv_ex(a.double(), check_errors=check_errors)
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return _applied(inverse, b[..., None], left)[..., 0], info
    return _applied(inverse, b, left), info


@decomposition("linalg_solve_triangular")
def _solve_triangular(
    a: torch.Tensor, b: torch.Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    triangle = a.triu(int(unitriangular)) if upper else a.tril(-int(unitriangular))
    triangle = triangle.double() + torch.eye(a.shape[-1]) if unitriangular else triangle.double()
    return _applied(torch.linalg.inv_ex(triangle)[0], b, left)


@decomposition("triangular_solve")
def _old_solve_triangular(
    b: torch.Tensor, a: torch.Tensor, upper: bool = True, transpose: bool = False, unit: bool = False
) -> Any:
    x = _solve_triangular(a.mT if transpose else a, b, upper != transpose, True, unit)
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


def _from_factor(factor: torch.Tensor, upper: bool) -> torch.Tensor:
    """The inverse of a matrix, from its factor. As in PyTorch, the unused triangle gets the gradient of a full one."""
    lower = (factor.mT if upper else factor).double()
    inverse = torch.linalg.inv_ex(lower - lower.triu(1).detach())[0]
    return inverse.mT @ inverse


@decomposition("cholesky_inverse")
def _cholesky_inverse(factor: torch.Tensor, upper: bool = False) -> torch.Tensor:
    return _from_factor(factor, upper).to(factor.dtype)


@decomposition("cholesky_solve")
def _cholesky_solve(b: torch.Tensor, factor: torch.Tensor, upper: bool = False) -> torch.Tensor:
    return _applied(_from_factor(factor, upper), b, True)
