"""Layers with a memory. It is in variable tensors, which keep their values from one call to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from basalt_compile.errors import ShapeError, UnsupportedError
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.tflite import coding
from basalt_compile.importers.tflite.converters.elementwise import activation_function
from basalt_compile.importers.tflite.converters.layers import bias_of, layer_input, of_rank
from basalt_compile.importers.tflite.reading import damaged, pick
from basalt_compile.importers.tflite.registry import converter
from basalt_compile.importers.tflite.scope import Call
from basalt_compile.ops import arithmetic, assembly, leaves, normalization, reductions, scan, slicing, views
from basalt_compile.ops.activations import sigmoid
from basalt_compile.ops.contraction import matmul
from basalt_compile.ops.quantization import dequantize
from basalt_compile.ops.recurrent import with_bias

# An LSTM's inputs. Each group has one for the input gate, the forget gate, the cell (but no peephole) and the output.
INPUT_WEIGHTS, RECURRENT_WEIGHTS, PEEPHOLES, BIASES, NORMS = 1, 5, 9, 12, 20
PROJECTION, PROJECTION_BIAS, OUTPUT_STATE, CELL_STATE = 16, 17, 18, 19
HIDDEN = 4  # among an integer LSTM's intermediates, after those of the gates
GATE_STEP = 2.0**-12  # an integer LSTM's gates have 16 bits, 12 of them after the point
NORM_EPSILON = 1e-8


def _side_by_side(call: Call, indices: Sequence[int]) -> Node:
    """Matrices of [outputs, inputs] as one right operand. Codes stay codes, with a scale for each column."""
    parts, tensors = [of_rank(call.value(at), 2, "a weight") for at in indices], [call.input(at) for at in indices]
    if not all(tensor.is_quantized and tensor.is_stored and not tensor.zeros.any() for tensor in tensors):
        return views.transpose(assembly.concatenate(parts))
    codes = assembly.concatenate([call.stored(at) for at in indices])
    scales = assembly.concatenate(
        [views.broadcast_to(coding.parameters(tensor)[0], (tensor.shape[0], 1)) for tensor in tensors]
    )
    settled = (leaves.constant(known.array(x, "a weight"), x.dtype) for x in (codes, scales))
    return views.transpose(dequantize(*settled))


def _product(call: Call, x: Node, indices: Sequence[int]) -> Node:
    rounded = layer_input(call, x, indices[0], range(x.rank - 1, x.rank), call["AsymmetricQuantizeInputs"])
    return matmul(rounded, _side_by_side(call, indices))


def _state(call: Call, index: int, batch: Node, width: int) -> Node:
    """A variable as it is stored, with a row for each of the batch's."""
    if not call.input(index).is_variable:
        raise damaged(f"its state {call.input(index).name!r} is not a variable")
    rows = views.reshape(call.stored(index), (-1, width))
    return views.assume_shape(rows, (batch.shape[-2], width), "the batch must have as many rows as the model's state")


def _keep(call: Call, index: int, stored: Node) -> None:
    tensor = call.input(index)
    call.conversion.assign(tensor, views.reshape(stored, tensor.shape))


def _in_16_bits(x: Node, step: float) -> Node:
    return arithmetic.clip(arithmetic.rint(x * (1 / step)), -(2**15), 2**15 - 1) * step


def _limited(x: Node, bound: float) -> Node:
    return arithmetic.clip(x, -bound, bound) if bound > 0 else x


class _Lstm:
    """An LSTM in floats, with narrow weights or not; or in integers, and then rounded wherever LiteRT's rounds."""

    def __init__(self, call: Call) -> None:
        self.call, self.integer = call, call.input(0).is_quantized
        self.gates = range(0 if call.has(INPUT_WEIGHTS) else 1, 4)  # without an input gate, it is 1 - the forget gate
        self.normed = call.has(NORMS + 1)
        self.squash: Callable[[Node], Node] = activation_function(call, "TANH" if self.integer else None)
        if call["KernelType"] or call["DiagonalRecurrentTensors"]:
            raise UnsupportedError("basic kernels and diagonal recurrent weights are not supported")
        if self.integer and (len(call.operator.intermediates) != HIDDEN + 1 or self.normed):
            raise UnsupportedError("in integers, it must have a cell of 16 bits and no layer norm")

    def rounded(self, gate: Node) -> Node:
        return _in_16_bits(gate, GATE_STEP) if self.integer else gate

    def bias(self, gate: int) -> Node:
        return views.reshape(bias_of(self.call, BIASES + gate, self.call.input(0), INPUT_WEIGHTS + gate), (-1,))

    def from_input(self, x: Node) -> Node:
        """The input's part in every gate, for all the steps at once."""
        sums = _product(self.call, x, [INPUT_WEIGHTS + gate for gate in self.gates])
        return self.rounded(sums if self.normed else sums + assembly.concatenate([*map(self.bias, self.gates)]))

    def gate(self, gate: int, sums: Node, cell: Node) -> Node:
        call, peephole = self.call, PEEPHOLES + min(gate, 2)
        if gate != 2 and call.has(peephole):
            sums = self.rounded(sums + call.value(peephole) * cell)
        if self.normed:
            sums = normalization.normalize(sums, -1, NORM_EPSILON) * call.value(NORMS + gate) + self.bias(gate)
        return self.squash(sums) if gate == 2 else sigmoid(sums)

    def step(self, carries: Sequence[Node], items: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        call = self.call
        tensors = [call.input(OUTPUT_STATE), call.input(CELL_STATE)]
        h, c = map(coding.decoded, carries, tensors)
        sums = self.rounded(items[0] + _product(call, h, [RECURRENT_WEIGHTS + gate for gate in self.gates]))
        parts = dict(zip(self.gates, slicing.split(sums, len(self.gates), -1), strict=True))
        forget = self.gate(1, parts[1], c)
        terms = [forget * c, (self.gate(0, parts[0], c) if 0 in parts else 1 - forget) * self.gate(2, parts[2], c)]
        if tensors[1].is_quantized:
            terms = [_in_16_bits(term, float(tensors[1].scales[0]) or 1) for term in terms]
        cell = coding.encoded(_limited(terms[0] + terms[1], call["CellClip"]), tensors[1])
        c = coding.decoded(cell, tensors[1])
        h = self.gate(3, parts[3], c) * self.squash(c)
        hidden = pick(call.operator.intermediates, HIDDEN, "intermediate") if self.integer else call.input(0)
        output = coding.encoded(h, hidden)
        if call.has(PROJECTION):
            bias = bias_of(call, PROJECTION_BIAS, hidden, PROJECTION) if call.has(PROJECTION_BIAS) else None
            h = with_bias(_product(call, coding.decoded(output, hidden), [PROJECTION]), bias)
            bound = call["ProjClip"]
            if self.integer and bound > 0:  # LiteRT bounds the codes, whatever their zero point
                bound = int(min(bound / (float(call.output.scales.max(initial=0)) or 1), 127))
            output = _limited(coding.encoded(h, tensors[0]), bound)
        return [output, cell], [output]


def _over_time(call: Call, x: Node, run: Callable[[Node], Node]) -> Node:
    """`run` takes and gives [steps, batch, features]."""
    if x.rank == 2:
        return views.squeeze(run(views.expand_dims(of_rank(x, 2, "the input"), 0)), 0)
    of_rank(x, 3, "the input")
    return run(x) if call["TimeMajor"] else views.swapaxes(run(views.swapaxes(x, 0, 1)), 0, 1)


@converter("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", on_codes=True)
def _lstm(call: Call, x: Node, *others: Node | None) -> Node:
    lstm = _Lstm(call)
    cells, outputs = (known.fixed(n, "a size") for n in of_rank(call.value(RECURRENT_WEIGHTS + 3), 2, "a weight").shape)

    def run(x: Node) -> Node:
        states = [_state(call, OUTPUT_STATE, x, outputs), _state(call, CELL_STATE, x, cells)]
        (h, c), (y,) = scan.scan(lstm.step, states, [lstm.from_input(x)])
        _keep(call, OUTPUT_STATE, h)
        _keep(call, CELL_STATE, c)
        return y

    return _over_time(call, call.value(0), run)


@converter("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(call: Call, x: Node, weight: Node, recurrent: Node, bias: Node, state: Node) -> Node:
    squash = activation_function(call)

    def step(carries: Sequence[Node], items: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        h = squash(items[0] + _product(call, carries[0], [2]))
        return [h], [h]

    def run(x: Node) -> Node:
        start = _state(call, 4, x, known.fixed(bias.count, "the number of units"))
        (h,), (y,) = scan.scan(step, [start], [_product(call, x, [1]) + bias])
        _keep(call, 4, h)
        return y

    return _over_time(call, x, run)


@converter("SVDF")
def _svdf(call: Call, x: Node, features: Node, taps: Node, bias: Node | None, state: Node) -> Node:
    """Each filter is a dense layer's output, convolved over its last values. `Rank` filters add up to a unit."""
    filters, length = (known.fixed(size, "a size") for size in of_rank(taps, 2, "the weight over time").shape)
    if call["Rank"] < 1 or filters % call["Rank"] or not length:
        raise ShapeError(f"a rank of {call['Rank']} does not suit {filters} filters of {length} steps")
    memory = call.input(4)
    old = views.reshape(_state(call, 4, of_rank(x, 2, "the input"), filters * length), (x.shape[0], filters, length))
    newest = views.expand_dims(coding.encoded(_product(call, x, [1]), memory), 2)
    kept = assembly.concatenate([views.slice_axis(old, 2, 1, length - 1), newest], 2)
    _keep(call, 4, kept)
    terms = views.reshape(coding.decoded(kept, memory) * taps, (x.shape[0], filters // call["Rank"], -1))
    y = with_bias(reductions.sum(terms, 2), bias and bias_of(call, 3, memory, 2))
    return y if call.output.is_quantized else activation_function(call)(y)  # LiteRT's integer kernel applies none
