"""Scaled dot-product attention: one primitive, one for its gradients, and their expansions into products."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, rules, shapes, sizes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Family, Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import effects, leaves, random, slicing, views
from basalt_compile.ops.activations import SOFTMAX
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.composite import Composite
from basalt_compile.ops.contraction import matmul
from basalt_compile.ops.elementwise import as_node, cast
from basalt_compile.ops.reductions import SUM
from basalt_compile.ops.transcendental import sqrt

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    """q is [..., heads, queries, depth]. k and v have the same leading axes, but a head may serve several of q's."""

    q: T
    k: T
    v: T
    mask: T | None = None  # bools that broadcast to the scores
    bias: T | None = None  # floats that do
    key: T | None = None  # dropout's, a rank-0 uint64

    @staticmethod
    def of(operands: Sequence[T], optional: Sequence[str]) -> Operands[T]:
        """The operands of a node, of which the last are the `optional` ones."""
        return Operands(*operands[:3], **dict(zip(optional, operands[3:], strict=True)))


class Settings(NamedTuple):
    """The attributes of attention. The weights are the softmax of `where(mask, q·kᵀ * scale, fill) + bias`."""

    scale: float
    offset: Size | None = None  # if there is one, query i sees keys 0 to i + offset
    fill: float = -math.inf
    zeros: str = "hidden"  # the rows of weights that are zeros and not NaN: those with every key hidden, "all", "none"
    dropout: float = 0.0
    optional: tuple[str, ...] = ()

    @property
    def boost(self) -> float:
        """What dropout multiplies the weights that it keeps by."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


def scores_shape(q: Node, k: Node) -> Shape:
    """[..., heads, queries, keys]."""
    return (*q.shape[:-1], k.shape[-2])


def _by_group(x: Node, k: Node) -> Node:
    """[..., heads, queries, n], with the queries of all the heads that share one of `k` as one matrix."""
    group = 1 if x.shape[-3] == k.shape[-3] else x.shape[-3] // k.shape[-3]
    return views.reshape(x, (*k.shape[:-2], group * x.shape[-2], x.shape[-1]))


def _times(x: Node, shared: Node) -> Node:
    return views.reshape(matmul(_by_group(x, shared), shared), (*x.shape[:-1], shared.shape[-1]))


def _weights(x: Operands[Node], how: Settings) -> Node:
    scores = _times(x.q, views.swapaxes(x.k, -1, -2)) * how.scale
    scores = scores if x.mask is None else where(x.mask, scores, how.fill)
    scores = scores if x.bias is None else scores + x.bias
    if how.offset is not None:
        query, key = (views.positions(scores.shape, axis, dtypes.INT32) for axis in (-2, -1))
        scores = where(key <= query + how.offset, scores, -math.inf)
    weights = SOFTMAX.make(scores, axes=(scores.rank - 1,), masked=how.zeros == "hidden")
    return where(equal(weights, weights), weights, 0) if how.zeros == "all" else weights


def _dropped(weights: Node, x: Operands[Node], how: Settings) -> Node:
    if x.key is None:
        return weights
    return weights * cast(random.draws(x.key, weights.shape) >= how.dropout, weights.dtype) * how.boost


def _expand(*operands: Node, **attrs: Any) -> Node:
    how = Settings(**attrs)
    x = Operands.of(operands, how.optional)
    return _times(_dropped(_weights(x, how), x, how), x.v)


def _scores_gradient(g: Node, x: Operands[Node], how: Settings) -> Node:
    weights, pull = _weights(x, how), _dropped(_times(g, views.swapaxes(x.v, -1, -2)), x, how)
    return weights * (pull - SUM.make(pull * weights, axes=(g.rank - 1,)))


def _expand_gradient(g: Node, *operands: Node, of: str, **attrs: Any) -> Node:
    how = Settings(**attrs)
    x = Operands.of(operands, how.optional)
    slopes = _scores_gradient(g, x, how)
    slopes = (slopes if x.mask is None else where(x.mask, slopes, 0)) * how.scale
    if of == "q":
        return _times(slopes, x.k)
    left, right = (slopes, x.q) if of == "k" else (_dropped(_weights(x, how), x, how), g)
    return matmul(views.swapaxes(_by_group(left, x.k), -1, -2), _by_group(right, x.k))


def _gradient(g: Node, y: Node, *operands: Node) -> list[Node | None]:
    how = Settings(**y.attrs)
    shares: list[Node | None] = [ATTENTION_GRADIENT.make(g, *operands, of=of, **y.attrs) for of in "qkv"]
    x = Operands.of(operands, how.optional)
    return shares + [_scores_gradient(g, x, how) if name == "bias" else None for name in how.optional]


def _reference(*operands: Array, g: Array | None = None, of: str = "", **attrs: Any) -> Any:
    """The result; or given its gradient `g`, that `of` an operand."""
    how = Settings(**attrs)
    x = Operands.of(operands, how.optional)
    group = x.q.shape[-3] // max(x.k.shape[-3], 1)
    q, k, v = x.q.astype(np.float64), *(np.repeat(each, group, -3).astype(np.float64) for each in (x.k, x.v))
    mask = True if x.mask is None else x.mask
    scores = np.where(mask, q @ k.mT * how.scale, how.fill) + (0 if x.bias is None else x.bias)
    if x.bias is not None:  # one that is huge swallows the scores, as it does in the operands' dtype
        scores = np.where(np.abs(x.bias) >= 1e30, scores.astype(x.q.dtype), scores)
    if how.offset is not None:
        scores = np.where(np.arange(k.shape[-2]) <= np.arange(q.shape[-2])[:, None] + attrs["offset"], scores, -np.inf)
    weights = SOFTMAX.reference(scores, (-1,), how.zeros == "hidden")  # type: ignore[misc]
    weights = np.where(np.isnan(weights), 0, weights) if how.zeros == "all" else weights
    kept = 1 if x.key is None else (random.draws_reference(x.key, scores.shape) >= np.float32(how.dropout)) * how.boost
    if g is None:
        return weights * kept @ v
    pull = g @ v.mT * kept
    slopes = np.where(mask, weights * (pull - (pull * weights).sum(-1, keepdims=True)), 0) * how.scale
    if of == "q":
        return slopes @ k
    shares = slopes.mT @ q if of == "k" else (weights * kept).mT @ g
    return shares.reshape(*x.k.shape[:-2], group, *shares.shape[-2:]).sum(-3)


def _valid(
    *operands: Node,
    scale: float,
    offset: Size | None,
    fill: float,
    zeros: str,
    dropout: float,
    optional: tuple[str, ...],
) -> None:
    rules.expect(len(operands) == 3 + len(optional), "it has the wrong number of operands")
    rules.expect(optional == tuple(name for name in Operands._fields[3:] if name in optional), "an operand is unknown")
    rules.expect(zeros in ("hidden", "all", "none") and 0 <= dropout <= 1 and fill < math.inf, "a setting is unknown")
    q, k, v, mask, bias, key = Operands.of(operands, optional)
    rules.check_floats(q)
    rules.check_computable(q, k, v, bias or q)
    rules.expect(q.rank == k.rank > 2 and k.shape[:-1] == v.shape[:-1], "the shapes of q, k and v do not fit")
    grouped = q.shape[-3] == k.shape[-3] or sizes.exact_quotient(q.shape[-3], k.shape[-3]) is not None
    rules.expect(grouped and (q.shape[:-3], q.shape[-1]) == (k.shape[:-3], k.shape[-1]), "q and k do not fit")
    for each in filter(None, (mask, bias)):
        rules.check_broadcast(each, scores_shape(q, k))
    rules.expect(mask is None or mask.dtype == dtypes.BOOL, "the mask is not bool")
    rules.expect(key is None or (key.shape, key.dtype) == ((), dtypes.UINT64), "the key is not one uint64")


def _valid_gradient(
    g: Node,
    *operands: Node,
    of: str,
    scale: float,
    offset: Size | None,
    fill: float,
    zeros: str,
    dropout: float,
    optional: tuple[str, ...],
) -> None:
    attrs = Settings(scale, offset, fill, zeros, dropout, optional)._asdict()
    rules.expect(of in ("q", "k", "v"), f"there is no operand {of!r}")
    _valid(*operands, **attrs)
    rules.check_alike(g, ATTENTION.make(*operands, **attrs))


ATTENTION = Composite(
    "attention",
    Family.COMPOSITE,
    infer=lambda q, k, v, *_, **attrs: ((*q.shape[:-1], v.shape[-1]), q.dtype),
    reference=_reference,
    gradient=_gradient,
    valid=_valid,
    expand=_expand,
)
# The gradient `of` q, k or v. The operands are the result's gradient, and then those of the attention.
ATTENTION_GRADIENT = Composite(
    "attention_gradient",
    Family.COMPOSITE,
    infer=lambda g, *operands, of, **attrs: (operands["qkv".index(of)].shape, g.dtype),
    reference=lambda g, *operands, **attrs: _reference(*operands, g=g, **attrs),
    valid=_valid_gradient,
    expand=_expand_gradient,
)


def attend(x: Operands[Node], how: Settings) -> Node:
    """`ATTENTION` on operands whose shapes and dtypes already agree."""
    optional = tuple(name for name in ("mask", "bias", "key") if getattr(x, name) is not None)
    return ATTENTION.make(*(each for each in x if each is not None), **how._replace(optional=optional)._asdict())


def aligned(q: Node, k: Node, v: Node) -> tuple[Node, Node, Node]:
    """The operands with equal leading axes, of which there is at least one, but for heads that serve a group."""
    described = f"{q.describe('q')}, {k.describe('k')} and {v.describe('v')}"
    if min(q.rank, k.rank, v.rank) < 2 or (depth := shapes.unify([q.shape[-1], k.shape[-1]])) is None:
        raise ShapeError(f"attention: q and k must be [..., seq, head_dim] with one head_dim, but {described}")
    if (keys := shapes.unify([k.shape[-2], v.shape[-2]])) is None:
        raise ShapeError(f"attention: k and v must be equally long, but {described}")

    def group(x: Node) -> int:
        """With fewer than four axes, the first may be a batch, whose sizes must not differ unnoticed."""
        count = sizes.exact_quotient(q.shape[-3], x.shape[-3]) if min(q.rank, x.rank) > 3 else None
        return count if isinstance(count, int) and count > 1 else 1

    if group(k) != group(v):
        k, v = (x if group(x) == 1 else slicing.repeat(x, group(x), -3) for x in (k, v))
    sharing = group(k)
    stacks = [(*x.shape[:-3], q.shape[-3]) if sharing > 1 else x.shape[:-2] for x in (k, v)]
    if (stack := shapes.broadcast((1,), q.shape[:-2], *stacks)) is None:
        raise ShapeError(f"attention: the leading axes must broadcast, or k's heads divide q's, but {described}")
    shared = (*stack[:-1], stack[-1] // sharing)
    return (
        views.broadcast_to(q, (*stack, q.shape[-2], depth)),
        views.broadcast_to(k, (*shared, keys, depth)),
        views.broadcast_to(v, (*shared, keys, v.shape[-1])),
    )


def _fitted(mask: Node | None, shape: Shape) -> Node | None:
    if mask is not None and mask.rank > len(shape):
        raise ShapeError(f"attention: {mask.describe('the mask')}, which has more axes than the scores, {shape}")
    return mask and views.fit_to(mask, shape, "attention: the mask must broadcast to the scores")


def _prepared(
    q: Node, k: Node, v: Node, mask: Node | None, bias: Node | None, offset: Size | None, scale: Any
) -> tuple[Operands[Node], Settings]:
    rank, dtype = max(q.rank, k.rank, v.rank), dtypes.floating(dtypes.promote(q.dtype, k.dtype, v.dtype))
    q, k, v = aligned(*(cast(x, dtypes.computing(dtype)) for x in (q, k, v)))
    if mask is not None and dtypes.computing(mask.dtype).kind not in "bf":
        raise ParameterError(f"attention: a mask is bool (True attends) or floats to add, not {mask.dtype}")
    if offset is not None and not isinstance(offset, sizes.Symbolic):
        offset = shapes.as_integer(offset, "attention: offset")
    mask, bias = (_fitted(x, scores_shape(q, k)[-rank:]) for x in (mask, bias))
    if mask is not None and mask.dtype != dtypes.BOOL:
        mask, bias = None, mask if bias is None else mask + bias
    if scale is None:
        depth = q.shape[-1]
        scale = 1 / math.sqrt(depth or 1) if isinstance(depth, int) else 1 / sqrt(leaves.scalar(depth, q.dtype))
    if not isinstance(scale, numbers.Real):
        scale = cast(as_node(scale, q.dtype), q.dtype)
        q, scale = q * views.fit_to(scale, (*q.shape[:-1], 1), "attention: the scale must not vary along the keys"), 1
    return Operands(q, k, v, mask, bias and cast(bias, q.dtype)), Settings(float(scale), offset)


def attention_weights(
    q: Node, k: Node, *, mask: Node | None = None, causal: bool = False, offset: Size = 0, scale: Any = None
) -> Node:
    """softmax(q·kᵀ·scale) over the keys that each query may see; zeros for a query that may see none."""
    weights = _weights(*_prepared(q, k, k, mask, None, offset if causal else None, scale))
    return views.reshape(weights, weights.shape[-max(q.rank, k.rank) :])


def attention(
    q: Node,
    k: Node,
    v: Node,
    *,
    mask: Node | None = None,
    bias: Node | None = None,
    causal: bool = False,
    offset: Size = 0,
    scale: Any = None,
    dropout: float = 0.0,
    key: Node | None = None,
    switch: effects.Switch | None = None,
) -> Node:
    """See `basalt_compile.attention`. `bias` is added to the scores, and dropout draws from the state `key`."""
    if offset != 0 and not causal:
        raise ParameterError("attention: an offset moves the causal mask, so it needs causal=True")
    x, how = _prepared(q, k, v, mask, bias, offset if causal else None, scale)
    y = attend(x, how)
    if key is not None and random.check_probability(dropout):
        y = effects.by_mode(
            attend(x._replace(key=random.advanced(key)), how._replace(dropout=float(dropout))), y, switch
        )
    y = views.reshape(y, y.shape[-max(q.rank, k.rank, v.rank) :])
    return cast(y, dtypes.floating(dtypes.promote(q.dtype, k.dtype, v.dtype)))
