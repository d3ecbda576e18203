"""Values whose gradient is not that of the way in which they are computed."""

from __future__ import annotations

from collections.abc import Callable

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes, rules, walk
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.ops.composite import like_first


def _given_gradient(g: Node, y: Node, value: Node, x: Node, seed: Node, share: Node) -> tuple[Node | None, ...]:
    return g, walk.substitute([share], {seed: g})[0], None, None


def _refuse(g: Node, y: Node, value: Node, *sources: Node) -> None:
    raise UnsupportedError(y.attrs["reason"])


def _valid_incoming(y: Node) -> None:
    pass


def _valid_with_gradient(value: Node, x: Node, seed: Node, share: Node) -> None:
    rules.check_alike(value, seed)
    rules.check_broadcast(x, share.shape)
    rules.expect(share.dtype == x.dtype, f"{share} cannot be the gradient of {x}")


def _valid_no_gradient(value: Node, *sources: Node, reason: str) -> None:
    pass


# In the formula of a gradient, it stands for the gradient that arrives at its operand.
INCOMING = Op(
    "incoming_gradient",
    Family.EFFECT,
    like_first,
    reference=lambda y: y,
    gradient=lambda g, y, x: None,
    valid=_valid_incoming,
)
# The operands are a value, a source, an `INCOMING` node, and the source's share of the gradient in terms of that.
WITH_GRADIENT = Op(
    "with_gradient", Family.EFFECT, like_first, lambda value, *rest: value, _given_gradient, valid=_valid_with_gradient
)
# The operands are a value and its sources, which cannot be given their gradients.
NO_GRADIENT = Op(
    "no_gradient", Family.EFFECT, like_first, lambda value, *sources, reason: value, _refuse, valid=_valid_no_gradient
)


def with_gradient(value: Node, x: Node, share: Callable[[Node], Node]) -> Node:
    """`value`, whose gradient g also gives `share(g)` to `x`. Stop the value's own gradient to replace it."""
    if not dtypes.is_float(value.dtype):
        return value
    seed = INCOMING.make(value)
    return WITH_GRADIENT.make(value, x, seed, share(seed))


def no_gradient(value: Node, *sources: Node, reason: str) -> Node:
    """`value`; but a gradient through it, or from it to one of `sources`, is an error that gives the reason."""
    return NO_GRADIENT.make(value, *sources, reason=reason)
