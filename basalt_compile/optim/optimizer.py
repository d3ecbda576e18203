"""What all optimizers share: groups, state, accumulation, clipping, and the checks that keep a step finite."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.frontend import finite
from basalt_compile.frontend.eager import forms
from basalt_compile.frontend.eager.evaluation import GRADIENTS
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.leaves import input as placeholder
from basalt_compile.frontend.step import Step, checked_updates, only_if
from basalt_compile.frontend.tensor import StoredTensor, Tensor, derived
from basalt_compile.graph import dtypes, shapes, walk
from basalt_compile.graph.node import Node
from basalt_compile.native.context import Context, common_context, current
from basalt_compile.ops import arithmetic, leaves
from basalt_compile.ops.elementwise import cast
from basalt_compile.optim import state_dicts
from basalt_compile.optim.bounds import largest
from basalt_compile.optim.clipping import clipping, global_norm
from basalt_compile.optim.groups import Group, Slots, split_into_groups
from basalt_compile.optim.settings import KERNEL_CHOICES, OF_ALL_GROUPS, check_note, count, within
from basalt_compile.passes.computation import Check, Computation


class Rule(NamedTuple):
    """What `update` has built for one parameter: the next values of some variables, from its gradient."""

    variables: list[Tensor]
    graph: Graph


class Optimizer:
    """The base of optimizers. Parameters that are frozen, or that the loss does not depend on, are left alone.

    A subclass passes its `defaults`, which must have "lr", and defines `update`. `max_grad_norm` scales all gradients
    down together. With `accumulation_steps`, so many calls make one step, on the mean of their gradients.
    """

    _built_in = False  # Basalt's own rules take `maximize`, and can read their momentum from the state

    def __init__(
        self,
        params: Any,
        defaults: Mapping[str, Any],
        *,
        max_grad_norm: float | None = None,
        accumulation_steps: int = 1,
        **unknown: Any,
    ) -> None:
        if not isinstance(defaults, Mapping) or "lr" not in defaults:
            raise ParameterError(f'an optimizer\'s defaults must be a dict with the key "lr", not {defaults!r}')
        for name in unknown:
            known = ", ".join([*defaults, *OF_ALL_GROUPS])
            advice = "leave it out, since every step is fused" if name in KERNEL_CHOICES else f"it has {known}"
            raise ParameterError(f"{type(self).__name__} has no setting {name!r}: {advice}")
        self.max_grad_norm = None if max_grad_norm is None else within(max_grad_norm, "max_grad_norm", open_below=True)
        self.accumulation_steps = count(accumulation_steps, "accumulation_steps")
        self.defaults = self._checked(dict(defaults))
        groups = [self._completed(given) for given in split_into_groups(params)]
        self.parameters: list[StoredTensor] = [tensor for group in groups for tensor in group["params"]]
        context = common_context(tensor._context for tensor in self.parameters) or current()
        self._state = Slots(context, dtypes.computing(dtypes.promote(*(tensor.dtype for tensor in self.parameters))))
        self._rules: dict[int, Rule] = {}
        self.param_groups = tuple(
            Group(self._state, index, values, self.defaults, self._built_in) for index, values in enumerate(groups)
        )

    def __init_subclass__(cls, **options: Any) -> None:
        """A class's own `update` takes the place of the rule that it inherits."""
        super().__init_subclass__(**options)
        if "update" in vars(cls):
            for name in ("_rule", "_is_safe", "_built_in"):
                setattr(cls, name, vars(Optimizer)[name])

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        """One group's settings, if the rule can use them."""
        return settings | {"lr": within(settings["lr"], "lr")}

    def _completed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        for name in given:
            if name not in self.defaults and name != "params":
                check_note(name, self.defaults)
        return {**given, **self._checked({name: given.get(name, value) for name, value in self.defaults.items()})}

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("defaults", ()):
            return self.param_groups[0][name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if "param_groups" not in vars(self) or name not in (*self.defaults, *OF_ALL_GROUPS):
            return super().__setattr__(name, value)
        if name in OF_ALL_GROUPS:
            raise ParameterError(f"an optimizer's {name} is fixed when it is made")
        if len(self.param_groups) > 1:
            raise ParameterError(f"this optimizer has several groups: set optimizer.param_groups[i][{name!r}]")
        self.param_groups[0][name] = value
        return None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_positions"}

    @property
    def lr(self) -> float:
        """The learning rate of the first group. It is state, so setting it compiles nothing."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        self.param_groups[0]["lr"] = value

    @property
    def accumulated(self) -> int:
        """How many calls' gradients are waiting for the next step: 0 just after the weights have changed."""
        return int(self._state["gathered"]._variable.read()) if "gathered" in self._state else 0

    @property
    def _context(self) -> Context:
        return self._state.context

    @functools.cached_property
    def _positions(self) -> dict[Node, int]:
        return {tensor._node: index for index, tensor in enumerate(self.parameters)}

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Refuse, since the steps that are compiled would not train the new group."""
        raise UnsupportedError(
            "give every group when the optimizer is made. To train one only later, freeze() its layers until then, and "
            "compile the step again after freeze(False)"
        )

    def state_dict(self, layout: str = "basalt") -> dict[str, Any]:
        """Copies of the "state" by parameter, and the "param_groups". The "torch" layout is PyTorch's."""
        return state_dicts.read(self, layout)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state and the settings of an optimizer like this one, from Basalt or PyTorch: all, or nothing."""
        state_dicts.prepared(self, state_dict)()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients that `backward` has gathered."""
        for tensor in self.parameters:
            if (array := GRADIENTS.pop(tensor._variable, None)) is not None and not set_to_none:
                GRADIENTS[tensor._variable] = np.zeros_like(array)

    def step(self) -> None:
        """Update each parameter from its `.grad`. A step that would not be finite raises, and updates nothing."""
        self._context.check_open()
        arrays = [None if tensor._variable.frozen else GRADIENTS.get(tensor._variable) for tensor in self.parameters]
        present = tuple([array is not None for array in arrays])
        if any(present):
            given, programs = [array for array in arrays if array is not None], self._state.programs
            programs.run(self._context, present, lambda: self._step_from_inputs(present), given, flush=True)

    def _step_from_inputs(self, present: Sequence[bool]) -> Computation:
        nodes = [tensor._node for tensor in itertools.compress(self.parameters, present)]
        gradients = forms.stand_ins([(node.shape, node.dtype) for node in nodes])
        updates, checks, _ = self._step(dict(zip(nodes, gradients, strict=True)))
        return Computation(tuple(gradients), (), tuple(updates.items()), tuple(checks))

    def update(self, parameter: StoredTensor, gradient: Tensor, group: Mapping[str, Any]) -> Mapping[Tensor, Tensor]:
        """The next values of a parameter and of its state. It runs once, to build them; `group["lr"]` is a tensor."""
        raise ParameterError(f"{type(self).__name__} must define update(parameter, gradient, group), and not step()")

    def state_for(self, parameter: StoredTensor, name: str, shape: Any = None) -> Tensor:
        """A piece of state for `update`, which starts as zeros. By default it has the parameter's shape."""
        return derived(self._slot_for(parameter._node, name, None if shape is None else shapes.as_shape(shape)))

    def _slot_for(self, parameter: Node, name: str, shape: shapes.Shape | None = None) -> Node:
        key, dtype = f"{self._positions[parameter]}.{name}", dtypes.computing(parameter.dtype)
        return self._state.node(key, parameter.shape if shape is None else shape, dtype)

    def _slots_of(self, parameter: Node) -> list[Node]:
        return [slot._node for name, slot in self._state.items() if name.startswith(f"{self._positions[parameter]}.")]

    def _counted(self, group: Group, gradients: Mapping[Node, Node]) -> tuple[dict[Node, Node], dict[Node, int]]:
        """The next value of a group's vector of step counts, and each parameter's place in it.

        Each parameter counts its own steps, so that one that is unfrozen later starts as a new one would.
        """
        places = {tensor._node: index for index, tensor in enumerate(group["params"])}
        steps = self._state.node(f"{group.prefix}steps", (len(places),), dtypes.INT64)
        return {steps: steps + leaves.constant([int(node in gradients) for node in places], dtypes.INT64)}, places

    def _by_group(self, gradients: Mapping[Node, Node]) -> list[tuple[Group, list[Node]]]:
        members = [[x._node for x in group["params"] if x._node in gradients] for group in self.param_groups]
        return [(group, nodes) for group, nodes in zip(self.param_groups, members, strict=True) if nodes]

    def _step(self, gradients: Mapping[Node, Node]) -> Step:
        """The step of these parameters and of the optimizer's state."""
        wide = {parameter: cast(g, dtypes.computing(g.dtype)) for parameter, g in gradients.items()}
        calls, checks, length, scale = self.accumulation_steps, [], None, None
        if calls > 1:
            wide = {parameter: self._slot_for(parameter, "gradient_sum") + g for parameter, g in wide.items()}
        if self.max_grad_norm is not None:
            norm = global_norm(wide.values())
            checks.append(finite.unless(arithmetic.isfinite(norm), "a gradient is not finite, or too large to clip"))
            scale = clipping(norm / calls if calls > 1 else norm, self.max_grad_norm)
            length = norm * scale
        bounded, safe, unbounded = self._bounded(wide, length)

        def times(factor: Node | None, g: Node) -> Node:
            return g * cast(factor, g.dtype) if factor else g

        # An update that reads the check cannot be fused ahead of it, where it could not write in place.
        taken = {x: times(None if x in unbounded else safe, times(scale, g)) for x, g in wide.items()}
        updates, due = dict[Node, Node](), None
        for group, members in self._by_group(wide):
            share = (-1 if self._built_in and group.get("maximize") else 1) / calls
            updates |= self._rule(group, {x: taken[x] if share == 1 else taken[x] * share for x in members})
        updates = {variable: cast(value, variable.dtype) for variable, value in updates.items()}
        if calls > 1:
            gathered = self._state.node("gathered", (), dtypes.INT64)
            due = gathered >= calls - 1
            kept = {self._slot_for(x, "gradient_sum"): times(safe, g) for x, g in wide.items()}
            kept[gathered] = gathered + 1
            updates = only_if(due, updates) | {slot: arithmetic.where(due, 0, value) for slot, value in kept.items()}
        written = [node for parameter in unbounded for node in (parameter, *self._slots_of(parameter))]
        checks += [*bounded, *finite.stay_finite((node, updates[node]) for node in written if node in updates)]
        return Step(updates, checks, due)

    def _bounded(
        self, gradients: Mapping[Node, Node], length: Node | None
    ) -> tuple[list[Check], Node | None, dict[Node, None]]:
        """Checks on the gradients, whether those that vouch for a step hold, and the parameters that have none."""
        checks, vouching, unbounded = [], [], dict[Node, None]()
        for group, members in self._by_group(gradients):
            for dtype in dict.fromkeys(parameter.dtype for parameter in members):
                alike, working = [x for x in members if x.dtype == dtype], dtypes.computing(dtype)
                bound = cast(length, working) if length else largest([gradients[x] for x in alike], working)
                lr = arithmetic.absolute(cast(group.rate, working))
                # An ordinary weight may be within one step of the largest narrow float.
                if safe := dtype == working and self._is_safe(group, alike, bound, lr):
                    checks.append(finite.unless(safe, "a gradient is not finite, or the step could overflow"))
                    vouching.append(safe)
                else:
                    checks.append(finite.unless(arithmetic.isfinite(bound), "a gradient is not finite"))
                    unbounded |= dict.fromkeys(alike)
        return checks, functools.reduce(arithmetic.logical_and, vouching) if vouching else None, unbounded

    def _traced(self, group: Group, parameter: Node) -> Rule:
        tensor = self.parameters[self._positions[parameter]]
        gradient = placeholder("gradient", parameter.shape, dtypes.computing(parameter.dtype))
        with self._context.as_current():
            given = self.update(tensor, gradient, {**group, "lr": derived(group.rate).astype(gradient.dtype)})
        if not isinstance(given, Mapping):
            raise ParameterError(
                f"{type(self).__name__}.update must return a dict of next values, such as "
                f"{{parameter: parameter - step}}, not {type(given).__name__}"
            )
        return self._as_rule(tensor, gradient, checked_updates(given))

    def _as_rule(self, parameter: StoredTensor, gradient: Tensor, updates: Mapping[Node, Node]) -> Rule:
        if strangers := updates.keys() - {parameter._node, *self._slots_of(parameter._node)}:
            raise ParameterError(f"update may change only its parameter and that one's state, not {strangers.pop()}")
        return Rule(list(map(derived, updates)), Graph(gradient, list(map(derived, updates.values()))))

    def _rule(self, group: Group, gradients: Mapping[Node, Node]) -> dict[Node, Node]:
        updates: dict[Node, Node] = {}
        for parameter, gradient in gradients.items():
            if (position := self._positions[parameter]) not in self._rules:
                self._rules[position] = self._traced(group, parameter)
            variables, graph = self._rules[position]
            values = walk.substitute(graph._output_nodes, {graph._input_nodes[0]: gradient})
            updates.update(zip((tensor._node for tensor in variables), values, strict=True))
        return updates

    def _is_safe(self, group: Group, parameters: Sequence[Node], gradient: Node, lr: Node) -> Node | None:
        """Whether the rule keeps finite values finite, given a bound on the gradients; None if only they can tell."""
        return None


class RecordedOptimizer(Optimizer):
    """An optimizer of a user's class, as a file holds it: the rules that its `update` built."""

    def update(self, parameter: StoredTensor, gradient: Tensor, group: Mapping[str, Any]) -> Mapping[Tensor, Tensor]:
        """Refuse, since a file holds no code."""
        raise UnsupportedError(
            f"the saved optimizer has no rule for {parameter.name or 'this parameter'} with these settings: make one "
            "of your own class, and give it this one's state_dict()"
        )
