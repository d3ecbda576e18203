"""PyTorch's dtypes, arrays and symbolic numbers, as Basalt's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size, Symbolic
from basalt_compile.importers.common import known
from basalt_compile.ops import arithmetic, selection, transcendental
from basalt_compile.ops.elementwise import as_node, cast

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DTYPES = {getattr(torch, name): dtype for name, dtype in dtypes.SUPPORTED.items()}


def dtype_of(dtype: torch.dtype) -> DType:
    """Basalt's dtype for one of PyTorch's."""
    if dtype not in _DTYPES:
        advice = ": convert the model with .float()" if dtype.is_floating_point else ""
        raise UnsupportedError(f"the dtype {dtype} is not supported{advice}")
    return _DTYPES[dtype]


def array_of(tensor: torch.Tensor) -> Array:
    """A tensor's values, sharing its memory where they can."""
    dtype_of(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        raise UnsupportedError("only dense tensors that hold their values are supported")
    return shared_array(tensor)


def shared_array(tensor: torch.Tensor) -> Array:
    """`tensor.numpy`, which refuses bfloat16."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy(force=True).view(dtypes.BFLOAT16)
    return tensor.numpy(force=True)


def shared_tensor(array: Array) -> torch.Tensor:
    """`torch.from_numpy`, which refuses bfloat16."""
    if array.dtype == dtypes.BFLOAT16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def _folding(combine: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *terms: functools.reduce(combine, terms)


def _whole(rounding: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: cast(rounding(x), dtypes.INT64)


# By the name of SymPy's class, or of PyTorch's addition to it.
_ON_SIZES: dict[str, Callable[..., Size]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: sizes.product(factors),
    "Max": _folding(sizes.maximum),
    "Min": _folding(sizes.minimum),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), sizes.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}
_ON_NODES: dict[str, Callable[..., Node]] = {
    "Add": _folding(arithmetic.add),
    "Mul": _folding(arithmetic.multiply),
    "Max": _folding(arithmetic.maximum),
    "Min": _folding(arithmetic.minimum),
    "And": _folding(arithmetic.logical_and),
    "Or": _folding(arithmetic.logical_or),
    "Not": arithmetic.logical_not,
    "Abs": arithmetic.absolute,
    "Equality": arithmetic.equal,
    "Unequality": arithmetic.not_equal,
    "StrictLessThan": arithmetic.less,
    "LessThan": arithmetic.less_equal,
    "StrictGreaterThan": arithmetic.greater,
    "GreaterThan": arithmetic.greater_equal,
    "Where": arithmetic.where,
    "ToFloat": lambda x: cast(x, dtypes.FLOAT64),
    "TruncToFloat": arithmetic.trunc,
    "TruncToInt": lambda x: cast(x, dtypes.INT64),
    "RoundToInt": _whole(arithmetic.rint),
    **dict.fromkeys(("FloorToInt", "floor"), _whole(arithmetic.floor)),
    **dict.fromkeys(("CeilToInt", "ceiling"), _whole(arithmetic.ceil)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), arithmetic.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), arithmetic.remainder),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: cast(a, dtypes.FLOAT64) / b),
    **dict.fromkeys(("FloatPow", "Pow"), lambda a, b: transcendental.power(cast(a, dtypes.FLOAT64), b)),
    "PowByNatural": transcendental.power,
    **{
        f"OpaqueUnaryFn_{name}": getattr(transcendental, name)
        for name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
}


def _as_node(value: Any) -> Node:
    if isinstance(value, Node):
        return value
    return as_node(value, {bool: dtypes.BOOL, float: dtypes.FLOAT64}.get(type(value), dtypes.INT64))


class Symbols(dict[Any, Any]):
    """What each of PyTorch's symbols and expressions stands for: a size, or else a number or a rank-0 node."""

    def __missing__(self, expression: Any) -> Any:
        self[expression] = value = self._evaluate(expression)
        return value

    def _evaluate(self, expression: Any) -> Any:
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression.is_Symbol:
            raise UnsupportedError("a size depends on data in a way that is not supported")
        if expression.is_Piecewise:
            (value, condition), *rest = expression.args
            return arithmetic.where(
                self.truth(condition), _as_node(self[value]), _as_node(self[sympy.Piecewise(*rest)])
            )
        name, operands = type(expression).__name__, [self[part] for part in expression.args]
        if all(isinstance(operand, int | Symbolic) for operand in operands):
            if name in _ON_SIZES:
                return _ON_SIZES[name](*operands)
            if name in ("Pow", "PowByNatural") and isinstance(operands[1], int) and operands[1] >= 0:
                return sizes.product([operands[0]] * operands[1])
        if name not in _ON_NODES:
            raise UnsupportedError(f"{expression} cannot be worked out at run time")
        node = _ON_NODES[name](*map(_as_node, operands))
        if node.dtype.kind == "i":
            try:  # such as int(height * 0.5)
                return known.size_list(node, "a size")[0]
            except known.NotKnownError:
                pass
        return node

    def number(self, value: Any) -> Any:
        """A number of PyTorch's, symbolic or not."""
        return self[value.node.expr] if isinstance(value, SYMBOLIC) else value

    def knows(self, value: Any) -> bool:
        """Whether every symbol in a number stands for something."""
        return bool(value.node.expr.free_symbols <= self.keys())

    def truth(self, expression: Any) -> Node:
        """A condition, as a rank-0 bool."""
        return _as_node(self[expression])

    def shape(self, tensor: torch.Tensor) -> Shape:
        """A tensor's shape."""
        return tuple(map(self.size, tensor.shape))

    def size(self, value: Any) -> Size:
        """A whole number of PyTorch's as a size, which a call finds out if it must."""
        number = self.number(value)
        return selection.found(number, "length") if isinstance(number, Node) else number

    def unknown_axes(self, tensor: torch.Tensor) -> list[int]:
        """The axes whose sizes PyTorch could not work out, and has just made symbols for."""
        return [axis for axis, size in enumerate(tensor.shape) if isinstance(size, SYMBOLIC) and not self.knows(size)]

    def learn(self, tensor: torch.Tensor, node: Node) -> None:
        """Take such sizes from the tensor's node."""
        for axis in self.unknown_axes(tensor):
            if (symbol := tensor.shape[axis].node.expr).is_Symbol:
                self[symbol] = node.shape[axis]

    def node_type(self, tensor: torch.Tensor) -> tuple[Shape, DType]:
        """The shape and dtype of a tensor's node. That of a complex one has a last axis for the two parts."""
        return self.shape(tensor) + (2,) * tensor.is_complex(), dtype_of(tensor.dtype.to_real())
