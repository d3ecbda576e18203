"""What all optimizers share: their parameters, their state, the learning rate and gradient clipping."""

from __future__ import annotations

import math
import numbers
import typing
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.leaves import state
from basalt_compile.frontend.tensor import StoredTensor, derived
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.native.context import common_context, current
from basalt_compile.ops import arithmetic, leaves, reductions, transcendental
from basalt_compile.ops.elementwise import cast


def within(value: Any, what: str, low: float = 0, high: float = math.inf, *, open_below: bool = False) -> float:
    """`value`, if it is a number from `low` up to, but not including, `high`."""
    if not isinstance(value, numbers.Real) or not low <= float(value) < high or (open_below and value == low):
        upper = "finite" if high == math.inf else f"below {high}"
        raise ParameterError(f"{what} must be {'above' if open_below else 'at least'} {low} and {upper}, not {value!r}")
    return float(value)


def global_norm(gradients: Iterable[Node]) -> Node:
    """The length of all the gradients as one vector."""
    wide = (cast(g, dtypes.computing(g.dtype)) for g in gradients)
    return transcendental.sqrt(arithmetic.add_all([reductions.sum(g * g) for g in wide]))


def clipped(gradients: Mapping[Node, Node], max_norm: Any) -> dict[Node, Node]:
    """The gradients, scaled down together if their norm is above `max_norm`, by PyTorch's formula."""
    scale = arithmetic.minimum(max_norm / (global_norm(gradients.values()) + 1e-6), 1)
    return {parameter: g * cast(scale, g.dtype) for parameter, g in gradients.items()}


class Optimizer:
    """The base of optimizers. Parameters that are frozen, or that the loss does not depend on, are left alone."""

    # These are written into compiled steps, so a change would have no effect; only `lr` can be set.
    _setting_names: tuple[str, ...] = ("max_grad_norm",)

    def __init__(self, params: Iterable[StoredTensor], lr: float, max_grad_norm: float | None) -> None:
        self.parameters: list[StoredTensor] = list(
            dict.fromkeys([params] if isinstance(params, StoredTensor) else params)
        )
        for tensor in self.parameters:
            if (
                not isinstance(tensor, StoredTensor)
                or tensor._node.op is not leaves.PARAMETER
                or tensor.dtype.kind != "f"
            ):
                raise ParameterError(f"an optimizer takes floating-point parameters, but was given {tensor!r}")
        if not self.parameters:
            raise ParameterError("an optimizer needs at least one parameter")
        self.max_grad_norm = None if max_grad_norm is None else within(max_grad_norm, "max_grad_norm", open_below=True)
        self._context = common_context(tensor._context for tensor in self.parameters) or current()
        self._dtype = dtypes.computing(dtypes.promote(*(tensor.dtype for tensor in self.parameters)))
        self._positions = {tensor._node: index for index, tensor in enumerate(self.parameters)}
        self._state: dict[str, StoredTensor] = {}
        self._slot("lr", (), self._dtype)
        self.lr = lr

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._setting_names and name in vars(self):
            raise ParameterError(f"an optimizer's {name} is fixed when it is made; only lr can be set")
        super().__setattr__(name, value)

    @property
    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._setting_names}

    @property
    def lr(self) -> float:
        """The learning rate. It is state, so setting it compiles nothing."""
        stored = self._state["lr"].numpy()
        return self._lr if stored == stored.dtype.type(self._lr) else float(stored)

    @lr.setter
    def lr(self, value: float) -> None:
        self._state["lr"].assign(within(value, "lr"))
        self._lr = float(value)

    def _slot(self, name: str, shape: tuple[Any, ...], dtype: dtypes.DType) -> Node:
        """A piece of the optimizer's state, which is zeros when first asked for."""
        if name not in self._state:
            with self._context.as_current():
                self._state[name] = state(np.zeros(shape, dtype), f"optimizer.{name}", dtype)
        node = self._state[name]._node
        if (node.shape, node.dtype) != (shape, dtype):
            raise ParameterError(f"the optimizer's state {name!r} must be {dtype}{list(shape)}, but is {node}")
        return node

    def _adopt(self, state: Mapping[str, Node]) -> None:
        """Go on from the state that another optimizer like this one has reached."""
        self._state |= {name: typing.cast(StoredTensor, derived(node)) for name, node in state.items()}
        self._slot("lr", (), self._dtype)

    def _slot_for(self, parameter: Node, name: str) -> Node:
        return self._slot(f"{self._positions[parameter]}.{name}", parameter.shape, dtypes.computing(parameter.dtype))

    def _updates(self, gradients: Mapping[Node, Node]) -> dict[Node, Node]:
        """The next value of each parameter that has a gradient, and of the optimizer's own state."""
        wide = {parameter: cast(g, dtypes.computing(g.dtype)) for parameter, g in gradients.items()}
        updates = self._rule(
            wide if self.max_grad_norm is None else clipped(wide, self.max_grad_norm), self._state["lr"]._node
        )
        return {variable: cast(value, variable.dtype) for variable, value in updates.items()}

    def _rule(self, gradients: Mapping[Node, Node], lr: Node) -> dict[Node, Node]:
        raise NotImplementedError
