"""RNN, GRU and LSTM. Where the standard is silent, on `clip` and on empty sequences, they do as ONNX Runtime does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import activations, arithmetic, assembly, indexing, recurrent, slicing, transcendental, views
from basalt_compile.ops.arithmetic import where
from basalt_compile.ops.contraction import matmul
from basalt_compile.ops.elementwise import cast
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
    "elu": (lambda x, alpha: where(x >= 0, x, (transcendental.exp(arithmetic.minimum(x, 0)) - 1) * alpha), (1.0,)),
    "softsign": (lambda x: x / (1 + arithmetic.absolute(x)), ()),
    "softplus": (activations.softplus, ()),
}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# Where each of the cell's gates is among the standard's, which are zrh and iofc.
_GATES = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 2, 3, 1)}
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(call: Call, directions: int) -> Iterator[Activation]:
    """Those of each direction in turn. Only gates are clipped, not an LSTM's cell on its way out."""
    usual, limit = _USUAL[call.operator], call["clip"]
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


def _reordered(x: Node, order: Sequence[int]) -> Node:
    parts = slicing.split(x, len(order), 0)
    return assembly.concatenate([parts[index] for index in order])


def _cell(call: Call, functions: Iterator[Activation], weight: Node, bias: Node | None, peepholes: Node | None) -> Cell:
    if call.operator == "RNN":
        return recurrent.rnn_cell(weight, next(functions))
    gate, candidate = next(functions), next(functions)
    if call.operator == "GRU":
        return recurrent.gru_cell(weight, bias, gate, candidate, reset_first=not call["linear_before_reset"])
    seen = slicing.split(_reordered(peepholes, (0, 2, 1)), 3) if peepholes else []
    return recurrent.lstm_cell(weight, gate, candidate, next(functions), seen, bool(call["input_forget"]))


@converter("RNN", "GRU", "LSTM", since=7)
def _recurrent(
    call: Call,
    x: Node,
    w: Node,
    r: Node,
    b: Node | None = None,
    lengths: Node | None = None,
    h: Node | None = None,
    c: Node | None = None,
    p: Node | None = None,
) -> list[Node]:
    if call["direction"] not in _REVERSED:
        raise ParameterError(f"the direction must be forward, reverse or bidirectional, not {call['direction']!r}")
    if (x.rank, r.rank) != (3, 3):
        raise ShapeError(f"X and R need three axes, but they are {x.shape} and {r.shape}")
    order, reversed_, batch_first = _GATES[call.operator], _REVERSED[call["direction"]], bool(call["layout"])
    stored, working = x.dtype, dtypes.computing(x.dtype)

    def laid_out(value: Node) -> Node:
        return views.swapaxes(value, 0, 1) if batch_first else value

    def by_direction(value: Node, shape: Shape, name: str) -> list[Node]:
        whole = views.assume_shape(cast(value, working), (len(reversed_), *shape), name)
        return [slicing.getitem(whole, index) for index in range(len(reversed_))]

    x = laid_out(cast(x, working))
    (steps, batch, features), hidden = x.shape, call.get("hidden_size", r.shape[2])
    width, absent = len(order) * hidden, [None] * len(reversed_)
    ws, rs = by_direction(w, (width, features), "W"), by_direction(r, (width, hidden), "R")
    bs, ps = by_direction(b, (2 * width,), "B") if b else absent, by_direction(p, (3 * hidden,), "P") if p else absent
    zeros = views.full((len(reversed_), batch, hidden), 0, working)
    given = {"initial_h": h, "initial_c": c} if call.operator == "LSTM" else {"initial_h": h}
    states = [by_direction(laid_out(s) if s else zeros, (batch, hidden), name) for name, s in given.items()]
    if lengths:
        lengths = views.assume_shape(lengths, (batch,), "sequence_lens")
        lengths = indexing.checked(lengths, steps + 1, "a sequence's length", from_end=False)

    functions, results = _activations(call, len(reversed_)), []
    for reverse, own_w, own_r, own_b, own_p, *state in zip(reversed_, ws, rs, bs, ps, *states, strict=True):
        biases = [_reordered(half, order) for half in slicing.split(own_b, 2)] if own_b else []
        inner_bias = biases.pop() if biases and call.operator == "GRU" else None
        cell = _cell(call, functions, views.transpose(_reordered(own_r, order)), inner_bias, own_p)
        projected = recurrent.with_bias(matmul(x, views.transpose(_reordered(own_w, order))), *biases)
        y, last = recurrent.recur(cell, projected, state, reverse=reverse, lengths=lengths)
        results.append([y, *(where(views.expand_dims(lengths, 1) > 0, s, 0) if lengths else s for s in last)])
    ys, *lasts = zip(*results, strict=True)
    y = views.moveaxis(assembly.stack(ys, 1), 2, 0 if batch_first else 2)
    return [cast(result, stored) for result in (y, *(laid_out(assembly.stack(last)) for last in lasts))]
