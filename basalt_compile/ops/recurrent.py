"""Recurrent cells, and their run over a sequence.

A cell is given a step's input already multiplied by its weights, since that is one product for the whole sequence.
Weights are [hidden, gates * hidden], with the gates in PyTorch's order. A state is h, or for an LSTM h and c.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from basalt_compile.graph.node import Node
from basalt_compile.ops import leaves, scan, slicing, views
from basalt_compile.ops.activations import sigmoid
from basalt_compile.ops.arithmetic import where
from basalt_compile.ops.contraction import matmul
from basalt_compile.ops.transcendental import tanh

Activation = Callable[[Node], Node]
Cell = Callable[[Node, Sequence[Node]], Sequence[Node]]


def with_bias(x: Node, *biases: Node | None) -> Node:
    """`x` plus those of the biases that exist."""
    present = [bias for bias in biases if bias is not None]
    return x + sum(present[1:], present[0]) if present else x


def rnn_cell(weight: Node, activation: Activation = tanh) -> Cell:
    """The cell h' = activation(x + h @ weight)."""
    return lambda x, state: [activation(matmul(state[0], weight) + x)]


def gru_cell(
    weight: Node, bias: Node | None, gate: Activation = sigmoid, candidate: Activation = tanh, reset_first: bool = False
) -> Cell:
    """The gates are reset, update and new. With `reset_first`, h is reset before its product instead of after."""

    def cell(x: Node, state: Sequence[Node]) -> list[Node]:
        (h,), (x_reset, x_update, x_new) = state, slicing.split(x, 3, -1)
        if reset_first:
            gates, new = slicing.split(weight, [2 * h.shape[-1]], -1)
            shift = slicing.split(bias, [2 * h.shape[-1]], -1) if bias else [None, None]
            h_reset, h_update = slicing.split(with_bias(matmul(h, gates), shift[0]), 2, -1)
            h_new = with_bias(matmul(gate(x_reset + h_reset) * h, new), shift[1])
        else:
            h_reset, h_update, h_new = slicing.split(with_bias(matmul(h, weight), bias), 3, -1)
            h_new = gate(x_reset + h_reset) * h_new
        update = gate(x_update + h_update)
        return [(1 - update) * candidate(x_new + h_new) + update * h]

    return cell


def lstm_cell(
    weight: Node,
    gate: Activation = sigmoid,
    candidate: Activation = tanh,
    output: Activation = tanh,
    peepholes: Sequence[Node] = (),
    coupled: bool = False,
) -> Cell:
    """The gates are input, forget, cell and output. Peepholes let the first, second and last see c.

    If `coupled`, the forget gate is 1 minus the input gate.
    """

    def cell(x: Node, state: Sequence[Node]) -> list[Node]:
        h, c = state
        i, f, g, o = slicing.split(matmul(h, weight) + x, 4, -1)
        if peepholes:
            i, f = i + peepholes[0] * c, f + peepholes[1] * c
        c = (1 - gate(i) if coupled else gate(f)) * c + gate(i) * candidate(g)
        return [gate(o + peepholes[2] * c if peepholes else o) * output(c), c]

    return cell


def recur(
    cell: Cell, x: Node, state: Sequence[Node], *, reverse: bool = False, lengths: Node | None = None
) -> tuple[Node, list[Node]]:
    """Each step's h, and the last state, for `x` of [seq, batch, gates * hidden].

    Beyond its entry in `lengths`, a row of the batch keeps its state and gives zeros.
    """

    def body(carries: Sequence[Node], items: Sequence[Node]) -> tuple[Sequence[Node], list[Node]]:
        following = cell(items[0], carries)
        if lengths is None:
            return following, [following[0]]
        live = items[1] < views.expand_dims(lengths, 1)
        return [where(live, *pair) for pair in zip(following, carries, strict=True)], [where(live, following[0], 0)]

    positions = [] if lengths is None else [leaves.iota(x.shape[0], lengths.dtype)]
    last, (outputs,) = scan.scan(body, state, [x, *positions], reverse=reverse)
    return outputs, last
