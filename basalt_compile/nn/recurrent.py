"""Recurrent layers. Each is a loop in C, so one compile serves every length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend import functions
from basalt_compile.frontend.leaves import parameter
from basalt_compile.frontend.tensor import Tensor, lift
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.nn.arguments import is_batch_first, positive
from basalt_compile.nn.dropout import Dropout
from basalt_compile.nn.linear import dense_weight
from basalt_compile.nn.module import Module
from basalt_compile.nn.state_dicts import Entry, transposed
from basalt_compile.ops import activations, random, recurrent, transcendental, views
from basalt_compile.ops.contraction import matmul
from basalt_compile.ops.elementwise import cast

_NONLINEARITIES = {"tanh": transcendental.tanh, "relu": activations.relu}
_ROLES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class _Recurrent(Module):
    """What the three layers share. They differ in their cells."""

    _GATES: ClassVar[int]
    _STATES: ClassVar[tuple[str, ...]] = ("h",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        *,
        batch_first: bool | None = None,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        kind = type(self).__name__
        self.batch_first = None if batch_first is None else bool(batch_first)
        self.input_size = positive(input_size, f"{kind}: input_size")
        self.hidden_size = positive(hidden_size, f"{kind}: hidden_size")
        self.num_layers = positive(num_layers, f"{kind}: num_layers")
        self.bias, self.bidirectional = bool(bias), bool(bidirectional)
        self.dropout = Dropout(dropout) if random.check_probability(dropout) else None
        hidden, width = self.hidden_size, self._GATES * self.hidden_size
        for layer in range(self.num_layers):
            features = len(self._directions) * hidden if layer else self.input_size
            for suffix in self._directions:
                setattr(self, f"weight_ih_l{layer}{suffix}", dense_weight(features, width))
                setattr(self, f"weight_hh_l{layer}{suffix}", dense_weight(hidden, width))
                for role in _ROLES[2:] if self.bias else ():
                    setattr(self, f"{role}_l{layer}{suffix}", parameter(np.zeros(width)))

    @property
    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def _cell(self, weight: Node, bias: Node | None) -> tuple[recurrent.Cell, Node | None]:
        """The cell, and the bias again if it can be added to the input instead."""
        raise NotImplementedError

    def _run(self, x: Node, state: Sequence[Node], weights: Sequence[Node], index: int, reverse: bool) -> list[Node]:
        """One direction of one layer, on [seq, batch, features]: its outputs, then its last state."""
        weight_ih, weight_hh = weights[:2]
        bias_ih, bias_hh = weights[2:] if self.bias else (None, None)
        cell, bias_hh = self._cell(weight_hh, bias_hh)
        projected = recurrent.with_bias(matmul(x, weight_ih), bias_ih, bias_hh)
        shape = (x.shape[1], self.hidden_size)
        whole = (self.num_layers * len(self._directions), *shape)
        what = f"{type(self).__name__}: the state, [layers * directions, batch, hidden_size]"
        parts = [views.slice_axis(views.assume_shape(part, whole, what), 0, index, 1) for part in state]
        initial = [views.reshape(part, shape) for part in parts] or [views.full(shape, 0.0)] * len(self._STATES)
        dtype = dtypes.promote(projected.dtype, *(part.dtype for part in initial))
        outputs, last = recurrent.recur(cell, projected, [cast(part, dtype) for part in initial], reverse=reverse)
        return [outputs, *last]

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """The last layer's output at each step, in the input's order of axes, and the state after the last step.

        A state is [layers * directions, batch, hidden_size], and an LSTM's is a pair of those. It starts as zeros.
        """
        kind, paired = type(self).__name__, len(self._STATES) > 1
        if not isinstance(x, Tensor):
            raise ParameterError(f"{kind} takes a tensor, not {type(x).__name__}")
        if x.ndim != 3 or (isinstance(x.shape[2], int) and x.shape[2] != self.input_size):
            axes = "seq, batch" if self.batch_first is False else "batch, seq"
            raise ShapeError(f"{kind} takes [{axes}, {self.input_size}], but was given {x.shape}")
        if state is not None and paired != (isinstance(state, tuple | list) and len(state) == 2):
            raise ParameterError(f"{kind}: the state must be {'a pair (h, c)' if paired else 'one tensor'}")
        initial = [] if state is None else list(state) if paired else [state]
        batch_first = is_batch_first(self.batch_first, x, kind)
        steps: Any = x.swapaxes(0, 1) if batch_first else x
        lasts: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            steps = self.dropout(steps) if layer and self.dropout else steps
            outputs = []
            for suffix in self._directions:
                weights = [getattr(self, f"{role}_l{layer}{suffix}") for role in _ROLES[: 4 if self.bias else 2]]
                output, *last = lift(self._run)(steps, initial, weights, len(lasts), bool(suffix))
                outputs.append(output)
                lasts.append(last)
            steps = functions.concatenate(outputs, -1)
        final = tuple(functions.stack(list(parts)) for parts in zip(*lasts, strict=True))
        return steps.swapaxes(0, 1) if batch_first else steps, final if paired else final[0]

    def _torch_entries(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        for name, value in vars(self).items():
            if name.startswith(_ROLES[:2]) and isinstance(value, Tensor):
                entries |= transposed(name, value)
        return entries


class RNN(_Recurrent):
    """h' = nonlinearity(x @ weight_ih + bias_ih + h @ weight_hh + bias_hh), with tanh or relu."""

    _GATES = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        *,
        batch_first: bool | None = None,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        if nonlinearity not in tuple(_NONLINEARITIES):
            raise ParameterError(f"RNN: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        self.nonlinearity = nonlinearity
        super().__init__(
            input_size,
            hidden_size,
            num_layers,
            bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
        )

    def _cell(self, weight: Node, bias: Node | None) -> tuple[recurrent.Cell, Node | None]:
        return recurrent.rnn_cell(weight, _NONLINEARITIES[self.nonlinearity]), bias


class GRU(_Recurrent):
    """A gated recurrent unit, with PyTorch's equations. The gates are reset, update and new, in that order."""

    _GATES = 3

    def _cell(self, weight: Node, bias: Node | None) -> tuple[recurrent.Cell, Node | None]:
        return recurrent.gru_cell(weight, bias), None


class LSTM(_Recurrent):
    """Long short-term memory, whose state is (h, c). The gates are input, forget, cell and output, in that order."""

    _GATES = 4
    _STATES = ("h", "c")

    def _cell(self, weight: Node, bias: Node | None) -> tuple[recurrent.Cell, Node | None]:
        return recurrent.lstm_cell(weight), bias
