"""What a function is, apart from any build of it: enough to save it, export it, or build it again."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from basalt_compile import program
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.step import Optimizing, build_computation, check_optimizer, checked_updates, parameters_of
from basalt_compile.frontend.tensor import derived
from basalt_compile.graph import validation, walk
from basalt_compile.graph.node import Node
from basalt_compile.native.context import Context, check_threads, common_context, current
from basalt_compile.ops import effects, leaves
from basalt_compile.passes.computation import Computation
from basalt_compile.passes.effects import collect_effects
from basalt_compile.passes.recognition import recognise_attention


@dataclass(frozen=True, eq=False)
class Specification:
    """Layers may change mode, and parameters be frozen, later on; `pinned` and `trained` hold what counts here."""

    graph: Graph
    optimizer: Optimizing | None
    updates: Mapping[Node, Node]
    training: bool
    pinned: tuple[effects.Switch, ...]  # the layers that are in inference mode, whatever `training` says
    trained: tuple[Node, ...]  # the parameters that the optimizer may change
    threads: int | None
    computation: Computation = field(init=False)

    def __post_init__(self) -> None:
        def in_mode(node: Node) -> Node:
            if node.op is not effects.BY_MODE:
                return node
            return node.inputs[0 if self.training and node.attrs["switch"] not in self.pinned else 1]

        plain = Computation(self.graph._input_nodes, self.graph._output_nodes, tuple(self.updates.items()))
        plain = plain.with_roots(recognise_attention(walk.rewrite(plain.roots, in_mode)))
        computation = build_computation(plain, self.optimizer, self.trained, self.training)
        object.__setattr__(self, "computation", computation)

    @staticmethod
    def of(
        graph: Graph,
        optimizer: Optimizing | None = None,
        updates: Mapping[Any, Any] | None = None,
        training: bool | None = None,
        threads: int | None = None,
    ) -> Specification:
        """What `compile` makes of its arguments, with the layers' modes and the frozen parameters as they are now."""
        optimizer = None if optimizer is None else check_optimizer(optimizer)
        checked = checked_updates(updates)
        switches = (node.attrs.get("switch") for node in walk.ordered([*graph._output_nodes, *checked.values()]))
        return Specification(
            graph,
            optimizer,
            checked,
            training=optimizer is not None if training is None else bool(training),
            pinned=tuple(dict.fromkeys(switch for switch in switches if switch and switch.pinned)),
            trained=tuple(tensor._node for tensor in parameters_of(optimizer) if not tensor._variable.frozen),
            threads=None if threads is None else check_threads(threads),
        )

    @functools.cached_property
    def explicit(self) -> Computation:
        """The computation, validated, with every check, update and requirement on sizes listed."""
        validation.validate(self.computation.inputs, self.computation.roots)
        return collect_effects(self.computation, program.current_options())

    @functools.cached_property
    def variables(self) -> list[Node]:
        """The parameters and states that a call reads or writes."""
        return program.variables_of(self.computation)

    def owner(self) -> Context:
        """The context of its tensors, or if they have none the current one."""
        owners = [tensor._context for tensor in self.graph.outputs]
        return common_context([*owners, *(node.attrs["variable"].context for node in self.variables)]) or current()

    def with_dims(self, dims: Mapping[str, int]) -> Specification:
        """The same function, over the same variables, with some named dimensions fixed."""
        graph, count = self.graph, len(self.graph.outputs)
        inputs = {x: leaves.placeholder(str(x.name), walk.resized(x.shape, dims), x.dtype) for x in graph._input_nodes}
        roots = walk.substitute([*graph._output_nodes, *self.updates.values()], inputs, dims)
        fixed = Graph([derived(node) for node in inputs.values()], graph._packaged([*map(derived, roots[:count])]))
        return dataclasses.replace(self, graph=fixed, updates=dict(zip(self.updates, roots[count:], strict=True)))
