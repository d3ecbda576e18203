"""What all optimizers share: their parameters, their state, the learning rate and gradient clipping."""

from __future__ import annotations

import itertools
import math
import numbers
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import GraphError, ParameterError
from basalt_compile.frontend import finite
from basalt_compile.frontend.eager import forms
from basalt_compile.frontend.eager.evaluation import GRADIENTS, read
from basalt_compile.frontend.eager.programs import Programs
from basalt_compile.frontend.leaves import state
from basalt_compile.frontend.tensor import StoredTensor, Tensor, derived, lift
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.native.context import Context, common_context, current
from basalt_compile.ops import arithmetic, leaves, reductions, transcendental
from basalt_compile.ops.elementwise import cast
from basalt_compile.optim.bounds import largest
from basalt_compile.passes.computation import Check, Computation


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


def _clipping(norm: Node, max_norm: float) -> Node:
    """What scales gradients down together if their norm is above `max_norm`, by PyTorch's formula."""
    return arithmetic.minimum(max_norm / (norm + 1e-6), 1)


@lift
def _norm_and_clipped(gradients: Sequence[Node], max_norm: float) -> list[Node]:
    norm = global_norm(gradients)
    return [norm, *(g * cast(_clipping(norm, max_norm), g.dtype) for g in gradients)]


def clip_grad_norm(params: Iterable[StoredTensor], max_norm: float, context: Context) -> float:
    """Scale the parameters' `.grad` down together, to a norm of at most `max_norm`. It returns the norm before."""
    limit, tensors = within(max_norm, "max_norm", open_below=True), _listed(params)
    common_context([context, *(tensor._context for tensor in tensors)])
    gradients = {tensor: gradient for tensor in tensors if (gradient := tensor.grad) is not None}
    if not gradients:
        return 0.0
    results = _norm_and_clipped(list(gradients.values()), limit)
    norm, *arrays = read([result._now() for result in results], context)
    if not math.isfinite(norm):
        raise GraphError(f"the gradients' norm is {norm}, so they cannot be clipped: check the data for NaN")
    GRADIENTS.update(zip((tensor._variable for tensor in gradients), arrays, strict=True))
    return float(norm)


def _listed(params: Iterable[StoredTensor]) -> list[StoredTensor]:
    if not isinstance(params, Iterable):
        raise ParameterError(f"give parameters, such as a module's .parameters(), not {type(params).__name__}")
    tensors: list[Any] = [params] if isinstance(params, Tensor) else list(params)
    for tensor in tensors:
        if (
            not isinstance(tensor, StoredTensor)
            or tensor._node.op is not leaves.PARAMETER
            or not dtypes.is_float(tensor.dtype)
        ):
            raise ParameterError(f"an optimizer takes floating-point parameters, but was given {tensor!r}")
    return list(dict.fromkeys(tensors))


class Optimizer:
    """The base of optimizers. Parameters that are frozen, or that the loss does not depend on, are left alone."""

    # These are written into compiled steps, so a change would have no effect; only `lr` can be set.
    _setting_names: tuple[str, ...] = ("max_grad_norm",)

    def __init__(self, params: Iterable[StoredTensor], lr: float, max_grad_norm: float | None) -> None:
        self.parameters = _listed(params)
        if not self.parameters:
            raise ParameterError("an optimizer needs at least one parameter")
        self.max_grad_norm = None if max_grad_norm is None else within(max_grad_norm, "max_grad_norm", open_below=True)
        self._context = common_context(tensor._context for tensor in self.parameters) or current()
        self._dtype = dtypes.computing(dtypes.promote(*(tensor.dtype for tensor in self.parameters)))
        self._positions = {tensor._node: index for index, tensor in enumerate(self.parameters)}
        self._state: dict[str, StoredTensor] = {}
        self._programs = Programs()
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

    def zero_grad(self) -> None:
        """Forget the gradients that `backward` has gathered."""
        for tensor in self.parameters:
            GRADIENTS.pop(tensor._variable, None)

    def step(self) -> None:
        """Update each parameter from its `.grad`. A step that would not be finite raises, and updates nothing."""
        self._context.check_open()
        arrays = [None if tensor._variable.frozen else GRADIENTS.get(tensor._variable) for tensor in self.parameters]
        present = tuple([array is not None for array in arrays])
        if any(present):
            given = [array for array in arrays if array is not None]
            self._programs.run(self._context, present, lambda: self._step_from_inputs(present), given, flush=True)

    def _step_from_inputs(self, present: Sequence[bool]) -> Computation:
        nodes = [tensor._node for tensor in itertools.compress(self.parameters, present)]
        gradients = forms.stand_ins([(node.shape, node.dtype) for node in nodes])
        updates, checks = self._step(dict(zip(nodes, gradients, strict=True)))
        return Computation(tuple(gradients), (), tuple(updates.items()), tuple(checks))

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
        self._programs = Programs()
        self._slot("lr", (), self._dtype)

    def _slot_for(self, parameter: Node, name: str) -> Node:
        return self._slot(f"{self._positions[parameter]}.{name}", parameter.shape, dtypes.computing(parameter.dtype))

    def _step(self, gradients: Mapping[Node, Node]) -> tuple[dict[Node, Node], list[Check]]:
        """The next values of these parameters and of the optimizer's state, and the checks that keep them finite."""
        wide = {parameter: cast(g, dtypes.computing(g.dtype)) for parameter, g in gradients.items()}
        lr, length, checks = self._state["lr"]._node, None, []
        if self.max_grad_norm is not None:
            norm = global_norm(wide.values())
            checks.append(finite.unless(arithmetic.isfinite(norm), "a gradient is not finite, or too large to clip"))
            scale = _clipping(norm, self.max_grad_norm)
            wide, length = {parameter: g * cast(scale, g.dtype) for parameter, g in wide.items()}, norm * scale

        unbounded = []
        for dtype in dict.fromkeys(parameter.dtype for parameter in wide):
            group, working = [parameter for parameter in wide if parameter.dtype == dtype], dtypes.computing(dtype)
            bound = cast(length, working) if length else largest([wide[parameter] for parameter in group], working)
            # An ordinary weight may be within one step of the largest narrow float.
            safe = dtype == working and self._is_safe(group, bound, arithmetic.absolute(cast(lr, working)))
            if safe:
                checks.append(finite.unless(safe, "a gradient is not finite, or the step could overflow"))
                # An update that reads the check cannot be fused ahead of it, where it could not write in place.
                wide |= {parameter: wide[parameter] * cast(safe, working) for parameter in group}
            else:
                checks.append(finite.unless(arithmetic.isfinite(bound), "a gradient is not finite"))
                unbounded += group

        updates = {variable: cast(value, variable.dtype) for variable, value in self._rule(wide, lr).items()}
        written = [node for parameter in unbounded for node in (parameter, *self._slots_of(parameter))]
        return updates, checks + finite.stay_finite((node, updates[node]) for node in written if node in updates)

    def _slots_of(self, parameter: Node) -> list[Node]:
        return [slot._node for name, slot in self._state.items() if name.startswith(f"{self._positions[parameter]}.")]

    def _rule(self, gradients: Mapping[Node, Node], lr: Node) -> dict[Node, Node]:
        raise NotImplementedError

    def _is_safe(self, parameters: Sequence[Node], gradient: Node, lr: Node) -> Node | None:
        """Whether the rule keeps finite values finite, given a bound on the gradients; None if only they can tell."""
        return None
