"""The public functions of tensors. Each is documented where it is defined, in `ops`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from basalt_compile import autodiff
from basalt_compile.errors import ParameterError
from basalt_compile.frontend import leaves
from basalt_compile.frontend.eager import tracing
from basalt_compile.frontend.modes import current_switch
from basalt_compile.frontend.tensor import Tensor, lift, node_of
from basalt_compile.native import context
from basalt_compile.ops import (
    activations,
    arithmetic,
    assembly,
    contraction,
    convolution,
    effects,
    indexing,
    losses,
    normalization,
    pooling,
    random,
    reductions,
    resizing,
    rotary,
    selection,
    slicing,
    suppression,
    transcendental,
    views,
)
from basalt_compile.ops import attention as attending

add = lift(arithmetic.add)
subtract = lift(arithmetic.subtract)
multiply = lift(arithmetic.multiply)
divide = lift(arithmetic.divide)
negative = lift(arithmetic.negative)
floor_divide = lift(arithmetic.floor_divide)
remainder = lift(arithmetic.remainder)
maximum = lift(arithmetic.maximum)
minimum = lift(arithmetic.minimum)
abs = lift(arithmetic.absolute)
sign = lift(arithmetic.sign)
floor = lift(arithmetic.floor)
ceil = lift(arithmetic.ceil)
round = lift(arithmetic.rint)
square = lift(arithmetic.square)
reciprocal = lift(arithmetic.reciprocal)
clip = lift(arithmetic.clip)
where = lift(arithmetic.where)
equal = lift(arithmetic.equal)
not_equal = lift(arithmetic.not_equal)
less = lift(arithmetic.less)
less_equal = lift(arithmetic.less_equal)
greater = lift(arithmetic.greater)
greater_equal = lift(arithmetic.greater_equal)
logical_and = lift(arithmetic.logical_and)
logical_or = lift(arithmetic.logical_or)
logical_xor = lift(arithmetic.logical_xor)
logical_not = lift(arithmetic.logical_not)
isnan = lift(arithmetic.isnan)
isinf = lift(arithmetic.isinf)
isfinite = lift(arithmetic.isfinite)

power = lift(transcendental.power)
sqrt = lift(transcendental.sqrt)
exp = lift(transcendental.exp)
expm1 = lift(transcendental.expm1)
log = lift(transcendental.log)
log1p = lift(transcendental.log1p)
log2 = lift(transcendental.log2)
log10 = lift(transcendental.log10)
sin = lift(transcendental.sin)
cos = lift(transcendental.cos)
tan = lift(transcendental.tan)
sinh = lift(transcendental.sinh)
cosh = lift(transcendental.cosh)
tanh = lift(transcendental.tanh)
arcsin = lift(transcendental.arcsin)
arccos = lift(transcendental.arccos)
arctan = lift(transcendental.arctan)
arctan2 = lift(transcendental.arctan2)
arcsinh = lift(transcendental.arcsinh)
arccosh = lift(transcendental.arccosh)
arctanh = lift(transcendental.arctanh)
erf = lift(transcendental.erf)

sum = lift(reductions.sum)
prod = lift(reductions.prod)
mean = lift(reductions.mean)
var = lift(reductions.var)
std = lift(reductions.std)
max = lift(reductions.max)
min = lift(reductions.min)
argmax = lift(reductions.argmax)
argmin = lift(reductions.argmin)
any = lift(reductions.any)
all = lift(reductions.all)

reshape = lift(views.reshape)
transpose = lift(views.transpose)
moveaxis = lift(views.moveaxis)
swapaxes = lift(views.swapaxes)
expand_dims = lift(views.expand_dims)
squeeze = lift(views.squeeze)
unsqueeze = lift(views.unsqueeze)
flatten = lift(views.flatten)
broadcast_to = lift(views.broadcast_to)
flip = lift(views.flip)
full = lift(views.full)
zeros_like = lift(views.zeros_like)
ones_like = lift(views.ones_like)
concatenate = lift(assembly.concatenate)
stack = lift(assembly.stack)
split = lift(slicing.split)
pad = lift(slicing.pad)
tile = lift(slicing.tile)
repeat = lift(slicing.repeat)
arange = lift(slicing.arange)
tril = lift(slicing.tril)
triu = lift(slicing.triu)

take = lift(indexing.take)
take_along_axis = lift(indexing.take_along_axis)
sort = lift(indexing.sort)
argsort = lift(indexing.argsort)
top_k = lift(indexing.top_k)
cumsum = lift(indexing.cumsum)
nonzero = lift(selection.nonzero)
unique = lift(selection.unique)
non_max_suppression = lift(suppression.non_max_suppression)
matmul = lift(contraction.matmul)
einsum = lift(contraction.einsum)

relu = lift(activations.relu)
leaky_relu = lift(activations.leaky_relu)
gelu = lift(activations.gelu)
silu = lift(activations.silu)
sigmoid = lift(activations.sigmoid)
softplus = lift(activations.softplus)
softmax = lift(activations.softmax)
log_softmax = lift(activations.log_softmax)
logsumexp = lift(activations.logsumexp)

conv1d = lift(convolution.conv1d)
conv2d = lift(convolution.conv2d)
conv3d = lift(convolution.conv3d)
conv_transpose2d = lift(convolution.conv_transpose2d)
max_pool2d = lift(pooling.max_pool2d)
avg_pool2d = lift(pooling.avg_pool2d)
adaptive_max_pool2d = lift(pooling.adaptive_max_pool2d)
adaptive_avg_pool2d = lift(pooling.adaptive_avg_pool2d)
interpolate = lift(resizing.interpolate)
rotary_embedding = lift(rotary.rotary_embedding)
rms_norm = lift(normalization.rms_norm)
layer_norm = lift(normalization.layer_norm)
group_norm = lift(normalization.group_norm)

mse = lift(losses.mse)
l1_loss = lift(losses.l1_loss)
smooth_l1_loss = lift(losses.smooth_l1_loss)
cross_entropy = lift(losses.cross_entropy)
bce_with_logits = lift(losses.bce_with_logits)
nll_loss = lift(losses.nll_loss)
kl_div = lift(losses.kl_div)
one_hot = lift(losses.one_hot)
stop_gradient = lift(effects.stop_gradient)
_dropout = lift(random.dropout)
_attention = lift(attending.attention)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    offset: Any = 0,
    scale: Any = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention on [..., heads, seq, head_dim]. Each head of k and v may serve a group of adjacent heads of q.

    True in `mask` means attend; a float mask is added to the scores. With `causal`, query i sees keys 0 to i + offset.
    `scale` is 1 / sqrt(head_dim) by default. In training, each weight is dropped with probability `dropout`.
    """
    options = {"mask": mask, "causal": causal, "offset": offset, "scale": scale}
    if random.check_probability(dropout):
        key = leaves.random_key(q._context if isinstance(q, Tensor) else None)
        options |= {"dropout": dropout, "key": key, "switch": current_switch.get()}
    return _attention(q, k, v, **options)


def dropout(x: Tensor, p: float) -> Tensor:
    """In training, `x` with each element zeroed with probability p and the rest scaled up; in inference, `x`."""
    if not isinstance(x, Tensor):
        raise ParameterError(f"dropout takes a tensor, not {type(x).__name__}")
    return _dropout(x, p, leaves.random_key(x._context), current_switch.get())


def grad(y: Tensor, wrt: Tensor | Sequence[Tensor]) -> Any:
    """The gradient of the scalar `y` with respect to a tensor, or a list of gradients for a list of tensors."""
    tensors = list(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, Tensor) else [wrt]
    found = autodiff.grad(node_of(y, "grad: y"), [node_of(tensor, "grad: each of wrt") for tensor in tensors])
    owner = context.common_context(tensor._context for tensor in (y, *tensors))
    if y._readable and not [tensor for tensor in tensors if not tensor._readable]:
        # These must see the snapshots and the masks that `y` sees.
        targets = [tensor._value or tensor._node for tensor in tensors]
        seen = tracing.gradients(y._now(), targets, owner)
        for value, node in zip(seen, found, strict=True):
            value.node = node
        gradients = [Tensor(value.node, owner, value) for value in seen]
    else:
        gradients = [Tensor(node, owner) for node in found]
    return gradients[0] if isinstance(wrt, Tensor) else gradients
