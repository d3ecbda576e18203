"""Keeping narrow numbers narrow. Products of codes are added up in int32, and their scales applied to the sums.

Codes are widened as late as they can be: views, gathers and padding move the codes, and not their values.
"""

from __future__ import annotations

import math
from dataclasses import replace

from basalt_compile.graph import dtypes, shapes, sizes, walk
from basalt_compile.graph.node import Family, Node
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import assembly, leaves, quantization, reductions, views
from basalt_compile.ops.contraction import CONTRACT
from basalt_compile.ops.convolution import CONVOLUTION, depthwise_taps, is_depthwise
from basalt_compile.ops.elementwise import CAST, cast
from basalt_compile.ops.indexing import GATHER
from basalt_compile.ops.lowered import EXPANDING, GROUPED, NARROW, WIDENING, round_between, widening_multiply
from basalt_compile.ops.pooling import FIRST_MAX
from basalt_compile.ops.quantization import CENTRED, DEQUANTIZE, NIBBLES, QUANTIZE, ROUND_ROWS
from basalt_compile.ops.views import unviewed
from basalt_compile.ops.windows import WINDOWS, Window, pad_sides, windows
from basalt_compile.passes import winograd
from basalt_compile.passes.access import literal_value
from basalt_compile.passes.codes import INT16, Coded, nonzero
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.passes.freezing import frozen_nodes
from basalt_compile.passes.products import axes_of
from basalt_compile.targets.microkernels import (
    SCALED,
    SCALED_DEPTH,
    WEIGHT_FORMATS,
    Formats,
    Microkernel,
    integer_microkernel,
    microkernels_for,
)

EXACT_IN_FLOAT32 = 1 << 24


def _fits(limit: int, depth: Size, largest_term: int) -> bool:
    return isinstance(depth, int) and depth * largest_term < limit


def _missing(run: Size, microkernel: Microkernel) -> Size:
    """The zeros that make a run whole steps of a microkernel. One that widens its rows adds them to its copy."""
    return 0 if microkernel.widens else -run % microkernel.depth


def _scaled(sums: Node, *scales: Node | None) -> Node:
    given = [scale for scale in scales if scale is not None]
    return cast(sums, dtypes.FLOAT32) * math.prod(given[1:], start=given[0]) if given else sums


def _depthwise_sums(node: Node, a: Coded, b: Coded) -> Node:
    """Σ (a - p) w = Σ aw - p Σ w, in int32. Filters stay in 8 bits unless they have zero points."""
    window, filters = node.attrs["window"], depthwise_taps((b if b.zero is None else b.stored_as(INT16)).codes)
    patches = windows(pad_sides(a.codes, node.attrs["padding"], a.zero or 0), window)
    sums = reductions.reduce(reductions.SUM, widening_multiply.make(patches, filters), window.tap_axes)
    totals = reductions.reduce(reductions.SUM, cast(filters, dtypes.INT32), range(window.rank))
    return sums if a.zero is None else sums - views.reshape(a.zero, ()) * totals


class _Rewriter:
    def __init__(self, computation: Computation, options: Options) -> None:
        self.target, self.frozen = options.target, frozen_nodes(computation, options)
        self.microkernel = integer_microkernel(options.target)
        self.storage = dtypes.as_dtype(self.microkernel.formats.left)  # of activations
        self.coded: dict[Node, Coded] = {}

    def value(self, coded: Coded | None) -> Node | None:
        if coded is None:
            return None
        self.coded[value := coded.value] = coded
        return value

    def decoded(self, node: Node) -> Coded | None:
        """The codes that this node reads, if it does no more than that."""
        codes, *rest = node.inputs
        if node.op is CAST and codes.dtype in dtypes.NARROW_FLOATS and node.dtype == dtypes.FLOAT32:
            return Coded(codes, None, None) if self.frozen(codes) else None
        if node.op is ROUND_ROWS:
            levels = node.attrs["levels"]
            step = quantization.row_steps(codes, levels)
            whole = NARROW.make(round_between(codes * (1 / step), -levels, levels), dtype=INT16)
            return Coded(whole, None, step, span=levels)
        if node.op not in (CENTRED, DEQUANTIZE) or codes.dtype.itemsize != 1:
            return None
        zero = nonzero(cast(rest[-1], dtypes.INT32))
        span = 128 if codes.dtype == dtypes.INT8 and zero is None else 255
        coded = Coded(codes, zero, rest[0] if node.op is DEQUANTIZE else None, node.dtype, span)
        return coded if self.frozen(codes) or unviewed(codes).op is NIBBLES else coded.stored_as(self.storage)

    def integer_product(self, node: Node, a: Coded, b: Coded) -> Node | None:
        """Σ (a - p)(b - q) = Σ ab - p Σ b - q (Σ a - depth p). A sum that wraps on the way is right in the end."""
        (batch, rows, depth, columns), count = axes_of(node), node.attrs["depth"]
        on_left, on_right = range(a.codes.rank - count, a.codes.rank), range(len(batch), len(batch) + count)
        exact = node.dtype == dtypes.INT32 or _fits(1 << 31, sizes.product(depth), a.span * b.span)
        if not count or not exact or a.varies_along(on_left) or b.varies_along(on_right) or b.span > 255:
            return None
        a = a.stored_as(INT16 if a.codes.dtype == INT16 else self.storage)
        b = b if b.codes.dtype == INT16 else b.stored_as(dtypes.INT8)
        if not (
            rows_of_table := microkernels_for(self.target, Formats(a.codes.dtype.name, b.codes.dtype.name, "int32"))
        ):
            return None
        zero, more = leaves.scalar(0, dtypes.INT32), _missing(depth[-1], rows_of_table[0])
        left, right = (assembly.pad_axis(x.codes, axes[-1], 0, more) for x, axes in ((a, on_left), (b, on_right)))

        def of_rows(x: Node) -> Node:
            return quantization.spread(views.reshape(x, x.shape[: on_left[0]] + (1,) * len(columns)), node.shape)

        def of_columns(x: Node) -> Node:
            shape = x.shape[: len(batch)] + (1,) * len(rows) + x.shape[on_right[-1] + 1 :]
            return quantization.spread(views.reshape(x, shape), node.shape)

        def total(x: Coded, axes: range) -> Node:
            short = _fits(EXACT_IN_FLOAT32, sizes.product(depth), max(x.span, 255))  # and so in vectors
            short = short and not self.target.fixed_point
            terms = cast(cast(x.codes, dtypes.INT32), dtypes.FLOAT32 if short else dtypes.INT32)
            return cast(reductions.SUM.make(terms, axes=tuple(axes)), dtypes.INT32)

        sums, p = WIDENING.make(left, right, **node.attrs), zero if a.zero is None else of_rows(a.zero)
        sums = sums if a.zero is None else sums - p * of_columns(total(b, on_right))
        if b.zero is not None:
            sums -= of_columns(b.zero) * (of_rows(total(a, on_left)) - p * sizes.product(depth))
        return _scaled(sums, a.scale and of_rows(a.scale), b.scale and of_columns(b.scale))

    def grouped_product(self, node: Node, a: Coded, b: Coded) -> Node | None:
        """Rounded rows times 4-bit weights with a scale for each step of the microkernel, as `quantize` makes them."""
        if a.codes.dtype != INT16 or a.zero or not (a.scale and b.scale and b.zero) or b.codes.rank != 2:
            return None
        depth, columns = b.codes.shape
        fits = node.attrs == {"batch": 0, "depth": 1} and a.scale.shape[-1] == 1 and self.frozen(b.codes)
        if not fits or unviewed(b.codes).op is not NIBBLES or not microkernels_for(self.target, SCALED):
            return None
        if literal_value(unviewed(b.zero)) != 8 or (b.scale.shape[0] * SCALED_DEPTH, b.scale.shape[1]) != (
            depth,
            columns,
        ):
            return None
        if not quantization.has_upper_halves(unviewed(b.scale)):
            return None
        return GROUPED.make(a.codes, b.codes, b.scale, **node.attrs) * quantization.spread(a.scale, node.shape)

    def expanding_product(self, node: Node, b: Coded) -> Node | None:
        """Floats times one matrix of narrow weights, whose scales may vary along the depth only in groups."""
        batch, _, depth, columns = axes_of(node)
        name = "uint4" if unviewed(b.codes).op is NIBBLES else b.codes.dtype.name
        shape = (sizes.product(depth), sizes.product(columns))
        if name not in WEIGHT_FORMATS or sizes.product(batch) != 1 or not shapes.is_static(shape):
            return None
        if len(depth) > 1 and b.varies_along(range(len(batch), len(batch + depth))):
            return None
        groups = sizes.product(b.scale.shape[: len(batch + depth)]) if b.scale else 1
        if groups == shape[0] or (b.zero and sizes.product(b.zero.shape[: len(batch + depth)]) not in (1, groups)):
            return None

        def table(x: Node) -> Node:
            leading = x.shape[: len(batch + depth)]
            full = views.broadcast_to(
                quantization.spread(cast(x, dtypes.FLOAT32), leading + columns), leading + columns
            )
            return views.broadcast_to(views.reshape(full, (-1, shape[1])), (groups, shape[1]))

        zero = 0 if b.zero is None else literal_value(unviewed(b.zero))
        tables = [table(x) for x in (b.scale, b.zero if zero is None else None) if x is not None]
        return EXPANDING.make(node.inputs[0], b.codes, *tables, format=name, zero=zero, **node.attrs)

    def convolution(self, node: Node) -> Node:
        (x, w), attrs = node.inputs, node.attrs
        a, b = self.coded.get(x), self.coded[w]
        if (
            a
            and a.are_integers
            and b.are_integers
            and not (a.varies_along(range(x.rank)) or b.varies_along(range(1, w.rank - 1)))
        ):
            return self.integer_convolution(node, a, b)
        return self.rewritten(CONVOLUTION.expand(x, w, **attrs), node.inputs)

    def integer_convolution(self, node: Node, a: Coded, b: Coded) -> Node:
        x, w = node.inputs
        taps, outputs = sizes.product(w.shape[1:-1]), (w.shape[0], *[1] * (w.rank - 2), w.shape[-1])
        scale = b.scale and views.reshape(views.broadcast_to(quantization.spread(b.scale, outputs), outputs), (-1,))
        if is_depthwise(w) and self.target.fixed_point and _fits(1 << 31, taps, a.span * b.span):
            return cast(_scaled(_depthwise_sums(node, a, b), a.scale, scale), node.dtype)
        if is_depthwise(w) and _fits(EXACT_IN_FLOAT32, taps, a.span * b.span):
            # Such sums are exact in float32 too, whose vectors take no more instructions.
            centred = self.value(replace(a, scale=None, dtype=dtypes.FLOAT32))
            assert centred is not None
            filters = cast(replace(b, scale=None, dtype=dtypes.INT32).value, dtypes.FLOAT32)
            sums = self.rewritten(CONVOLUTION.expand(centred, filters, **node.attrs), (centred, filters))
            return cast(_scaled(sums, a.scale, scale), node.dtype)
        if a.codes.dtype == INT16 and scale and a.scale and self.frozen(b.codes):
            filters = replace(b, scale=None, dtype=dtypes.INT32).value
            if (found := winograd.integer_convolution(node, a.codes, filters, self.target)) and a.span <= 255:
                return _scaled(found, a.scale, scale)
        if w.shape[0] == 1 and _missing(w.shape[-2], self.microkernel) != 0 and (found := self.along_rows(node, a, b)):
            return found
        return self.rewritten(CONVOLUTION.expand(x, w, **node.attrs), node.inputs)

    def along_rows(self, node: Node, a: Coded, b: Coded) -> Node | None:
        """For channels that are not whole steps of the microkernel: each row of a window is one run, padded once."""
        w, window = node.inputs[1], node.attrs["window"]
        taps, channels, outputs = map(sizes.estimate, w.shape[-3:])
        more = -taps * channels % self.microkernel.depth
        merged = b.through(views.RESHAPE.make(w, shape=(*w.shape[1:-3], taps * channels, outputs)))
        right = merged and merged.padded([*[(0, 0)] * (window.rank - 1), (0, more), (0, 0)])
        if right is None or window.dilation[-1] != 1 or not shapes.is_static(w.shape):
            return None
        padded = pad_sides(a.codes, node.attrs["padding"], a.zero or 0)
        rows = views.reshape(padded, (*padded.shape[:-2], padded.shape[-2] * channels, 1))
        kernel, stride = (
            (*window.kernel[:-1], taps * channels + more),
            (*window.stride[:-1], window.stride[-1] * channels),
        )
        runs = windows(assembly.pad_axis(rows, rows.rank - 2, 0, more), Window(kernel, stride, window.dilation))
        zero, scale = (each and views.reshape(each, (1,) * (runs.rank - 1)) for each in (a.zero, a.scale))
        left = replace(a, codes=views.squeeze(runs, -1), zero=zero, scale=scale)
        return self.integer_product(CONTRACT.make(left.value, right.value, batch=0, depth=window.rank), left, right)

    def pooled(self, node: Node) -> Node | None:
        """The lowest code stands in for a maximum's padding."""
        (patches,) = node.inputs
        pad = patches.inputs[0] if patches.op is WINDOWS else patches
        x = (
            self.coded.get(pad.inputs[0])
            if pad.op is assembly.PAD and literal_value(pad.inputs[1]) == -math.inf
            else None
        )
        if x is None or not x.are_integers or not (x.scale and (literal_value(unviewed(x.scale)) or 0) > 0):
            return None
        window, widths = patches.attrs.get("window"), [width for pair in pad.attrs["widths"] for width in pair]
        if not window or max(window.dilation) > 1 or not shapes.is_static(widths) or max(widths) >= min(window.kernel):
            return None  # some window may be all padding
        padded = x.padded(pad.attrs["widths"], leaves.scalar(dtypes.extremes(x.codes.dtype)[0], x.codes.dtype))
        value = self.value(padded and padded.through(patches))
        return value and node.with_inputs([value])

    def replacement(self, node: Node) -> Node | None:
        first, second, *_ = *map(self.coded.get, node.inputs), None, None
        if node.count == 0 or not node.inputs or 0 in (x.count for x in node.inputs):
            return None
        if node.op is CONTRACT and second:
            found = (
                self.grouped_product(node, first, second) or self.integer_product(node, first, second)
                if first and first.are_integers and second.are_integers
                else None
            )
            narrow = node.dtype == dtypes.FLOAT32 and self.frozen(second.codes)
            return found or (self.expanding_product(node, second) if narrow else None)
        if node.op is CONVOLUTION and second:
            return self.convolution(node)
        if node.op is FIRST_MAX:
            return self.pooled(node)
        if first and (node.op.family is Family.VIEW or node.op is GATHER):
            return self.value(first.through(node))
        if first and node.op is assembly.PAD and literal_value(node.inputs[1]) == 0:
            return self.value(first.padded(node.attrs["widths"]))
        return self.value(self.decoded(node))

    def rewritten(self, root: Node, stop_at: tuple[Node, ...]) -> Node:
        return walk.rewrite([root], lambda node: self.replacement(node) or node, stop_at)[0]


def _quantized(node: Node) -> Node:
    if node.op is not QUANTIZE or node.dtype.itemsize != 1:
        return node
    return Coded(node, nonzero(cast(node.inputs[2], dtypes.INT32)), None).stored_as(node.dtype).codes


def use_integers(computation: Computation, options: Options) -> Computation:
    """Afterwards only codes that are not of 8 bits are left to their expansions."""
    rewriter = _Rewriter(computation, options)
    return computation.rewritten(lambda node: rewriter.replacement(node) or node).rewritten(_quantized)
