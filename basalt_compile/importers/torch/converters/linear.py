"""Products of matrices, and attention."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import shapes
from basalt_compile.graph.node import Node
from basalt_compile.importers.torch.registry import Call, converter, decomposition
from basalt_compile.ops import contraction, leaves, reductions, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.attention import attention
from basalt_compile.ops.contraction import matmul


@converter("matmul", "mm", "bmm", "mv", "dot", "vdot", "_int_mm")
def _matmul(call: Call, a: Node, b: Node, out_dtype: Any = None) -> Node:
    return matmul(call.working(a), call.working(b))


@converter("linear")
def _linear(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    y = matmul(call.working(x), views.transpose(call.working(weight)))
    return y if bias is None else y + bias


@converter("addmm", "addmv", "baddbmm", "addbmm")
def _add_product(call: Call, x: Node, a: Node, b: Node, *, beta: Any = 1, alpha: Any = 1) -> Node:
    y = _matmul(call, a, b)
    y = reductions.sum(y, 0, y.dtype) if call.name == "addbmm" else y
    y = y if alpha == 1 else y * call.working(alpha)
    return y if beta == 0 else y + (x if beta == 1 else x * call.working(beta))  # so that 0 · NaN is 0


@converter("einsum")
def _einsum(call: Call, equation: str, operands: Sequence[Node], path: Any = None) -> Node:
    return contraction.einsum(equation, *map(call.working, operands))


@converter("_grouped_mm", "transformers::grouped_mm_fallback")
def _grouped(
    call: Call, x: Node, weights: Node, ends: Node | None = None, bias: Any = None, out_dtype: Any = None
) -> Node:
    """Each run of rows, which `ends` closes, has its own matrix. All are applied, since the runs depend on data."""
    if ends is None or bias is not None or (x.rank, weights.rank) != (2, 3):
        raise UnsupportedError("it is supported only for runs of rows, with no bias")
    runs = reductions.sum(ends <= views.expand_dims(leaves.iota(x.shape[0]), 1), 1, keepdims=True)
    own = views.expand_dims(equal(runs, leaves.iota(weights.shape[0])), -1)
    return reductions.sum(where(own, contraction.einsum("ri,gio->rgo", call.working(x), call.working(weights)), 0), 1)


@converter("bilinear")
def _bilinear(call: Call, a: Node, b: Node, weight: Node, bias: Node | None = None) -> Node:
    y = contraction.einsum("...i,oij,...j->...o", *map(call.working, (a, weight, b)))
    return y if bias is None else y + bias


def _attend(call: Call, q: Node, k: Node, v: Node, mask: Node | None, p: float, causal: bool, scale: Any) -> Node:
    if k.shape[-2] == 0:
        return views.full(call.shape, 0, call.dtype)
    # Queries that broadcast are spelled out, which tells their heads from those of grouped keys.
    q = views.broadcast_to(q, shapes.replaced(call.shape, len(call.shape) - 1, q.shape[-1]))
    # Heads are grouped only where a batch stands before them.
    q, k, v = (views.reshape(x, (1,) * (4 - x.rank) + x.shape) for x in (q, k, v))
    y = attention(q, k, v, mask=mask, causal=causal, scale=scale, dropout=p, key=call.new_key() if p else None)
    return views.reshape(y, call.shape)


@converter("scaled_dot_product_attention")
def _attention(
    call: Call,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    p: float = 0.0,
    causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Node:
    return _attend(call, q, k, v, mask, p, causal, scale)


@converter("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    call: Call,
    q: Node,
    k: Node,
    v: Node,
    p: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Node | None = None,
    scale: Any = None,
) -> list[Node | None]:
    return [_attend(call, q, k, v, attn_mask, p, causal, scale), None]


@decomposition("_native_multi_head_attention")
def _multi_head(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    width: int,
    heads: int,
    weight: torch.Tensor,
    bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> Any:
    """This and the next are what PyTorch's transformer layers call in inference. The mask marks what is hidden."""
    parts = zip((q, k, v), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    seen = None if mask is None else (mask[:, None, None] if mask.ndim == 2 and mask_type == 1 else mask) == 0
    y = functional.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)
    scores = q @ k.mT * (width // heads) ** -0.5
    weights = (scores if seen is None else scores.masked_fill(~seen, -torch.inf)).softmax(-1)
    return functional.linear(y, out_weight, out_bias), (
        weights.mean(1) if average else weights
    ) if need_weights else None


@decomposition("_transformer_encoder_layer_fwd")
def _encoder_layer(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    projections, (use_gelu, norm_first, eps), weights, masking = (
        arguments[:6],
        arguments[6:9],
        arguments[9:17],
        arguments[17:],
    )

    def attend(x: torch.Tensor) -> torch.Tensor:
        mask, mask_type = (*masking, None, None)[:2]
        return torch._native_multi_head_attention(x, x, x, *projections, mask, False, True, mask_type)[0]

    def feed(x: torch.Tensor) -> torch.Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *weights[4:6])), *weights[6:])

    for block, affine in ((attend, weights[:2]), (feed, weights[2:4])):
        norm = functools.partial(
            functional.layer_norm, normalized_shape=x.shape[-1:], weight=affine[0], bias=affine[1], eps=eps
        )
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x
