"""Tensors, and the bridge that turns a function of nodes into a function of tensors."""

from __future__ import annotations

import functools
import inspect
import numbers
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from basalt_compile.errors import GraphError, ParameterError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size, Symbolic
from basalt_compile.native.context import Context, common_context
from basalt_compile.native.variable import Variable
from basalt_compile.ops import (
    activations,
    arithmetic,
    contraction,
    indexing,
    leaves,
    losses,
    reductions,
    slicing,
    transcendental,
    views,
)
from basalt_compile.ops.elementwise import Elementwise, cast


class _Operands:
    """Turns one call's arguments into nodes, and its results into tensors."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        flat = (item for value in arguments for item in (value if isinstance(value, list | tuple) else (value,)))
        self.tensors = [item for item in flat if isinstance(item, Tensor)]

    def node(self, value: Any) -> Any:
        """An argument that must be a tensor. Floating-point data is float32, unless it meets a float64 tensor."""
        if isinstance(value, Tensor):
            return value._node
        if value is None:
            return None
        if isinstance(value, Symbolic):
            return leaves.scalar(value, dtypes.INT64)
        wide = any(tensor.dtype == dtypes.FLOAT64 for tensor in self.tensors)
        return leaves.constant(value, dtypes.FLOAT64 if wide and np.asarray(value).dtype.kind == "f" else None)

    def nodes(self, values: Sequence[Any]) -> list[Node]:
        return [self.node(value) for value in values]

    def operand(self, value: Any) -> Any:
        """An argument that may be a tensor, or stay a number."""
        return value if isinstance(value, numbers.Number | np.bool_ | Symbolic | str) else self.node(value)

    def other(self, value: Any) -> Any:
        """An argument that is usually not a tensor."""
        return value._node if isinstance(value, Tensor) else value

    def result(self, value: Any) -> Any:
        if isinstance(value, Node):
            return derived(value, self.tensors)
        return type(value)(map(self.result, value)) if isinstance(value, list | tuple) else value


_CONVERTERS = {"Node": "node", "Node | None": "node", "Sequence[Node]": "nodes", "Operand": "operand"}


def lift(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of nodes as one of tensors. Its annotations say which arguments are tensors; those also take arrays."""
    if isinstance(function, Elementwise):
        by_name: dict[str, str] = {}
        by_position, rest = [], "operand"
    else:
        parameters = inspect.signature(function).parameters.values()
        by_name = {each.name: _CONVERTERS.get(each.annotation, "other") for each in parameters}
        by_position = [by_name[each.name] for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        rest = next((by_name[each.name] for each in parameters if each.kind is each.VAR_POSITIONAL), "other")

    def lifted(*args: Any, **kwargs: Any) -> Any:
        operands = _Operands([*args, *kwargs.values()])
        kinds = by_position + [rest] * (len(args) - len(by_position))
        positional = [getattr(operands, kind)(value) for kind, value in zip(kinds, args, strict=False)]
        named = {name: getattr(operands, by_name.get(name, "other"))(value) for name, value in kwargs.items()}
        return operands.result(function(*positional, **named))

    if not isinstance(function, Elementwise):
        return functools.wraps(function)(lifted)
    lifted.__name__ = lifted.__qualname__ = function.name
    lifted.__doc__ = f"Elementwise {function.name.replace('_', ' ')}, with NumPy's broadcasting."
    return lifted


def _reflected(operator: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: operator(other, self)


def _operators(op: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lift(op), _reflected(lift(op))


def _one_or_many(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 and not isinstance(values[0], numbers.Integral) else values


class Tensor:
    """A value in a graph. It has a shape and a dtype; its elements exist when a compiled function runs."""

    __slots__ = ("__weakref__", "_context", "_node")
    __array_ufunc__ = None  # an array on the left defers to the operators below

    def __init__(self, node: Node, context: Context | None = None) -> None:
        self._node, self._context = node, context

    @property
    def shape(self) -> Shape:
        """The size of each axis: an int, or an expression over named dimensions. A plain name equals its string."""
        return self._node.shape

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._node.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._node.rank

    @property
    def size(self) -> Size:
        """The number of elements."""
        return self._node.count

    @property
    def name(self) -> str | None:
        """The name of an input, a parameter or a state."""
        return self._node.name

    @property
    def T(self) -> Tensor:  # noqa: N802
        """The tensor with its axes reversed."""
        return self.transpose()

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements in another shape. One size may be -1."""
        return derived(views.reshape(self._node, _one_or_many(shape)), [self])

    def transpose(self, *axes: Any) -> Tensor:
        """The tensor with its axes in the given order; by default, reversed."""
        return derived(views.transpose(self._node, _one_or_many(axes) if axes else None), [self])

    def flatten(self) -> Tensor:
        """The elements along one axis."""
        return self.reshape((self.size,))

    def __getitem__(self, key: Any) -> Tensor:
        items = key if isinstance(key, tuple) else (key,)
        operands = _Operands(items)
        nodes = [operands.node(item) if isinstance(item, Tensor | list | np.ndarray) else item for item in items]
        return derived(slicing.getitem(self._node, tuple(nodes)), [self, *operands.tensors])

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise TypeError(f"a tensor of shape {self.shape} has no fixed length: use .shape")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise GraphError(
            "a tensor has no truth value while its graph is built: choose with where(), or read it with .item()"
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name or self._node.op.name}, shape={self.shape}, dtype={self.dtype})"

    def __pos__(self) -> Tensor:
        return self

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else _equal(self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else ~_equal(self, other)

    __hash__ = object.__hash__
    __add__, __radd__ = _operators(arithmetic.add)
    __sub__, __rsub__ = _operators(arithmetic.subtract)
    __mul__, __rmul__ = _operators(arithmetic.multiply)
    __truediv__, __rtruediv__ = _operators(arithmetic.divide)
    __floordiv__, __rfloordiv__ = _operators(arithmetic.floor_divide)
    __mod__, __rmod__ = _operators(arithmetic.remainder)
    __pow__, __rpow__ = _operators(transcendental.power)
    __matmul__, __rmatmul__ = _operators(contraction.matmul)
    __and__, __rand__ = _operators(arithmetic.bitwise_and)
    __or__, __ror__ = _operators(arithmetic.bitwise_or)
    __xor__, __rxor__ = _operators(arithmetic.bitwise_xor)
    __lshift__, __rlshift__ = _operators(arithmetic.left_shift)
    __rshift__, __rrshift__ = _operators(arithmetic.right_shift)
    __lt__, __gt__ = _operators(arithmetic.less)
    __le__, __ge__ = _operators(arithmetic.less_equal)
    __neg__, __invert__, __abs__ = map(lift, (arithmetic.negative, arithmetic.invert, arithmetic.absolute))

    astype, squeeze, swapaxes, clip = map(lift, (cast, views.squeeze, views.swapaxes, arithmetic.clip))
    sum, prod, mean, var, std = map(
        lift, (reductions.sum, reductions.prod, reductions.mean, reductions.var, reductions.std)
    )
    max, min, argmax, argmin = map(lift, (reductions.max, reductions.min, reductions.argmax, reductions.argmin))
    any, all, cumsum, abs = map(lift, (reductions.any, reductions.all, indexing.cumsum, arithmetic.absolute))
    exp, log, sqrt, tanh = map(lift, (transcendental.exp, transcendental.log, transcendental.sqrt, transcendental.tanh))
    relu, gelu, silu, sigmoid = map(lift, (activations.relu, activations.gelu, activations.silu, activations.sigmoid))
    softplus, softmax, log_softmax = map(lift, (activations.softplus, activations.softmax, activations.log_softmax))
    mse, l1_loss = map(lift, (losses.mse, losses.l1_loss))


_equal = lift(arithmetic.equal)


class StoredTensor(Tensor):
    """A parameter or a state: a value that is kept between calls, in its context's memory."""

    __slots__ = ()

    @property
    def _variable(self) -> Variable:
        variable: Variable = self._node.attrs["variable"]
        return variable

    def numpy(self) -> Array:
        """A copy of the value."""
        return self._variable.read()

    def assign(self, array: Any) -> None:
        """Replace the value. Every function compiled over this tensor sees the new one."""
        self._variable.write(array)


_LEAVES: weakref.WeakValueDictionary[Node, Tensor] = weakref.WeakValueDictionary()


def derived(node: Node, operands: Sequence[Tensor] = ()) -> Tensor:
    """The tensor for a node that was built from these operands. An input or a variable has only one."""
    if leaves.is_variable(node):
        return _LEAVES.setdefault(node, StoredTensor(node, node.attrs["variable"].context))
    if node.op is leaves.INPUT:
        return _LEAVES.setdefault(node, Tensor(node))
    return Tensor(node, common_context(operand._context for operand in operands))


def node_of(value: Any, what: str = "the argument") -> Node:
    """The node of something that must be a tensor."""
    if not isinstance(value, Tensor):
        raise ParameterError(f"{what} must be a tensor, not {type(value).__name__}")
    return value._node
