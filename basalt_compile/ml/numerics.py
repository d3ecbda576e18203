"""What fitting shares. Whatever visits every row is a compiled graph; NumPy sees only what is as small as the model.

The graphs name all of their dimensions and take every number as an input, so each is compiled once for all data.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, import_extra
from basalt_compile.frontend import leaves
from basalt_compile.frontend.function import Function, compile
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.dtypes import Array
from basalt_compile.native import context

EPSILON = float(np.finfo(np.float64).eps)
REMEMBERED_STEPS = 20  # by L-BFGS


def compiled(**shapes: tuple[str, ...]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn a function of float64 tensors with these shapes into one of arrays, compiled on first use in a context."""

    def decorate(build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.lru_cache(maxsize=2)
        def function(owner: context.Context) -> Function:
            inputs = [leaves.input(name, shape, "float64") for name, shape in shapes.items()]
            return compile(inputs, build(*inputs))

        return functools.wraps(build)(lambda *arrays: function(context.current())(*arrays))

    return decorate


@compiled(x=("rows", "columns"), weights=("rows",), origin=("columns",))
def _moments(x: Tensor, weights: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    shares, shifted = (weights / weights.sum())[:, None], x - origin
    mean = (shifted * shares).sum(0)
    return origin + mean, ((shifted - mean) ** 2 * shares).sum(0)


def moments(x: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted mean and variance of each column. Measured from one of the rows, a constant column has exactly 0."""
    return _moments(x, weights, x[np.argmax(weights)])


@compiled(x=("rows", "columns"), center=("columns",), scales=("rows",))
def _centered(x: Tensor, center: Tensor, scales: Tensor) -> Tensor:
    return (x - center) * scales[:, None]


@compiled(x=("rows", "columns"), center=("columns",), basis=("columns", "axes"))
def project(x: Tensor, center: Tensor, basis: Tensor) -> Tensor:
    """The rows, from another origin and along other axes."""
    return (x - center) @ basis


@compiled(x=("rows", "columns"))
def _gram(x: Tensor) -> Tensor:
    return x.T @ x


def compress(x: Array, weights: Array, center: Array) -> Array:
    """A matrix R with no more rows than columns, and with the same RᵀR as the centred and weighted rows.

    Forming RᵀR loses half the digits of nearly dependent columns, so a second pass repeats it along the axes that the
    first found, where the columns are nearly orthonormal. That is as accurate as a QR decomposition.
    """
    rows = _centered(x, center, np.sqrt(weights))
    if x.shape[0] <= x.shape[1]:
        return rows
    gram = _gram(rows)
    if not np.isfinite(gram).all():
        raise ParameterError("the data is too large to square in float64: scale it down")
    lengths = np.sqrt(np.diag(gram))
    divisors = np.where(lengths > 0, lengths, 1)
    squares, axes = np.linalg.eigh(gram / divisors / divisors[:, None])
    stretch = np.sqrt(np.maximum(squares, EPSILON * len(squares)))
    squares, turn = np.linalg.eigh(_gram(project(rows, np.zeros_like(center), axes / divisors[:, None] / stretch)))
    return (turn * np.sqrt(np.maximum(squares, 0))).T @ (axes * stretch).T * lengths


@functools.cache
def _thread_pools() -> Any:
    """Those of the libraries that are loaded once SciPy's optimizers are. Finding them takes milliseconds."""
    return import_extra("threadpoolctl", "sklearn").ThreadpoolController()


def minimize(
    objective: Callable[[Array], tuple[float, Array]], start: Array, tolerance: float, most_steps: int
) -> tuple[Array, int, bool]:
    """The minimum of a convex function with a gradient, by L-BFGS; the steps taken; and whether they sufficed."""

    def flattened(point: Array) -> tuple[float, Array]:
        value, gradient = objective(point.reshape(start.shape))
        return value, gradient.ravel()

    if not start.size:
        return start, 1, True
    # It also ends where rounding hides whatever is left to gain. Only status 1 says that the steps ran out.
    options = {"maxcor": REMEMBERED_STEPS, "gtol": tolerance, "ftol": EPSILON, "maxiter": most_steps, "maxfun": np.inf}
    optimize = import_extra("scipy.optimize", "sklearn")
    with _thread_pools().limit(limits=1, user_api="blas"):  # its idle threads would spin against the objective's
        result = optimize.minimize(flattened, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    return result.x.reshape(start.shape), int(result.nit), result.status != 1
