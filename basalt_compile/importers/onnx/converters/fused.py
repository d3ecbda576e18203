"""ONNX Runtime's fused norms, activations and products. They are taken apart, and Basalt's passes fuse them again."""

from __future__ import annotations

from basalt_compile.errors import ShapeError, UnsupportedError
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.importers.onnx.converters.linear import gemm
from basalt_compile.importers.onnx.converters.normalization import widened
from basalt_compile.importers.onnx.converters.windows import convolve
from basalt_compile.importers.onnx.extensions import extension
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import activations, arithmetic, contraction, indexing, leaves, normalization, reductions, views
from basalt_compile.ops.elementwise import cast, in_floats
from basalt_compile.ops.normalization import inverse_rms
from basalt_compile.ops.transcendental import sqrt

EPSILON = 1e-12
# What may follow a fused product, and the names of its settings in the order in which the fused node has them.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def total_of(*terms: Node | None) -> Node:
    """The sum of those terms that are given, in the dtype in which arithmetic is done."""
    return arithmetic.add_all([widened(term) for term in terms if term is not None])


@extension("SimplifiedLayerNormalization", domain="", only={"stash_type": 1}, axis=-1, epsilon=1e-5)
def _simplified_layer_norm(call: Call, x: Node, scale: Node) -> list[Node]:
    inverse = inverse_rms(x, shapes.as_axis(call["axis"], x.rank, call.operator), call["epsilon"])
    return [cast(widened(x) * inverse * scale, scale.dtype), cast(inverse, dtypes.FLOAT32)]


@extension("SkipLayerNormalization", epsilon=EPSILON)
def _skip_layer_norm(
    call: Call, x: Node, skip: Node, gamma: Node, beta: Node | None = None, bias: Node | None = None
) -> list[Node]:
    total = total_of(x, bias, skip)  # the bias first, so that it joins the product that made x
    y = normalization.layer_norm(total, widened(gamma), beta and widened(beta), call["epsilon"])
    mean, _, variance = normalization.moments(total, (total.rank - 1,))
    return [cast(y, x.dtype), mean, 1 / sqrt(variance + call["epsilon"]), cast(total, x.dtype)]


@extension("SkipSimplifiedLayerNormalization", epsilon=EPSILON)
def _skip_simplified_layer_norm(call: Call, x: Node, skip: Node, gamma: Node, bias: Node | None = None) -> list[Node]:
    total = total_of(x, bias, skip)
    inverse = inverse_rms(total, total.rank - 1, call["epsilon"])
    return [cast(total * inverse * gamma, x.dtype), views.zeros_like(inverse), inverse, cast(total, x.dtype)]


@extension("EmbedLayerNormalization", epsilon=EPSILON, mask_index_type=1)
def embed_layer_norm(
    call: Call,
    input_ids: Node,
    segment_ids: Node | None,
    word_embedding: Node,
    position_embedding: Node,
    segment_embedding: Node | None,
    gamma: Node,
    beta: Node,
    mask: Node | None = None,
    position_ids: Node | None = None,
) -> list[Node]:
    """The normalised sum of a token's embeddings, each item's length, and that sum."""

    def rows(table: Node, ids: Node) -> Node:
        ids = views.fit_to(ids, input_ids.shape, "each token needs a segment and a position")
        return indexing.take(table, indexing.checked(ids, table.shape[0], "an id", from_end=False), 0)

    if input_ids.rank != 2 or (segment_ids is None) != (segment_embedding is None):
        raise ShapeError("input_ids must be [batch, length], and segment_ids must come with segment_embedding")
    total = total_of(
        rows(word_embedding, input_ids),
        rows(position_embedding, position_ids or leaves.iota(input_ids.shape[1])),
        segment_embedding and segment_ids and rows(segment_embedding, segment_ids),
    )
    y = normalization.layer_norm(total, widened(gamma), widened(beta), call["epsilon"])
    lengths = reductions.sum(arithmetic.equal(mask, 1), 1) if mask else views.full(input_ids.shape[:1], 0)
    return [cast(y, gamma.dtype), cast(lengths, dtypes.INT32), cast(total, gamma.dtype)]


@extension("Gelu", "BiasGelu", "FastGelu")
def _gelu(call: Call, x: Node, bias: Node | None = None) -> Node:
    return cast(activations.gelu(total_of(x, bias), "tanh" if call.operator == "FastGelu" else "none"), x.dtype)


@extension("QuickGelu", alpha=1.702)
def _quick_gelu(call: Call, x: Node) -> Node:
    alpha = call["alpha"]
    return activations.silu(x) if alpha == 1 else in_floats(x, lambda x: x * activations.sigmoid(alpha * x))


@extension("FusedMatMul", "TransposeMatMul", alpha=1, transA=0, transB=0, transBatchA=0, transBatchB=0)
def _fused_matmul(call: Call, a: Node, b: Node) -> Node:
    def operand(x: Node, side: str) -> Node:
        x = views.moveaxis(x, 0, -2) if call[f"transBatch{side}"] else x
        return views.swapaxes(x, -1, -2) if call[f"trans{side}"] and x.rank > 1 else x

    y = contraction.matmul(operand(a, "A"), operand(b, "B"))
    return y if call["alpha"] == 1 else y * call["alpha"]


def _activated(call: Call, y: Node, settings: dict[str, float | None]) -> Node:
    if not call["activation"]:
        return y
    return call.standard(call["activation"], y, {name: value for name, value in settings.items() if value is not None})


def _settings(call: Call) -> tuple[str, ...]:
    if call["activation"] and call["activation"] not in _ACTIVATIONS:
        raise UnsupportedError(f"its attribute activation={call['activation']!r} is not supported")
    return _ACTIVATIONS.get(call["activation"], ())


@extension(
    "FusedGemm",
    alpha=1,
    beta=1,
    transA=0,
    transB=0,
    activation="",
    activation_alpha=None,
    activation_beta=None,
    activation_gamma=None,
)
def _fused_gemm(call: Call, a: Node, b: Node, c: Node | None = None) -> Node:
    return _activated(call, gemm(call, a, b, c), {name: call[f"activation_{name}"] for name in _settings(call)})


@extension(
    "FusedConv",
    auto_pad="NOTSET",
    dilations=None,
    group=1,
    kernel_shape=None,
    pads=None,
    strides=None,
    activation="",
    activation_params=(),
)
def _fused_conv(call: Call, x: Node, weight: Node, bias: Node | None = None, residual: Node | None = None) -> Node:
    y = convolve(call, x, weight, bias)
    y = y + residual if residual else y
    if call["activation"] == "Clip" and len(call["activation_params"]) == 2:
        return arithmetic.clip(y, *call["activation_params"])
    return _activated(call, y, dict(zip(_settings(call), call["activation_params"], strict=False)))
