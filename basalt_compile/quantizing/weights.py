"""Choosing each weight's narrow form, so that it is held once whatever reads it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.ops import views
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.indexing import GATHER
from basalt_compile.quantizing import formats
from basalt_compile.quantizing.fixed import stored_bytes, with_views
from basalt_compile.quantizing.formats import Narrow
from basalt_compile.quantizing.layers import Layer

MASKED = -1e4  # what models add to hide a score; one step of such a row would swallow its other values
LARGEST_HALF_ERROR = 2**-8  # bfloat16's rounding; more than that comes from leaving the format's range


def _first(uses: Sequence[Layer]) -> Layer:
    """The use in whose layout a weight is stored. A look-up reads rows as they lie, while a product packs its own."""
    return next((layer for layer in uses if layer.node.op is GATHER), uses[0])


def _as_read(source: Array, layer: Layer) -> Array:
    for view in layer.chain:
        source = source.transpose(view.attrs["axes"]) if view.op is views.TRANSPOSE else source.reshape(view.shape)  # type: ignore[arg-type]
    return source


def _encoded(source: Array, uses: Sequence[Layer], wanted: str, name: str) -> Narrow:
    first = _first(uses)
    weight = _as_read(source, first)
    if wanted in ("float16", "bfloat16"):
        return formats.half(weight, wanted, name)
    rows = formats.as_rows(weight, first.channels)
    others = (layer for layer in uses if (layer.weight, layer.channels) != (first.weight, first.channels))
    if not all(np.array_equal(formats.as_rows(_as_read(source, layer), layer.channels), rows) for layer in others):
        return formats.int8(weight, (), name)  # one layer's channels are another's depth, so only one scale suits both
    tied_embedding = len({layer.node.op is GATHER for layer in uses}) > 1
    packs = wanted == "int4" and rows.shape[1] % formats.GROUP == 0 and not tied_embedding
    return (formats.int4 if packs else formats.int8)(weight, first.channels, name)


def narrowed(source: Array, uses: Sequence[Layer], wanted: str, name: str) -> Narrow | str:
    """A weight's narrow form, or the reason why it has none."""
    if any(layer.weight.dtype != dtypes.FLOAT32 for layer in uses):
        return "computed in float64"
    wide = source.astype(np.float32, copy=False)
    if not np.isfinite(wide).all():
        return "not finite"
    if all(layer.node.op is GATHER for layer in uses) and wide.min() <= MASKED:
        return "a mask"
    narrow = _encoded(wide, uses, wanted, name)
    if narrow.format in ("float16", "bfloat16") and narrow.error > LARGEST_HALF_ERROR:
        return f"beyond the range of {wanted}"
    return narrow if stored_bytes([narrow.node]) < source.nbytes else f"no smaller in {narrow.format}"


def replacements(narrow: Narrow, uses: Sequence[Layer]) -> dict[Node, Node]:
    """What takes the place of each layer's operand, and of the weight itself for any other reader."""
    first, source = _first(uses), narrow.node
    for view in reversed(first.chain):
        if view.op is views.TRANSPOSE:
            source = views.transpose(source, shapes.inverse(view.attrs["axes"]))
        else:
            source = views.reshape(source, view.inputs[0].shape)
    operands = {layer.weight: with_views(source, layer.chain) for layer in uses}
    return {first.source: cast(source, first.source.dtype)} | operands | {first.weight: narrow.node}
