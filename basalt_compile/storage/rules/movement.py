"""Rules for the primitives that hold values, pass them on or rearrange them."""

from __future__ import annotations

from basalt_compile.errors import ErrorCode
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import MAX_TENSOR_BYTES, Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.native.variable import Variable
from basalt_compile.ops import assembly, effects, indexing, leaves, views
from basalt_compile.ops.windows import Padding
from basalt_compile.storage.checks import check_shape, expect, rule


def check_axis(x: Node, axis: int) -> None:
    """Refuse an axis that `x` does not have."""
    expect(0 <= axis < x.rank, f"there is no axis {axis} in {x.shape}")


def check_alike(a: Node, b: Node) -> None:
    """Refuse two values that cannot stand for each other."""
    expect((a.shape, a.dtype) == (b.shape, b.dtype), f"{a} and {b} differ")


def check_broadcast(x: Node, shape: Shape) -> None:
    """Refuse an operand that is not exactly of this shape, apart from sizes of 1."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    expect(x.rank <= len(shape) and all(had in (1, size) for had, size in pairs), f"{x} does not fill {shape}")


def check_computable(*operands: Node) -> None:
    """Refuse operands of several dtypes, or of one that is only for storage."""
    found = {operand.dtype for operand in operands}
    expect(len(found) == 1 and dtypes.FLOAT16 not in found, "the operands' dtypes do not suit it")


@rule(leaves.INPUT)
def _input(*, name: str, shape: Shape, dtype: DType) -> None:
    expect(name, "the name is empty")


@rule(leaves.PARAMETER, leaves.STATE)
def _variable(*, variable: Variable) -> None:
    pass


@rule(leaves.CONSTANT)
def _constant(*, data: leaves.Data, name: str | None) -> None:
    pass


@rule(leaves.IOTA)
def _iota(*, length: Size, dtype: DType) -> None:
    pass


@rule(leaves.SIZE)
def _size(*, size: Size, dtype: DType) -> None:
    pass


@rule(effects.STOP_GRADIENT)
def _stop_gradient(x: Node) -> None:
    pass


@rule(effects.GUARD)
def _guard(x: Node, holds: Node, *, code: int, message: str) -> None:
    expect(holds.shape == () and holds.dtype == dtypes.BOOL, "the condition is not one bool")
    expect(code < 0 and ErrorCode.from_code(code) == code, f"there is no error {code}")


@rule(effects.WITH_UPDATE)
def _with_update(x: Node, state: Node, value: Node) -> None:
    expect(leaves.is_variable(state), f"{state} cannot be updated")
    check_alike(state, value)


@rule(effects.BY_MODE)
def _by_mode(training: Node, inference: Node, *, switch: effects.Switch | None) -> None:
    check_alike(training, inference)


@rule(views.RESHAPE)
def _reshape(x: Node, *, shape: Shape) -> None:
    pass


@rule(views.ASSUME)
def _assume(x: Node, *, shape: Shape, reason: str) -> None:
    expect(len(shape) == x.rank, f"{x} cannot be {shape}")


@rule(views.TRANSPOSE)
def _transpose(x: Node, *, axes: tuple[int, ...]) -> None:
    expect(sorted(axes) == list(range(x.rank)), f"{axes} is not an order of {x.rank} axes")


@rule(views.BROADCAST)
def _broadcast(x: Node, *, shape: Shape) -> None:
    check_broadcast(x, shape)


@rule(views.SLICE)
def _slice(x: Node, *, axis: int, start: Size, length: Size, step: int) -> None:
    check_axis(x, axis)
    expect(0 < abs(step) <= MAX_TENSOR_BYTES, f"the step is {step}")
    expect(not isinstance(start, int) or abs(start) <= MAX_TENSOR_BYTES, f"the start is {start}")


@rule(assembly.CONCATENATE)
def _concatenate(*parts: Node, axis: int) -> None:
    for part in parts:
        check_axis(part, axis)
    expect(len({(shapes.replaced(part.shape, axis), part.dtype) for part in parts}) == 1, "the parts do not fit")


@rule(assembly.PAD)
def _pad(x: Node, value: Node, *, widths: Padding) -> None:
    expect(len(widths) == x.rank > 0 and value.shape == () and value.dtype == x.dtype, "the padding does not fit")
    for pair in widths:
        for width in pair:
            check_shape([width])


@rule(assembly.COPY)
def _copy(x: Node, *, tag: int | None) -> None:
    pass


@rule(indexing.GATHER)
def _gather(x: Node, indices: Node, *, axis: int) -> None:
    check_axis(x, axis)
    expect(indices.dtype == dtypes.INT64, f"the indices are {indices.dtype}")


@rule(indexing.SCATTER)
def _scatter(base: Node, indices: Node, updates: Node, *, axis: int, combine: str) -> None:
    _gather(base, indices, axis=axis)
    check_computable(base, updates)
    expect(updates.shape == shapes.replaced(base.shape, axis, *indices.shape), "the updates do not fit the indices")
    expect(combine in indexing.COMBINERS, f"there is no way to combine called {combine!r}")
