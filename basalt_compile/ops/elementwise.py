"""How an elementwise primitive is declared and applied: promotion, broadcasting, and the cast."""

from __future__ import annotations

import functools
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, rules, shapes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Symbolic
from basalt_compile.ops import leaves, views

Operand: TypeAlias = Any  # a node, a number or a size


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Elementwise(Op):
    """An elementwise primitive. Calling it promotes and broadcasts the operands, which may be numbers or sizes.

    `c` maps dtype kinds (some of "biuf") to a C expression, and so says which the op accepts. In it {0}, {1}... are
    the operands, {t} their C type, {u} an unsigned type in which they wrap, {bits} their width and {f} libm's suffix.
    `vector` maps dtype names to an expression over vectors; where there is none, `c` is applied to each lane.
    `cost` is the rough number of cycles for a vector.
    """

    c: Mapping[str, str]
    vector: Mapping[str, str]
    cost: int = 1
    conditions: int = 0  # how many leading operands are bool, and stay out of the promotion

    @functools.cached_property
    def arity(self) -> int:
        """The number of operands."""
        return len(set(re.findall(r"\{(\d)\}", " ".join(self.c.values()))))

    def __call__(self, *operands: Any) -> Node:
        """Apply the primitive."""
        if len(operands) != self.arity:
            raise ParameterError(f"{self.name} takes {self.arity} operand{'s' * (self.arity > 1)}, not {len(operands)}")
        conditions = [as_node(operand, dtypes.BOOL) for operand in operands[: self.conditions]]
        values = operands[self.conditions :]
        stored = common_dtype(values)
        accepted = "".join(self.c)
        if accepted == "f":
            stored = dtypes.floating(stored)
        if dtypes.computing(stored).kind not in accepted:
            raise ParameterError(f"{self.name} does not take {stored} operands: convert them with astype")
        working = dtypes.computing(stored)
        nodes = conditions + [cast(as_node(value, stored), working) for value in values]
        shape = _broadcast_shape(self.name, nodes)
        result = self.make(*(views.fit_to(node, shape, self.name) for node in nodes))
        return cast(result, stored) if result.dtype == working else result


def _broadcast_shape(name: str, nodes: Sequence[Node]) -> Shape:
    shape = shapes.broadcast(*(node.shape for node in nodes))
    if shape is None:
        described = " and ".join(node.describe(f"operand {index + 1}") for index, node in enumerate(nodes))
        raise ShapeError(f"{name}: the shapes do not broadcast: {described}")
    return shape


def elementwise(
    name: str,
    reference: Callable[..., Any],
    *,
    c: str | Mapping[str, str],
    vector: str | Mapping[str, str] | None = None,
    gradient: Callable[..., Any] | None = None,
    result: DType | None = None,
    cost: int = 1,
    conditions: int = 0,
    only: DType | None = None,
) -> Elementwise:
    """Declare an elementwise primitive. A lone `c` expression is for floats, and a lone `vector` one for float32.

    `only` is the one dtype that it takes, if its C does not serve a whole kind.
    """

    def valid(*operands: Node) -> None:
        rules.expect(len(operands) == op.arity, f"it takes {op.arity} operands, not {len(operands)}")
        rules.check_computable(*operands[conditions:])
        rules.expect(all(operand.dtype == dtypes.BOOL for operand in operands[:conditions]), "a condition is not bool")
        dtype = operands[-1].dtype
        rules.expect(dtype.kind in "".join(op.c) and (only is None or dtype == only), f"it does not take {dtype}")
        shape = _broadcast_shape(name, operands)
        for operand in operands:
            rules.check_broadcast(operand, shape)

    op = Elementwise(
        name,
        Family.ELEMENTWISE,
        infer=lambda *inputs: (_broadcast_shape(name, inputs), inputs[-1].dtype if result is None else result),
        reference=reference,
        gradient=gradient,
        c={"f": c} if isinstance(c, str) else c,
        vector={"float32": vector} if isinstance(vector, str) else vector or {},
        cost=cost,
        conditions=conditions,
        valid=valid,
    )
    return op


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_ | Symbolic)


def common_dtype(values: Sequence[Any]) -> DType:
    """The dtype in which nodes and numbers meet. A number changes a tensor's kind if it must, but never its width."""
    for value in values:
        if not isinstance(value, Node) and not _is_number(value):
            raise ParameterError(f"an operand must be a tensor, an array or a number, not {type(value).__name__}")
    strong = [value.dtype for value in values if isinstance(value, Node)]
    dtype = dtypes.promote(*strong) if strong else dtypes.BOOL
    weak = [value for value in values if not isinstance(value, Node | bool | np.bool_)]
    if any(not isinstance(value, numbers.Integral | Symbolic) for value in weak):
        return dtypes.floating(dtype)
    if not dtypes.is_float(dtype) and dtype.itemsize < 4 and any(isinstance(value, Symbolic) for value in weak):
        return dtypes.INT64  # whether the size fits cannot be known yet
    return dtypes.INT64 if weak and dtype == dtypes.BOOL else dtype


def as_node(value: Any, dtype: DType) -> Node:
    """A node, a number or a size, as a node of this dtype."""
    return cast(value, dtype) if isinstance(value, Node) else leaves.scalar(value, dtype)


def _cast_reference(x: Array, dtype: DType) -> Array:
    if not dtypes.is_float(x.dtype) or dtype.kind not in "iu":
        return x.astype(dtype)
    # NumPy and C leave these undefined: here NaN becomes 0, and the rest saturates.
    limits, wide = np.iinfo(dtype), x.astype(np.float64)
    inside = np.where((wide > limits.min) & (wide < limits.max), wide, 0).astype(dtype)
    return np.where(wide >= limits.max, dtype.type(limits.max), np.where(wide <= limits.min, limits.min, inside))


def _valid_cast(x: Node, *, dtype: DType) -> None:
    """Its types are all that there is to check."""


CAST = Op(
    "cast",
    Family.ELEMENTWISE,
    infer=lambda x, dtype: (x.shape, dtype),
    reference=_cast_reference,
    gradient=lambda g, y, x: cast(g, x.dtype),
    valid=_valid_cast,
)


def cast(x: Node, dtype: Any) -> Node:
    """`x` in another dtype. A float becomes an integer by truncation, saturating, with NaN as 0."""
    wanted = dtypes.as_dtype(dtype)
    return x if x.dtype == wanted else CAST.make(x, dtype=wanted)


def in_floats(x: Node, compute: Callable[[Node], Node]) -> Node:
    """`compute(x)` for a function of floats: integers become float32, and narrow floats are widened meanwhile."""
    stored = dtypes.floating(x.dtype)
    return cast(compute(cast(x, dtypes.computing(stored))), stored)
