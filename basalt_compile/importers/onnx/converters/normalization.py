"""Normalisations."""

from __future__ import annotations

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.onnx import tensors
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import arithmetic, assembly, normalization, reductions, slicing, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.elementwise import cast, in_floats
from basalt_compile.ops.normalization import inverse_rms
from basalt_compile.ops.transcendental import power, sqrt


def widened(x: Node) -> Node:
    """`x` in the dtype in which arithmetic is done."""
    return cast(x, dtypes.computing(x.dtype))


@converter("BatchNormalization")
def _batch_norm(call: Call, x: Node, *given: Node) -> list[Node]:
    gamma, beta, mean, variance = map(widened, given)
    if call.opset < 14 and any(call.node.output[1:]):
        raise UnsupportedError("its training mode is supported from opset 14")

    def spread(values: Node) -> Node:
        values = cast(values, dtypes.computing(x.dtype))
        return views.reshape(values, values.shape + (1,) * (x.rank - 1 - values.rank))

    if not call["training_mode"]:
        # With frozen weights, scale and shift are prepared once, and the kernel before this one applies them.
        scale = gamma / sqrt(variance + call["epsilon"])
        return [cast(widened(x) * spread(scale) + spread(beta - mean * scale), x.dtype)]
    axes, momentum = (0, *range(2, x.rank)), call["momentum"]
    y = normalization.normalize(widened(x), axes, call["epsilon"]) * spread(gamma) + spread(beta)
    measured = reductions.mean(widened(x), axes), reductions.var(widened(x), axes)
    running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), measured, strict=True)]
    return [cast(y, x.dtype), *(cast(value, given[2].dtype) for value in running)]


@converter("LayerNormalization")
def _layer_norm(call: Call, x: Node, gamma: Node, beta: Node | None = None) -> list[Node]:
    axes = tuple(range(shapes.as_axis(call["axis"], x.rank, "LayerNormalization"), x.rank))
    y = normalization.normalize(x, axes, call["epsilon"]) * gamma
    results = [y if beta is None else y + beta]
    if call.wants(1) or call.wants(2):
        mean, _, variance = normalization.moments(widened(x), axes)
        results += [
            cast(value, tensors.dtype_of(call["stash_type"])) for value in (mean, 1 / sqrt(variance + call["epsilon"]))
        ]
    return results


@converter("RMSNormalization")
def _rms_norm(call: Call, x: Node, gamma: Node) -> Node:
    y = widened(x) * inverse_rms(x, shapes.as_axis(call["axis"], x.rank, "RMSNormalization"), call["epsilon"])
    return cast(cast(y, x.dtype) * gamma, gamma.dtype)


@converter("InstanceNormalization")
def _instance_norm(call: Call, x: Node, gamma: Node, beta: Node) -> Node:
    y = normalization.normalize(widened(x), range(2, x.rank), call["epsilon"])
    return cast(y * normalization.per_channel(gamma, x, "scale") + normalization.per_channel(beta, x, "B"), x.dtype)


@converter("GroupNormalization")
def _group_norm(call: Call, x: Node, gamma: Node, beta: Node) -> Node:
    groups, channels = call["num_groups"], known.fixed(x.shape[1], "the number of channels")
    if call.opset < 21:  # a scale and a bias for each group
        gamma, beta = (slicing.repeat(values, channels // groups) for values in (gamma, beta))
    return cast(normalization.group_norm(widened(x), groups, gamma, beta, call["epsilon"]), x.dtype)


@converter("LpNormalization")
def _lp_norm(call: Call, x: Node) -> Node:
    if call["p"] not in (1, 2):
        raise ParameterError(f"p must be 1 or 2, not {call['p']}")

    def scaled(x: Node) -> Node:
        total = reductions.sum(x * x if call["p"] == 2 else arithmetic.absolute(x), call["axis"], keepdims=True)
        total = where(equal(total, 0), 1, total)
        return x / (sqrt(total) if call["p"] == 2 else total)

    return in_floats(x, scaled)


@converter("LRN")
def _local_response_norm(call: Call, x: Node) -> Node:
    size = call["size"]

    def scaled(x: Node) -> Node:
        squares = assembly.pad_axis(x * x, 1, (size - 1) // 2, size // 2)
        total = arithmetic.add_all([views.slice_axis(squares, 1, start, x.shape[1]) for start in range(size)])
        return x / power(call["bias"] + call["alpha"] / size * total, call["beta"])

    return in_floats(x, scaled)
