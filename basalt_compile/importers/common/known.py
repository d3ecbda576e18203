"""Values that are known before a call: constants, and exporters' arithmetic on shapes.

Converters always build nodes. Where one needs a value, such as the shape for Reshape, the nodes are evaluated here:
by their NumPy meaning if all is numbers, and over arrays of symbolic sizes if a named dimension takes part.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes, shapes, sizes, validation, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Family, Node
from basalt_compile.graph.sizes import Size, Symbolic
from basalt_compile.ops import assembly, effects, indexing, leaves, reductions, reference, selection, views
from basalt_compile.ops.elementwise import CAST, cast

MAX_FOLDED = 64  # elements; shapes and lists of pads are this small, and anything larger is left to the compiler
MAX_DENOMINATOR = 1024  # sizes times such fractions are exact in float32
BIND_THEM = ": bind them with constants="


class NotKnownError(UnsupportedError):
    """A value that is needed to build the graph depends on these inputs' values, or on these named dimensions."""

    def __init__(self, message: str, inputs: Iterable[str] = (), dims: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.inputs, self.dims = sorted(set(inputs)), sorted(set(dims))


class _InexactError(Exception):
    """A result cannot be written as a size."""


@dataclass(frozen=True)
class _Ratio:
    """A size that has passed through floats, as in floor(height * 0.5)."""

    above: Size
    below: int


def _ratio(value: Any) -> _Ratio:
    if not isinstance(value, float):
        return value if isinstance(value, _Ratio) else _Ratio(value, 1)
    if not np.isfinite(value) or Fraction(value).denominator > MAX_DENOMINATOR:
        raise _InexactError
    return _Ratio(*value.as_integer_ratio())


def _divide(a: _Ratio, b: _Ratio) -> _Ratio:
    if not isinstance(b.above, int) or b.above <= 0:
        raise _InexactError
    return _Ratio(a.above * b.below, a.below * b.above)


def _positive(a: Size) -> Size:
    """1 where a > 0, and 0 elsewhere."""
    return sizes.minimum(sizes.maximum(a, 0), 1)


def _truncated(a: Size, b: Size) -> Size:
    if not sizes.never_negative(b):
        raise _InexactError
    return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b if b != 0 else 0


_ON_SIZES: dict[str, Callable[..., Size]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "negative": lambda a: -a,
    "floor_divide": sizes.floor_divide,
    "remainder": lambda a, b: a - sizes.floor_divide(a, b) * b if b != 0 else 0,
    "fmod": lambda a, b: a - _truncated(a, b) * b if b != 0 else 0,
    "maximum": sizes.maximum,
    "minimum": sizes.minimum,
    "abs": lambda a: sizes.maximum(a, -a),
    "less": lambda a, b: _positive(b - a),
    "less_equal": lambda a, b: _positive(b - a + 1),
    "equal": lambda a, b: 1 - _positive(a - b) - _positive(b - a),
    "where": lambda condition, a, b: b + condition * (a - b),
}
_ON_TRUTHS: dict[str, Callable[..., Size]] = {
    "invert": lambda a: 1 - a,
    "bitwise_and": lambda a, b: a * b,
    "bitwise_or": lambda a, b: a + b - a * b,
    **{name: _ON_SIZES[name] for name in ("where", "equal", "maximum", "minimum")},
}
_ON_RATIOS: dict[str, Callable[..., _Ratio]] = {
    "add": lambda a, b: _Ratio(a.above * b.below + b.above * a.below, a.below * b.below),
    "subtract": lambda a, b: _Ratio(a.above * b.below - b.above * a.below, a.below * b.below),
    "multiply": lambda a, b: _Ratio(a.above * b.above, a.below * b.below),
    "divide": _divide,
    "floor": lambda a: _Ratio(a.above // a.below, 1),
    "ceil": lambda a: _Ratio(sizes.ceil_divide(a.above, a.below), 1),
}


def _cast_rule(source: dtypes.DType, target: dtypes.DType) -> Callable[[Any], Any]:
    if target == dtypes.BOOL:
        return lambda a: _positive(_ratio(a).above) + _positive(-_ratio(a).above)
    if target.itemsize < 4 or target.kind == "u":
        raise _InexactError
    if dtypes.is_float(target):
        return lambda a: a if dtypes.is_float(source) else _Ratio(a, 1)
    return lambda a: _truncated(_ratio(a).above, _ratio(a).below)


def _element_rule(name: str, dtype: dtypes.DType) -> Callable[..., Any]:
    if dtypes.is_float(dtype) and name in _ON_RATIOS:
        return lambda *values: _ON_RATIOS[name](*map(_ratio, values))
    if rule := {"i": _ON_SIZES, "b": _ON_TRUTHS}.get(dtype.kind, {}).get(name):
        return rule
    raise _InexactError


def _symbolically(node: Node, operands: list[Array]) -> Any:
    op = node.op
    if op is indexing.GATHER and operands[1].dtype != object:
        return np.take(operands[0], operands[1], node.attrs["axis"])
    objects = [(array.astype(int) if array.dtype == bool else array).astype(object) for array in operands]
    if op.reference and (op.family is Family.VIEW or op is assembly.CONCATENATE):
        return op.reference(*objects, **node.attrs)
    if isinstance(op, reductions.Reduction):
        combine = np.frompyfunc(_element_rule(op.combine.name, node.dtype), 2, 1)
        for axis in node.attrs["axes"]:
            objects[0] = combine.reduce(objects[0], axis, keepdims=True)
        return objects[0]
    source = node.inputs[-1].dtype
    rule = _cast_rule(source, node.dtype) if op is CAST else _element_rule(op.name, source)
    return np.frompyfunc(rule, len(objects), 1)(*objects)


def _plain(element: Any) -> Any:
    return element.above / element.below if isinstance(element, _Ratio) and isinstance(element.above, int) else element


def _evaluate(node: Node, operands: list[Any]) -> Array | None:
    if node.op is leaves.SIZE:
        exact = node.dtype.itemsize >= 4 and node.dtype.kind != "u"
        return np.array(node.attrs["size"], object) if exact else None
    if node.op.family is Family.LEAF:
        return leaves.constant_value(node)
    if any(array is None for array in operands) or node.op.reference is None or walk.dimension_names([node]):
        return None
    if node.op is effects.GUARD:
        return operands[0] if operands[1].dtype == bool and operands[1] else None
    if all(array.dtype != object for array in operands):
        return reference.apply(node, operands, {})
    try:
        result = np.asarray(_symbolically(node, operands), object)
    except _InexactError:
        return None
    elements = [_plain(element) for element in result.flat]
    if any(isinstance(element, Symbolic | _Ratio) for element in elements):
        return result
    return np.array(elements).astype(node.dtype).reshape(result.shape)


_VALUES: weakref.WeakKeyDictionary[Node, Array | None] = weakref.WeakKeyDictionary()
_SMALL: weakref.WeakKeyDictionary[Node, bool] = weakref.WeakKeyDictionary()


def _remembered(root: Node, memory: Any, compute: Callable[[Node, list[Any]], Any]) -> Any:
    for node in walk.ordered([root], stop_at=memory):
        if node not in memory:
            memory[node] = compute(node, [memory[operand] for operand in node.inputs])
    return memory[root]


def value(node: Node) -> Array | None:
    """The node's array, if it depends on no input, parameter or named dimension."""
    array = _remembered(node, _VALUES, _evaluate)
    return None if array is None or array.dtype == object else array


def not_known(node: Node, what: str) -> NotKnownError:
    """The error for a node whose value is needed, which says what would make it known."""
    nodes = walk.ordered([node])
    inputs = [str(leaf.name) for leaf in nodes if leaf.op is leaves.INPUT]
    dims = () if inputs else validation.given_dimensions(nodes)
    if inputs:
        cause = f"the values of {', '.join(map(repr, inputs))}{BIND_THEM}"
    elif dims:
        cause = f"the size of {', '.join(map(repr, sorted(dims)))}: fix it with dims="
    else:
        cause = "a parameter, a random draw or an index that is out of range"
    return NotKnownError(f"{what} must be known when the model is imported, but depends on {cause}", inputs, dims)


def array(node: Node, what: str) -> Array:
    """The node's array, which must be known. `what` names it in the error."""
    if (result := value(node)) is None:
        raise not_known(node, what)
    return result


def integers(node: Node, what: str) -> list[int]:
    """The node's elements, which must be known numbers."""
    return [int(element) for element in array(node, what).flat]


def size_list(node: Node, what: str) -> list[Size]:
    """The node's elements as sizes, which may be symbolic."""
    result = _remembered(node, _VALUES, _evaluate)
    if result is None:
        raise not_known(node, what)
    elements = [e.above if isinstance(e, _Ratio) and e.below == 1 else _plain(e) for e in result.flat]
    if any(isinstance(element, _Ratio) for element in elements):
        raise not_known(node, what)
    return [element if isinstance(element, Symbolic) else int(element) for element in elements]


def _scalars(node: Node, done: dict[Node, Array]) -> Array:
    """A short tensor as an array of rank-0 nodes, each of which reads only what its own element needs."""
    if node not in done:
        short = all(isinstance(x.count, int) and x.count <= MAX_FOLDED for x in node.inputs)
        apart = short and not walk.dimension_names([node]) and value(node) is None
        if apart and node.op.reference and (node.op.family is Family.VIEW or node.op is assembly.CONCATENATE):
            result = node.op.reference(*(_scalars(x, done) for x in node.inputs), **node.attrs)
        elif apart and node.op.family is Family.ELEMENTWISE and node.count != 1:
            each = np.broadcast_arrays(*(_scalars(x, done) for x in node.inputs))
            result = [node.with_inputs(operands) for operands in zip(*(array.flat for array in each), strict=True)]
        else:
            flat = views.reshape(node, (node.count,))
            parts = [views.slice_axis(flat, 0, at, 1) for at in range(fixed(node.count, "the number of values"))]
            result = [views.reshape(node if node.count == 1 else part, ()) for part in parts]
        done[node] = np.array(result, object).reshape([fixed(size, "the number of values") for size in node.shape])
    return done[node]


def sizes_or_data(node: Node, what: str) -> list[Size | Node]:
    """The node's elements: as sizes where they are known, and otherwise as int64 nodes of rank 0."""

    def element(scalar: Node) -> Size | Node:
        try:
            return size_list(scalar, what)[0]
        except NotKnownError:
            return cast(scalar, dtypes.INT64)

    try:
        return list(size_list(node, what))
    except NotKnownError:
        return [element(scalar) for scalar in _scalars(node, {}).flat]


def length(element: Size | Node) -> Size:
    """One of those as a size, which a call finds out if it must."""
    return selection.found(element, "length") if isinstance(element, Node) else element


def lengths(node: Node, what: str) -> list[Size]:
    """The node's elements as sizes, which may depend on data. Those that do must not be negative."""
    return [length(element) for element in sizes_or_data(node, what)]


def fixed(size: Size, what: str) -> int:
    """A size that must be a number."""
    if isinstance(size, Symbolic):
        raise not_known(leaves.scalar(size, dtypes.INT64), what)
    return size


def from_sizes(values: Sequence[Size]) -> Node:
    """Sizes as an int64 vector."""
    if shapes.is_static(values):
        return leaves.constant(np.array(values, np.int64))
    return assembly.stack([leaves.scalar(size, dtypes.INT64) for size in values])


def _is_small(node: Node, operands: list[bool]) -> bool:
    return isinstance(node.count, int) and node.count <= MAX_FOLDED and node.op is not leaves.IOTA and all(operands)


def folded(node: Node) -> Node:
    """A constant or a size in place of a short piece of shape arithmetic; any other node as it is."""
    if (
        not node.inputs
        or not (not dtypes.is_float(node.dtype) or node.count == 1)
        or not _remembered(node, _SMALL, _is_small)
    ):
        return node
    if (result := value(node)) is not None:
        return leaves.constant(result, node.dtype)
    if node.count == 1 and node.dtype.kind == "i" and (symbolic := _VALUES[node]) is not None:
        return views.reshape(leaves.scalar(symbolic.item(), node.dtype), node.shape)
    return node
