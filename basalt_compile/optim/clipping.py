"""Scaling gradients down together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from basalt_compile.errors import GraphError
from basalt_compile.frontend.eager.evaluation import GRADIENTS, read
from basalt_compile.frontend.tensor import StoredTensor, lift
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.native.context import Context, common_context
from basalt_compile.ops import arithmetic, reductions, transcendental
from basalt_compile.ops.elementwise import cast
from basalt_compile.optim.groups import listed
from basalt_compile.optim.settings import within


def global_norm(gradients: Iterable[Node]) -> Node:
    """The length of all the gradients as one vector."""
    wide = (cast(g, dtypes.computing(g.dtype)) for g in gradients)
    return transcendental.sqrt(arithmetic.add_all([reductions.sum(g * g) for g in wide]))


def clipping(norm: Node, max_norm: float) -> Node:
    """What scales gradients down together if their norm is above `max_norm`, by PyTorch's formula."""
    return arithmetic.minimum(max_norm / (norm + 1e-6), 1)


@lift
def _norm_and_clipped(gradients: Sequence[Node], max_norm: float) -> list[Node]:
    norm = global_norm(gradients)
    return [norm, *(g * cast(clipping(norm, max_norm), g.dtype) for g in gradients)]


def clip_grad_norm(params: Iterable[StoredTensor], max_norm: float, context: Context) -> float:
    """Scale the parameters' `.grad` down together, to a norm of at most `max_norm`. It returns the norm before."""
    limit, tensors = within(max_norm, "max_norm", open_below=True), listed(params)
    common_context([context, *(tensor._context for tensor in tensors)])
    gradients = {tensor: gradient for tensor in tensors if (gradient := tensor.grad) is not None}
    if not gradients:
        return 0.0
    results = _norm_and_clipped(list(gradients.values()), limit)
    norm, *arrays = read([result._now() for result in results], context)
    if not math.isfinite(norm):
        raise GraphError(f"the gradients' norm is {norm}, so they cannot be clipped: check the data for NaN")
    GRADIENTS.update(zip((tensor._variable for tensor in gradients), arrays, strict=True))
    return float(norm)
