"""LSTM, GRU and plain recurrent layers, each as one loop over a length that may be named."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from basalt_compile.graph.node import Node
from basalt_compile.importers.torch import markers
from basalt_compile.importers.torch.registry import Call, converter, decomposition
from basalt_compile.ops import activations, assembly, random, recurrent, slicing, views
from basalt_compile.ops.contraction import matmul
from basalt_compile.ops.transcendental import tanh

for _kind in markers.RECURRENT:
    decomposition(f"{_kind}.input")(functools.partial(markers.whole_recurrent, _kind))


def _direction(
    kind: str, x: Node, state: Sequence[Node], weights: Sequence[Node], biased: bool, reverse: bool
) -> tuple[Node, list[Node]]:
    """The weights are those of the input and of the state, then their biases, then an LSTM's projection."""
    of_input, of_state = map(views.transpose, weights[:2])
    biases, projection = (weights[2:4], weights[4:]) if biased else ([None, None], weights[2:])
    if kind == "gru":
        cell, biases = recurrent.gru_cell(of_state, biases[1]), biases[:1]
    elif kind == "lstm":
        cell = recurrent.lstm_cell(of_state)
    else:
        cell = recurrent.rnn_cell(of_state, tanh if kind == "rnn_tanh" else activations.relu)

    def projected(item: Node, carried: Sequence[Node]) -> list[Node]:
        h, c = cell(item, carried)
        return [matmul(h, views.transpose(projection[0])), c]

    steps = recurrent.with_bias(matmul(x, of_input), *biases)
    return recurrent.recur(projected if projection else cell, steps, state, reverse=reverse)


@converter("basalt::recurrent")
def _recurrent(
    call: Call,
    kind: str,
    x: Node,
    state: Sequence[Node],
    weights: Sequence[Node],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Node]:
    y, directions = call.working(views.swapaxes(x, 0, 1) if batch_first else x), 1 + bidirectional
    share, lasts = len(weights) // (layers * directions), []
    for layer in range(layers):
        if layer and training and dropout:
            y = random.dropout(y, dropout, call.new_key())
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            first = [slicing.getitem(call.working(part), index) for part in state]
            first = [views.assume_shape(part, (y.shape[1], part.shape[1]), "the first state") for part in first]
            own = [call.working(weight) for weight in weights[index * share : (index + 1) * share]]
            output, last = _direction(kind, y, first, own, biased, index % directions == 1)
            outputs.append(output)
            lasts.append(last)
        y = assembly.concatenate(outputs, -1)
    return [views.swapaxes(y, 0, 1) if batch_first else y, *map(assembly.stack, zip(*lasts, strict=True))]
