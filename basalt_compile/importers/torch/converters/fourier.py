"""Complex numbers inside a model, as in rotary embeddings and spectrograms, and Fourier transforms by a table.

The node of a complex tensor has a last axis of 2. Only the converters here see that: every other operator is computed
on the real and the imaginary parts, as `on_parts` says.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.torch.registry import Call, Operator, Rule, converter
from basalt_compile.ops import assembly, leaves, slicing, views
from basalt_compile.ops.contraction import contract

MAX_LENGTH = 4096  # the table grows with its square


@converter("view_as_real", "view_as_complex")
def _same(call: Call, x: Node) -> Node:
    call.memory.storage(call.arguments[0]).sealed = True
    return x


@converter("complex")
def _complex(call: Call, real: Node, imaginary: Node) -> Node:
    return assembly.stack([views.broadcast_to(part, call.shape) for part in (real, imaginary)], -1)


def _transformed(
    x: Node, axis: int, length: Any, kept: Any, forward: bool, norm: int, real_result: bool = False
) -> Node:
    """A transform of `length` points along an axis, of which `kept` results are wanted. x is [..., 1 or 2]."""
    length, given, kept = (known.fixed(size, "a transform's length") for size in (length, x.shape[axis], kept))
    if length > MAX_LENGTH:
        raise UnsupportedError(f"it is not supported for more than {MAX_LENGTH} points")
    table = np.exp(np.outer(np.arange(given), np.arange(kept)) % length * ((-2j if forward else 2j) * np.pi / length))
    table /= (1, np.sqrt(length), length)[norm]
    if real_result:  # each frequency that has a mirror image stands for both
        table *= np.where(2 * np.arange(given) % length == 0, 1, 2)[:, None]
    parts = np.array([[table.real, table.imag], [-table.imag, table.real]])[: x.shape[-1], : 1 if real_result else 2]
    weights = leaves.constant(parts.transpose(2, 0, 3, 1), x.dtype)
    return views.moveaxis(contract(views.moveaxis(x, axis, -2), weights, 0, 2), -2, axis)


@converter("_fft_c2c")
def _fft(call: Call, x: Node, dims: Sequence[int], norm: int, forward: bool) -> Node:
    for axis in dims:
        x = _transformed(x, axis, x.shape[axis], x.shape[axis], forward, norm)
    return x


@converter("_fft_r2c")
def _real_fft(call: Call, x: Node, dims: Sequence[int], norm: int, onesided: bool) -> Node:
    last = dims[-1]
    return _fft(
        call,
        _transformed(views.expand_dims(x, -1), last, x.shape[last], call.shape[last], True, norm),
        dims[:-1],
        norm,
        True,
    )


@converter("_fft_c2r")
def _inverse_real_fft(call: Call, x: Node, dims: Sequence[int], norm: int, length: Any) -> Node:
    half = slicing.slice_range(_fft(call, x, dims[:-1], norm, False), dims[-1], 0, length // 2 + 1)
    return views.squeeze(_transformed(half, dims[-1], length, length, False, norm, True), -1)


def _parts(z: Any) -> tuple[Any, Any]:
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, 0)
    return torch.view_as_real(z).unbind(-1) if z.is_complex() else (z, torch.zeros_like(z))


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    dtype = torch.promote_types(real.dtype, imaginary.dtype)
    return torch.complex(real.to(dtype), imaginary.to(dtype))


def _linear(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    """An operator that only moves or adds up its first operand does so to each part."""
    if any(
        isinstance(x, complex | torch.dtype) or (isinstance(x, Tensor) and x.is_complex())
        for x in pytree.tree_leaves((args[1:], kwargs))
    ):
        return NotImplemented
    sides = [
        operator(pytree.tree_map(lambda z, side=side: _parts(z)[side], args[0]), *args[1:], **kwargs) for side in (0, 1)
    ]
    return pytree.tree_map(_joined, *sides)


def _product(multiply: Callable[..., Tensor], x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = _parts(x), _parts(y)
    if not isinstance(y, complex) and not (isinstance(y, Tensor) and y.is_complex()):
        return _joined(multiply(a, c), multiply(b, c))
    return _joined(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _quotient(x: Any, y: Any) -> Tensor:
    c, d = _parts(y)
    if isinstance(y, complex) or (isinstance(y, Tensor) and y.is_complex()):
        x, c = x * (y.conjugate() if isinstance(y, complex) else y.conj()), c * c + d * d
    return _joined(*(part / c for part in _parts(x)))


def _sum(sign: int, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    return _joined(
        *(a + b if sign > 0 else a - b for a, b in zip(_parts(x), _parts(y if alpha == 1 else y * alpha), strict=True))
    )


def _converted(x: Tensor, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    dtype = dtype or x.dtype
    if not dtype.is_complex:
        return x.abs() != 0 if dtype == torch.bool else _parts(x)[0].to(dtype, copy=True)
    return _joined(*(part.to(dtype.to_real()) for part in _parts(x)))


def _polar(size: Tensor, angle: Tensor) -> Tensor:
    return _joined(size * angle.cos(), size * angle.sin())


_LINEAR = (
    *("alias", "clone", "detach", "lift_fresh", "lift_fresh_copy", "neg", "sum", "mean", "cumsum"),
    *("view", "_unsafe_view", "reshape", "_reshape_alias", "expand", "squeeze", "unsqueeze", "permute", "transpose"),
    *("t", "slice", "select", "split", "split_with_sizes", "unbind", "cat", "stack", "flip", "roll", "repeat"),
    *("index", "index_select", "gather"),
)
_RULES: dict[str, Rule] = {
    **{name: functools.partial(_product, getattr(torch, name)) for name in ("mul", "mm", "bmm", "matmul")},
    **dict.fromkeys(("_conj", "_conj_physical"), lambda z: _joined(_parts(z)[0], -_parts(z)[1])),
    "_to_copy": _converted,
    "abs": lambda z: torch.linalg.vector_norm(torch.view_as_real(z), dim=-1),
    "add": functools.partial(_sum, 1),
    "angle": lambda z: torch.atan2(*_parts(z)[::-1]),
    "div": _quotient,
    "exp": lambda z: _polar(_parts(z)[0].exp(), _parts(z)[1]),
    "polar": _polar,
    "sub": functools.partial(_sum, -1),
}
CONVERTED = ("view_as_real", "view_as_complex", "complex", "_fft_c2c", "_fft_r2c", "_fft_c2r")


def on_parts(operator: Operator) -> Rule | None:
    """How to compute an operator on complex tensors from their parts."""
    name = operator.overloadpacket.__name__
    return functools.partial(_linear, operator) if name in _LINEAR else _RULES.get(name)
