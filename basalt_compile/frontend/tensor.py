"""Tensors, and the bridge that turns a function of nodes into a function of tensors."""

from __future__ import annotations

import enum
import functools
import inspect
import numbers
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import GraphError, ParameterError, ShapeError
from basalt_compile.frontend import habits
from basalt_compile.frontend.dimensions import Dimension
from basalt_compile.frontend.eager import calls, evaluation, tracing, values
from basalt_compile.frontend.eager.tracing import Trace
from basalt_compile.frontend.eager.values import Value
from basalt_compile.frontend.modes import current_switch
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size, Symbolic
from basalt_compile.native.context import Context, common_context, current
from basalt_compile.native.variable import Variable
from basalt_compile.ops import (
    activations,
    arithmetic,
    assembly,
    contraction,
    indexing,
    leaves,
    losses,
    reductions,
    slicing,
    transcendental,
    updating,
    views,
)
from basalt_compile.ops.elementwise import Elementwise, cast


class Follows(enum.Enum):
    """When a readable tensor sees its variables' present values, and not those that they had when it was made."""

    ALWAYS = enum.auto()  # a variable, or a view of one
    IN_MODULES = enum.auto()  # what a module holds, so that a call gives the same whether it is read or compiled


class _Operands:
    """Turns the arrays among one call's arguments into tensors."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._arguments = arguments

    def node(self, value: Any) -> Any:
        """An argument that must be a tensor. Floating-point data is float32, unless it meets a float64 tensor."""
        if value is None or isinstance(value, Tensor):
            return value
        if isinstance(value, Symbolic):
            return Tensor(leaves.scalar(sizes.plain(value), dtypes.INT64))
        if calls.holds_tensors(value):  # reading them would cut their gradients, and fix parameters at today's values
            return _stack(value)
        wide = any(tensor.dtype == dtypes.FLOAT64 for tensor in calls.tensors_in(self._arguments))
        return derived(
            leaves.constant(value, dtypes.FLOAT64 if wide and dtypes.is_float(np.asarray(value).dtype) else None)
        )

    def nodes(self, values: Sequence[Any]) -> list[Any]:
        return [self.node(value) for value in values]

    def operand(self, value: Any) -> Any:
        """An argument that may be a tensor, or stay a number."""
        if type(value) is dtypes.BFLOAT16.type:  # which is no `Number`
            return float(value)
        return value if isinstance(value, numbers.Number | np.bool_ | Symbolic | str) else self.node(value)

    def index(self, value: Any) -> Any:
        """An item of a subscript. As in NumPy, any sequence is an array of indices, even an empty one."""
        if isinstance(value, list | tuple | range):
            return self.node(value if len(value) else np.zeros(0, np.int64))
        return self.node(value) if isinstance(value, np.ndarray) else value

    def other(self, value: Any) -> Any:
        """An argument that is usually not a tensor."""
        return value


def _applied(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], pure: bool = True) -> Any:
    """Call a node function on tensors. On readable ones, a `pure` function is traced once for each signature."""
    tensors = calls.tensors_in([*args, *kwargs.values()])

    def read(trace: Trace) -> int:
        return int(_recorded(trace, tensors).item())

    if all(tensor._readable for tensor in tensors) and (traces := calls.traced(function, args, kwargs, pure, read)):
        return calls.mapped(traces, Trace, lambda trace: _recorded(trace, tensors))
    result = calls.called(function, args, kwargs, [tensor._node for tensor in tensors])
    return calls.mapped(result, Node, lambda node: derived(node, tensors))


def _recorded(trace: Trace, tensors: Sequence[Tensor]) -> Tensor:
    if trace.unchanged is not None:
        return tensors[trace.unchanged]
    context = common_context([trace.context, *[tensor._context for tensor in tensors]])
    result = Tensor(None, context, trace.apply([tensor._now() for tensor in tensors], context))
    if trace.is_view and tensors:
        result._follows = tensors[0]._follows
    return result


_CONVERTERS = {"Node": "node", "Node | None": "node", "Sequence[Node]": "nodes", "Operand": "operand"}


def lift(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of nodes as one of tensors. Its annotations say which arguments are tensors; those also take arrays.

    Unless it is a method or a closure, its result must depend on its arguments alone.
    """
    if isinstance(function, Elementwise):
        by_name: dict[str, str] = {}
        by_position, rest = [], "operand"
    else:
        parameters = inspect.signature(function).parameters.values()
        by_name = {each.name: _CONVERTERS.get(each.annotation, "other") for each in parameters}
        by_position = [by_name[each.name] for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        rest = next((by_name[each.name] for each in parameters if each.kind is each.VAR_POSITIONAL), "other")
    pure = isinstance(function, Elementwise) or (inspect.isfunction(function) and not function.__closure__)

    def lifted(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:  # the commonest call, on readable tensors alone, is the one that must be quick
            key = (function, *[isinstance(value, Tensor) and value._readable for value in args])
            if type(trace := calls.TRACES.get(key)) is Trace:
                return _recorded(trace, args)
        habits.check_keywords(lifted.__name__, kwargs, by_name)
        operands = _Operands([*args, *kwargs.values()])
        kinds = by_position + [rest] * (len(args) - len(by_position))
        positional = [getattr(operands, kind)(value) for kind, value in zip(kinds, args, strict=False)]
        named = {name: getattr(operands, by_name.get(name, "other"))(value) for name, value in kwargs.items()}
        return _applied(function, positional, named, pure)

    if not isinstance(function, Elementwise):
        return functools.wraps(function)(lifted)
    lifted.__name__ = lifted.__qualname__ = function.name
    lifted.__doc__ = f"Elementwise {function.name.replace('_', ' ')}, with NumPy's broadcasting."
    return lifted


def _reflected(operator: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: operator(other, self)


def _methods(*functions: Callable[..., Any]) -> list[Callable[..., Any]]:
    return [lift(function) for function in functions]


def _operators(op: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lift(op), _reflected(lift(op))


def _one_or_many(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 and not isinstance(values[0], numbers.Integral) else values


def _not_in_place(operator: Callable[..., Any]) -> Callable[..., Any]:
    """`weight -= step` would bind the name to a new tensor, and quietly leave the weight as it was."""

    def method(self: Tensor, other: Any) -> Any:
        if (result := operator(self, other))._readable:
            raise ParameterError(f"{self} cannot change in place: use .assign(), or write a = a + b for a new tensor")
        return result

    return method


class Tensor(calls.Argument):
    """A value in a graph, with a shape and a dtype. One that depends on no input can be read and differentiated."""

    __slots__ = ("__weakref__", "_built", "_context", "_follows", "_value")
    __array_ufunc__ = None  # an array on the left defers to the operators below

    def __init__(self, node: Node | None, context: Context | None = None, value: Value | None = None) -> None:
        self._built, self._context, self._value = node, context, value
        self._readable = value.spec if value else None
        self._follows: Follows | None = None

    @property
    def _node(self) -> Node:
        """What `compile` sees, which reads live parameters. A readable tensor builds it only if it is asked for."""
        return self._built or values.node_for(self._now())

    def _now(self) -> Value:
        """What reading the tensor, or a tensor that is made from it now, sees."""
        if self._value is None:
            assert self._built is not None
            if tracing.needs_input(self._built):
                raise GraphError(f"{self} depends on an input, so it has no value: compile it, or run it in a Session")
            twin = derived(self._built)
            self._context, self._value = common_context([self._context, twin._context]), twin._value
            assert self._value is not None
        if self._follows and self._context and (self._follows is Follows.ALWAYS or current_switch.get()):
            self._value = values.refreshed(self._value, self._context)
        return self._value

    def _array(self) -> Array:
        return evaluation.read([self._now()], self._context or current())[0]

    @property
    def shape(self) -> Shape:
        """The size of each axis: an int, or an expression over named dimensions. A plain name equals its string."""
        return self._readable[0] if self._readable else tuple(map(_shown, self._node.shape))

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._readable[1] if self._readable else self._node.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return sizes.product(self._readable[0]) if self._readable else _shown(self._node.count)

    @property
    def name(self) -> str | None:
        """The name of an input, a parameter or a state."""
        return self._built.name if self._built else None

    @property
    def grad(self) -> Tensor | None:
        """A parameter's gradient, summed over the calls of `backward` since `zero_grad`; otherwise None."""
        return None

    def numpy(self) -> Array:
        """A copy of the elements. But for a view of a parameter, they are those of when this tensor was made."""
        return self._array().copy()

    def item(self) -> Any:
        """The only element, as a Python number."""
        self._check_single("item")
        return self._array().item()

    def detach(self) -> Tensor:
        """The elements as new data, with no history: for what a loop carries from step to step."""
        return Tensor(None, self._context, values.data(self._array()))

    def backward(self) -> None:
        """Add this scalar's gradient to the `.grad` of each parameter that it depends on and that is not frozen."""
        self._check_single("backward")
        evaluation.backward(self._now(), self._context or current())

    def _check_single(self, what: str) -> None:
        if self._now() and self.size != 1:
            raise ShapeError(f"{what} needs a tensor of one element, but the shape is {self.shape}: reduce it first")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ParameterError("a tensor cannot be read without a copy")
        return np.array(self._array(), dtype)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    @property
    def T(self) -> Tensor:  # noqa: N802
        """The tensor with its axes reversed."""
        return self.transpose()

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements in another shape. One size may be -1."""
        return _applied(views.reshape, (self, _one_or_many(shape)), {})

    def transpose(self, *axes: Any) -> Tensor:
        """The tensor with its axes in the given order; by default, reversed."""
        if len(axes) == 2 and (self.ndim > 2 or (self.ndim == 2 and axes[0] in (0, -2) and axes[1] in (1, -1))):
            raise ParameterError(
                f"transpose{axes} exchanges two axes in PyTorch, but is the order of all in NumPy: use swapaxes{axes}"
            )
        return _applied(views.transpose, (self, _one_or_many(axes) if axes else None), {})

    def __getitem__(self, key: Any) -> Tensor:
        items = key if isinstance(key, tuple) else (key,)
        return _applied(slicing.getitem, (self, tuple(map(_Operands(items).index, items))), {})

    def __setitem__(self, key: Any, values: Any) -> None:
        raise ParameterError("a tensor cannot change in place: write x = x.at[key].set(values), or w.assign(array)")

    @property
    def at(self) -> _At:
        """`x.at[key].set(values)` and `x.at[key].add(values)` give `x` with the elements of `x[key]` changed."""
        return _At(self)

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise TypeError(f"a tensor of shape {self.shape} has no fixed length: use .shape")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        if not self._readable:
            raise GraphError("what depends on an input or a named size has no truth value: choose with where()")
        self._check_single("a truth value")
        return bool(self.item())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name or self._node.op.name}, shape={self.shape}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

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
    __neg__, __invert__, __abs__ = _methods(arithmetic.negative, arithmetic.invert, arithmetic.absolute)

    astype, squeeze, swapaxes, clip = _methods(cast, views.squeeze, views.swapaxes, arithmetic.clip)
    flatten, unsqueeze = _methods(views.flatten, views.unsqueeze)
    sum, prod, mean, var, std = _methods(
        reductions.sum, reductions.prod, reductions.mean, reductions.var, reductions.std
    )
    max, min, argmax, argmin = _methods(reductions.max, reductions.min, reductions.argmax, reductions.argmin)
    any, all, cumsum, abs = _methods(reductions.any, reductions.all, indexing.cumsum, arithmetic.absolute)
    exp, log, sqrt, tanh = _methods(transcendental.exp, transcendental.log, transcendental.sqrt, transcendental.tanh)
    relu, gelu, silu, sigmoid = _methods(activations.relu, activations.gelu, activations.silu, activations.sigmoid)
    softplus, softmax, log_softmax = _methods(activations.softplus, activations.softmax, activations.log_softmax)
    mse, l1_loss = _methods(losses.mse, losses.l1_loss)


class _At:
    """Some elements of a tensor, about to be changed in a copy of it."""

    def __init__(self, x: Tensor, key: tuple[Any, ...] = ()) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: Any) -> _At:
        if self._key:
            raise ParameterError("at takes all its indices at once: write x.at[i, j], not x.at[i][j]")
        items = key if isinstance(key, tuple) else (key,)
        return _At(self._x, tuple(map(_Operands(items).index, items)))

    def _combined(self, values: Any, how: str) -> Tensor:
        return _applied(updating.updated, (self._x, self._key, _Operands([self._x]).operand(values), how), {})

    def set(self, values: Any) -> Tensor:
        """The tensor with `values` there. Of several for one element, the last counts."""
        return self._combined(values, "set")

    def add(self, values: Any) -> Tensor:
        """The tensor with `values` added there. An index may be repeated."""
        return self._combined(values, "add")


habits.advise(Tensor, habits.OF_TENSORS)


def _shown(size: Size) -> Size:
    return Dimension(size, Tensor) if isinstance(size, Symbolic) else size


_equal, _stack = lift(arithmetic.equal), lift(assembly.stack)


class StoredTensor(Tensor):
    """A parameter or a state: a value that is kept between calls, in its context's memory."""

    __slots__ = ("_variable",)

    def __init__(self, node: Node) -> None:
        self._variable: Variable = node.attrs["variable"]
        super().__init__(node, self._variable.context)
        self._readable, self._follows = (node.shape, node.dtype), Follows.ALWAYS

    def _now(self) -> Value:
        return values.snapshot(self._node)

    @property
    def grad(self) -> Tensor | None:
        """The gradient, summed over the calls of `backward` since `zero_grad`, or None. It can be set."""
        self._variable.context.check_open()
        array = evaluation.GRADIENTS.get(self._variable)
        return None if array is None else Tensor(None, self._context, values.data(array))

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is None:
            evaluation.GRADIENTS.pop(self._variable, None)
            return
        array = dtypes.to_array(value, self.dtype, what="a gradient")
        if array.shape != self.shape:
            raise ShapeError(f"{self._node.describe('the parameter')}, but its new gradient is {array.shape}")
        evaluation.GRADIENTS[self._variable] = array.copy()

    def numpy(self) -> Array:
        """A copy of the value."""
        return self._variable.read()

    def assign(self, array: Any) -> None:
        """Replace the value. Every function compiled over this tensor sees the new one."""
        self._variable.write(dtypes.to_stored(array, self.dtype, f"the new value of {self.name or 'the tensor'}"))

    __iadd__, __isub__ = map(_not_in_place, (Tensor.__add__, Tensor.__sub__))
    __imul__, __itruediv__ = map(_not_in_place, (Tensor.__mul__, Tensor.__truediv__))


_LEAVES: weakref.WeakValueDictionary[Node, Tensor] = weakref.WeakValueDictionary()


def derived(node: Node, operands: Sequence[Tensor] = ()) -> Tensor:
    """The tensor for a node that was built from these operands. An input or a variable has only one."""
    if leaves.is_variable(node):
        return _LEAVES.setdefault(node, StoredTensor(node))
    if node.op is leaves.INPUT:
        return _LEAVES.setdefault(node, Tensor(node))
    context = common_context(operand._context for operand in operands)
    if (array := leaves.constant_value(node)) is not None:
        return Tensor(node, context, values.data(array, node))
    readable = {operand._node: operand for operand in reversed(operands) if operand._readable}
    missing = {operand._node for operand in operands if not operand._readable}
    if (missing and not readable) or tracing.needs_input(node, readable, missing):
        return Tensor(node, context)
    if node in readable:
        return readable[node]
    tensor = _recorded(tracing.cut(node, list(readable)), list(readable.values()))
    tensor._built = tensor._now().node = node
    return tensor


def node_of(value: Any, what: str = "the argument") -> Node:
    """The node of something that must be a tensor."""
    if not isinstance(value, Tensor):
        raise ParameterError(f"{what} must be a tensor, not {type(value).__name__}")
    return value._node
