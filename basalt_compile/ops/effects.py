"""Primitives that pass a value through, and leave a note that the compiler collects."""

from __future__ import annotations

from basalt_compile.errors import ErrorCode
from basalt_compile.graph import dtypes, rules
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.ops import leaves, views
from basalt_compile.ops.composite import like_first


class Switch:
    """A layer's say in its mode. While pinned, the layer is compiled for inference, whatever the function's mode."""

    def __init__(self, pinned: bool = False) -> None:
        self.pinned = pinned


def _by_mode_gradient(g: Node, y: Node, training: Node, inference: Node) -> tuple[Node, Node]:
    zeros = views.zeros_like(g)
    return by_mode(g, zeros, **y.attrs), by_mode(zeros, g, **y.attrs)


def _valid_stop_gradient(x: Node) -> None:
    """Its types are all that there is to check."""


def _valid_guard(x: Node, holds: Node, *, code: int, message: str) -> None:
    rules.expect(holds.shape == () and holds.dtype == dtypes.BOOL, "the condition is not one bool")
    rules.expect(code < 0 and ErrorCode.from_code(code) == code, f"there is no error {code}")


def _valid_with_update(x: Node, state: Node, value: Node) -> None:
    rules.expect(leaves.is_variable(state), f"{state} cannot be updated")
    rules.check_alike(state, value)


def _valid_by_mode(training: Node, inference: Node, *, switch: Switch | None) -> None:
    rules.check_alike(training, inference)


STOP_GRADIENT = Op(
    "stop_gradient",
    Family.EFFECT,
    like_first,
    reference=lambda x: x,
    gradient=lambda g, y, x: None,
    valid=_valid_stop_gradient,
)
GUARD = Op(
    "guard",
    Family.EFFECT,
    like_first,
    reference=lambda x, holds, code, message: x,
    gradient=lambda g, y, x, holds: (g, None),
    valid=_valid_guard,
)
WITH_UPDATE = Op(
    "with_update",
    Family.EFFECT,
    like_first,
    reference=lambda x, state, value: x,
    gradient=lambda g, y, x, state, value: (g, None, None),
    valid=_valid_with_update,
)
BY_MODE = Op(
    "by_mode",
    Family.EFFECT,
    like_first,
    reference=lambda training, inference, switch: inference,
    gradient=_by_mode_gradient,
    valid=_valid_by_mode,
)


def stop_gradient(x: Node) -> Node:
    """`x`, as a value through which no gradient flows."""
    return STOP_GRADIENT.make(x)


def guard(x: Node, holds: Node, message: str, code: ErrorCode = ErrorCode.INVALID_PARAMETER) -> Node:
    """`x`; but a call that needs it fails, before any state is written, unless the rank-0 bool `holds` is true."""
    return GUARD.make(x, holds, code=int(code), message=message)


def with_update(x: Node, state: Node, value: Node) -> Node:
    """`x`; and a call that needs it also sets `state` to `value`."""
    return WITH_UPDATE.make(x, state, value)


def by_mode(training: Node, inference: Node, switch: Switch | None = None) -> Node:
    """One of two values of the same shape and dtype, chosen when the function is compiled."""
    return BY_MODE.make(training, inference, switch=switch)
