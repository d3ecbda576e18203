"""PyTorch's ways of starting a weight. Each replaces a parameter's value, and returns the parameter.

Fans and rows are those of the weight as PyTorch holds it, so a dense one counts as [out, in]. The draws come from the
context's seeds.
"""

from __future__ import annotations

import math
import numbers
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend.tensor import StoredTensor, Tensor
from basalt_compile.nn.state_dicts import tied_to

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = ("linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def _stored(tensor: Tensor) -> StoredTensor:
    stored = tensor if isinstance(tensor, StoredTensor) else tied_to(tensor) if isinstance(tensor, Tensor) else None
    if stored is None:
        raise ParameterError(f"nn.init takes a parameter or a state, such as layer.weight, not {tensor!r}")
    return stored


def _shape(tensor: Tensor) -> tuple[int, ...]:
    variable = _stored(tensor)._variable
    return variable.shape[:: -1 if variable.role == "dense" else 1]


def _assigned(tensor: Tensor, array: Any) -> Tensor:
    stored, whole = _stored(tensor), np.broadcast_to(array, _shape(tensor))
    stored.assign(whole.T if stored._variable.role == "dense" else whole)
    return tensor


def _generator(tensor: Tensor) -> np.random.Generator:
    return _stored(tensor)._variable.context.generator()


def _check(holds: Callable[[], bool], requirement: str, **values: Any) -> None:
    if not all(isinstance(value, numbers.Real) and value == value for value in values.values()) or not holds():
        raise ParameterError(f"nn.init needs {requirement}, but was given {values}")


def _fans(tensor: Tensor) -> dict[str, int]:
    if len(shape := _shape(tensor)) < 2:
        raise ShapeError(f"a weight needs two axes to have fans, but {tensor._node.describe('the tensor')}")
    return {"fan_in": max(math.prod(shape[1:]), 1), "fan_out": max(shape[0] * math.prod(shape[2:]), 1)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The scale that keeps the variance through an activation. `param` is the slope of leaky_relu."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ParameterError(f"there is no gain for {nonlinearity!r}, only for leaky_relu, {', '.join(_GAINS)}")
    return _GAINS[nonlinearity]


def constant_(tensor: Tensor, val: float) -> Tensor:
    """One value."""
    return _assigned(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    """Zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Ones."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix, or as much of it as fits."""
    if len(shape := _shape(tensor)) != 2:
        raise ShapeError(f"eye_ takes a matrix, but {tensor._node.describe('the tensor')}")
    return _assigned(tensor, np.eye(shape[0], shape[1]))


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Uniform draws from a to b."""
    _check(lambda: 0 <= b - a < math.inf, "finite bounds in order", a=a, b=b)
    return _assigned(tensor, _generator(tensor).uniform(a, b, _shape(tensor)))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Normal draws."""
    _check(lambda: std >= 0 and math.isfinite(mean + std), "a finite std that is not negative", mean=mean, std=std)
    return _assigned(tensor, _generator(tensor).normal(mean, std, _shape(tensor)))


def trunc_normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Tensor:
    """Normal draws that lie from a to b, which are values and not deviations."""
    _check(lambda: std > 0 and math.isfinite(mean + std) and a < b, "std > 0 and a < b", mean=mean, std=std, a=a, b=b)
    normal, generator = statistics.NormalDist(mean, std), _generator(tensor)
    values = generator.normal(mean, std, _shape(tensor))
    outside = (values < a) | (values > b)
    # Those are drawn again through the inverse of the distribution function, which is exact but slow.
    shares = generator.uniform(normal.cdf(a), normal.cdf(b), outside.sum()).clip(1e-300, 1 - 1e-16)
    values[outside] = np.clip([normal.inv_cdf(share) for share in shares.tolist()], a, b)
    return _assigned(tensor, values)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Uniform draws with a variance of gain² · 2 / (fan_in + fan_out)."""
    bound = gain * math.sqrt(6 / sum(_fans(tensor).values()))
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Normal draws with a variance of gain² · 2 / (fan_in + fan_out)."""
    return normal_(tensor, 0, gain * math.sqrt(2 / sum(_fans(tensor).values())))


def _kaiming_deviation(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in (fans := _fans(tensor)):
        raise ParameterError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode])


def kaiming_uniform_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Uniform draws with a variance of gain² / fan."""
    bound = math.sqrt(3) * _kaiming_deviation(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Normal draws with a variance of gain² / fan."""
    return normal_(tensor, 0, _kaiming_deviation(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """A random matrix of orthonormal rows or columns, whichever are fewer. Axes after the first count as one."""
    columns, shape = _fans(tensor)["fan_in"], _shape(tensor)
    q, r = np.linalg.qr(_generator(tensor).standard_normal(sorted((shape[0], columns), reverse=True)))
    q *= gain * np.sign(np.diag(r))  # without the signs, the distribution is not uniform
    return _assigned(tensor, (q.T if shape[0] < columns else q).reshape(shape))
