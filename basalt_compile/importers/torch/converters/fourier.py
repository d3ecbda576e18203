"""Complex numbers inside a model, as in rotary embeddings and spectrograms, and their Fourier transforms.

The node of a complex tensor has a last axis of 2. Only the converters here see that: every other operator is computed
on the real and the imaginary parts, as `on_parts` says.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.torch.registry import Call, Operator, Rule, converter
from basalt_compile.ops import assembly, fourier, leaves, views
from basalt_compile.ops.transcendental import sqrt


@converter("view_as_real", "view_as_complex")
def _same(call: Call, x: Node) -> Node:
    call.memory.storage(call.arguments[0]).sealed = True
    return x


@converter("complex")
def _complex(call: Call, real: Node, imaginary: Node) -> Node:
    return assembly.stack([views.broadcast_to(part, call.shape) for part in (real, imaginary)], -1)


def _transformed(x: Node, axis: int, length: Size, norm: int, *, inverse: bool, onesided: bool = False) -> Node:
    """`norm` is the power of the length's root to divide by."""
    y, count = fourier.transform(x, axis, length, inverse=inverse, onesided=onesided), leaves.scalar(length, x.dtype)
    return y / (count if norm == 2 else sqrt(count)) if norm else y


@converter("_fft_c2c")
def _fft(call: Call, x: Node, dims: Sequence[int], norm: int, forward: bool) -> Node:
    for axis in dims:
        x = _transformed(x, axis, x.shape[axis], norm, inverse=not forward)
    return x


@converter("_fft_r2c")
def _real_fft(call: Call, x: Node, dims: Sequence[int], norm: int, onesided: bool) -> Node:
    *others, last = dims
    y = _transformed(views.expand_dims(x, -1), last, x.shape[last], norm, inverse=False, onesided=onesided)
    return _fft(call, y, others, norm, True)


@converter("_fft_c2r")
def _inverse_real_fft(call: Call, x: Node, dims: Sequence[int], norm: int, length: Size) -> Node:
    *others, last = dims
    y = _transformed(_fft(call, x, others, norm, False), last, length, norm, inverse=True, onesided=True)
    return views.squeeze(y, -1)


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
