"""RNN, GRU and LSTM. Where the standard is silent, on `clip` and on empty sequences, they do as ONNX Runtime does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.onnx.converters.quantization import dynamically_quantized, settled
from basalt_compile.importers.onnx.extensions import extension
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import activations, arithmetic, assembly, indexing, recurrent, slicing, transcendental, views
from basalt_compile.ops.arithmetic import where
from basalt_compile.ops.contraction import matmul
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.quantization import dequantize
from basalt_compile.ops.recurrent import Activation, Cell

# Each with the defaults of its alpha and its beta, if it takes them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Node], tuple[float, ...]]] = {
    "relu": (activations.relu, ()),
    "tanh": (transcendental.tanh, ()),
    "sigmoid": (activations.sigmoid, ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: transcendental.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: arithmetic.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "elu": (activations.elu, (1.0,)),
    "softsign": (lambda x: x / (1 + arithmetic.absolute(x)), ()),
    "softplus": (activations.softplus, ()),
}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# Where each of the cell's gates is among the standard's, which are zrh and iofc.
_GATES = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 2, 3, 1)}
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _kind(call: Call) -> str:
    return call.operator.removeprefix("DynamicQuantize")


def _activations(call: Call, directions: int) -> Iterator[Activation]:
    """Those of each direction in turn. Only gates are clipped, not an LSTM's cell on its way out."""
    usual, limit = _USUAL[_kind(call)], call["clip"]
    names = list(call["activations"] or usual * directions)
    if len(names) not in (len(usual) * directions, len(usual) * 2):
        raise ParameterError(f"it needs {len(usual) * directions} activations, but has {len(names)}")
    settings = [iter(call.get(name, ())) for name in ("activation_alpha", "activation_beta")]

    def bound(name: str, clipped: bool) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise ParameterError(f"the standard has no activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        values = [next(given, default) for given, default in zip(settings, defaults, strict=False)]
        return lambda x: function(arithmetic.clip(x, -limit, limit) if clipped else x, *values)

    return (bound(name, limit is not None and index % len(usual) < 2) for index, name in enumerate(names))


def _reordered(x: Node, order: Sequence[int], axis: int = 0) -> Node:
    parts = slicing.split(x, len(order), axis)
    return assembly.concatenate([parts[index] for index in order], axis)


def _cell(call: Call, functions: Iterator[Activation], weight: Node, bias: Node | None, peepholes: Node | None) -> Cell:
    if _kind(call) == "RNN":
        return recurrent.rnn_cell(weight, next(functions))
    gate, candidate = next(functions), next(functions)
    if _kind(call) == "GRU":
        return recurrent.gru_cell(weight, bias, gate, candidate, reset_first=not call["linear_before_reset"])
    seen = slicing.split(_reordered(peepholes, (0, 2, 1)), 3) if peepholes else []
    return recurrent.lstm_cell(weight, gate, candidate, next(functions), seen, bool(call["input_forget"]))


def _directions(call: Call) -> list[bool]:
    if call["direction"] not in _REVERSED:
        raise ParameterError(f"the direction must be forward, reverse or bidirectional, not {call['direction']!r}")
    return _REVERSED[call["direction"]]


def _by_direction(call: Call, value: Node, shape: Shape, name: str) -> list[Node]:
    count = len(_directions(call))
    whole = views.assume_shape(value, (count, *shape), name)
    return [slicing.getitem(whole, index) for index in range(count)]


def _hidden_size(call: Call, x: Node, r: Node, axis: int) -> Size:
    if (x.rank, r.rank) != (3, 3):
        raise ShapeError(f"X and R need three axes, but they are {x.shape} and {r.shape}")
    return call["hidden_size"] or r.shape[axis]


@converter("RNN", "GRU", "LSTM", since=7)
def _recurrent(call: Call, x: Node, w: Node, r: Node, *others: Node | None) -> list[Node]:
    order, hidden = _GATES[call.operator], _hidden_size(call, x, r, 2)

    def matrices(weight: Node, depth: Size, name: str) -> list[Node]:
        parts = _by_direction(call, cast(weight, dtypes.computing(x.dtype)), (len(order) * hidden, depth), name)
        return [views.transpose(_reordered(part, order)) for part in parts]

    return _layer(call, x, matrices(w, x.shape[2], "W"), matrices(r, hidden, "R"), *others)


@extension(
    "DynamicQuantizeLSTM",
    direction="forward",
    hidden_size=None,
    input_forget=0,
    clip=None,
    activations=None,
    activation_alpha=(),
    activation_beta=(),
)
def _quantized_lstm(
    call: Call,
    x: Node,
    w: Node,
    r: Node,
    b: Node | None,
    lengths: Node | None,
    h: Node | None,
    c: Node | None,
    p: Node | None,
    w_scale: Node,
    w_zero: Node,
    r_scale: Node,
    r_zero: Node,
) -> list[Node]:
    """The weights are codes, and transposed. X is rounded to 8 bits as a whole, and h at each step."""
    hidden = _hidden_size(call, x, r, 1)

    def columns(x: Node, rows: Size, name: str) -> list[Node]:
        if x.rank < 2:
            return _by_direction(call, x, (), name)
        parts = _by_direction(call, x if x.rank == 3 else views.expand_dims(x, 1), (rows, 4 * hidden), name)
        return [settled(_reordered(part, _GATES["LSTM"], 1)) for part in parts]

    def matrices(codes: Node, scale: Node, zero: Node, depth: Size, name: str) -> list[Node]:
        scales, zeros = columns(scale, 1, f"{name}_scale"), columns(zero, 1, f"{name}_zero_point")
        return list(map(dequantize, columns(codes, depth, name), scales, zeros))

    ws, rs = matrices(w, w_scale, w_zero, x.shape[2], "W"), matrices(r, r_scale, r_zero, hidden, "R")
    return _layer(call, x, ws, rs, b, lengths, h, c, p, rounded=lambda x: dequantize(*dynamically_quantized(x)))


def _rounding(cell: Cell, rounded: Activation) -> Cell:
    return lambda x, state: cell(x, [rounded(state[0]), *state[1:]])


def _layer(
    call: Call,
    x: Node,
    ws: Sequence[Node],
    rs: Sequence[Node],
    b: Node | None = None,
    lengths: Node | None = None,
    h: Node | None = None,
    c: Node | None = None,
    p: Node | None = None,
    *,
    rounded: Activation = lambda x: x,
) -> list[Node]:
    """`ws` and `rs` have each direction's weights as the cells take them. `rounded` is applied to what meets them."""
    order, reversed_, batch_first = _GATES[_kind(call)], _directions(call), bool(call["layout"])
    stored, working = x.dtype, dtypes.computing(x.dtype)

    def laid_out(value: Node) -> Node:
        return views.swapaxes(value, 0, 1) if batch_first else value

    def by_direction(value: Node, shape: Shape, name: str) -> list[Node]:
        return _by_direction(call, cast(value, working), shape, name)

    x = laid_out(cast(x, working))
    (steps, batch, _), (hidden, width), absent = x.shape, rs[0].shape, [None] * len(reversed_)
    bs, ps = by_direction(b, (2 * width,), "B") if b else absent, by_direction(p, (3 * hidden,), "P") if p else absent
    zeros = views.full((len(reversed_), batch, hidden), 0, working)
    given = {"initial_h": h, "initial_c": c} if _kind(call) == "LSTM" else {"initial_h": h}
    states = [by_direction(laid_out(s) if s else zeros, (batch, hidden), name) for name, s in given.items()]
    if lengths:
        lengths = views.assume_shape(lengths, (batch,), "sequence_lens")
        lengths = indexing.checked(lengths, steps + 1, "a sequence's length", from_end=False)

    functions, results = _activations(call, len(reversed_)), []
    for reverse, own_w, own_r, own_b, own_p, *state in zip(reversed_, ws, rs, bs, ps, *states, strict=True):
        biases = [_reordered(half, order) for half in slicing.split(own_b, 2)] if own_b else []
        inner_bias = biases.pop() if biases and _kind(call) == "GRU" else None
        cell = _rounding(_cell(call, functions, own_r, inner_bias, own_p), rounded)
        projected = recurrent.with_bias(matmul(rounded(x), own_w), *biases)
        y, last = recurrent.recur(cell, projected, state, reverse=reverse, lengths=lengths)
        results.append([y, *(where(views.expand_dims(lengths, 1) > 0, s, 0) if lengths else s for s in last)])
    ys, *lasts = zip(*results, strict=True)
    y = views.moveaxis(assembly.stack(ys, 1), 2, 0 if batch_first else 2)
    return [cast(result, stored) for result in (y, *(laid_out(assembly.stack(last)) for last in lasts))]
