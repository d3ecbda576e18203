"""A graph with its inputs and outputs named: a model that can be compiled, shown, saved, or applied like a layer."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

from basalt_compile.errors import GraphError, ParameterError, ShapeError
from basalt_compile.frontend import drawing
from basalt_compile.frontend.leaves import random_key
from basalt_compile.frontend.modes import current_switch
from basalt_compile.frontend.tensor import StoredTensor, Tensor, derived, lift, node_of
from basalt_compile.graph import validation, walk
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size, Symbolic
from basalt_compile.native.context import common_context
from basalt_compile.native.variable import write_all
from basalt_compile.ops import effects, leaves, random, resetting, scales, views


def _listed(tensors: Any, what: str) -> list[Tensor]:
    items = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    for item in items:
        node_of(item, what)
    return items


def in_order(names: Sequence[str], positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """The arguments of a call, one for each of these input names."""
    rest, expected = names[len(positional) :], f"the inputs are {', '.join(map(repr, names)) or 'none'}"
    if len(positional) > len(names):
        raise ParameterError(f"{len(positional)} values were given, but {expected}")
    for name in named:
        if name not in rest:
            raise ParameterError(
                f"{name!r} was given twice" if name in names else f"there is no input {name!r}: {expected}"
            )
    if missing := [repr(name) for name in rest if name not in named]:
        raise ParameterError(f"no value was given for {', '.join(missing)}: {expected}")
    return [*positional, *(named[name] for name in rest)]


class Graph:
    """Outputs, as a function of inputs. `outputs` is a tensor, a sequence of them, or a dict."""

    def __init__(
        self, inputs: Tensor | Sequence[Tensor], outputs: Tensor | Sequence[Tensor] | Mapping[str, Tensor]
    ) -> None:
        self._output_names = tuple(outputs) if isinstance(outputs, Mapping) else None
        self._inputs = _listed(inputs, "each input")
        self._outputs = _listed(list(outputs.values()) if isinstance(outputs, Mapping) else outputs, "each output")
        validation.validate(self._input_nodes, self._output_nodes)

    @property
    def inputs(self) -> list[Tensor]:
        """The inputs, in the order in which a call gives them."""
        return list(self._inputs)

    @property
    def outputs(self) -> list[Tensor]:
        """The outputs."""
        return list(self._outputs)

    @property
    def _input_nodes(self) -> tuple[Node, ...]:
        return tuple(tensor._node for tensor in self._inputs)

    @property
    def _output_nodes(self) -> tuple[Node, ...]:
        return tuple(tensor._node for tensor in self._outputs)

    def parameters(self) -> list[StoredTensor]:
        """The parameters that the outputs depend on, in the order of their use."""
        return [
            cast(StoredTensor, derived(node))
            for node in walk.ordered(self._output_nodes)
            if node.op is leaves.PARAMETER
        ]

    def quantization(self, tensor: Tensor) -> scales.Quantization | None:
        """The scale and the zero point of an integer input or output, if the model's file gave them."""
        return scales.quantizations_of([node_of(tensor, "an input or an output")], self._output_nodes)[0]

    def reset_state(self) -> None:
        """Put the buffers that an imported model writes in inference back to their values at its import."""
        write_all({state.attrs["variable"]: start for state, start in resetting.starts_in(self._output_nodes).items()})

    @functools.cached_property
    def _named_variables(self) -> dict[str, StoredTensor]:
        """The parameters and states under distinct names, for a module that holds this graph as a layer."""
        named: dict[str, StoredTensor] = {}
        for index, node in enumerate(filter(leaves.is_variable, walk.ordered(self._output_nodes))):
            name = node.name or str(index)
            while name in named:
                name += f"_{index}"
            named[name] = cast(StoredTensor, derived(node))
        return named

    def _switches(self) -> list[effects.Switch]:
        nodes = walk.ordered(self._output_nodes)
        return [node.attrs["switch"] for node in nodes if node.op is effects.BY_MODE and node.attrs["switch"]]

    def _packaged(self, results: Sequence[Any]) -> Any:
        """One result as itself, several as a tuple, and named ones as a dict."""
        if self._output_names is not None:
            return dict(zip(self._output_names, results, strict=True))
        return results[0] if len(results) == 1 else tuple(results)

    def _in_order(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """A call's arguments, one for each input."""
        return in_order([str(tensor.name) for tensor in self._inputs], positional, named)

    @functools.cached_property
    def _random_keys(self) -> list[Node]:
        return random.keys_in(walk.ordered(self._output_nodes))

    def _apply(self, operands: Sequence[Node], keys: Sequence[Node], switch: effects.Switch | None) -> list[Node]:
        def in_callers_mode(node: Node) -> Node:
            unowned = node.op is effects.BY_MODE and node.attrs["switch"] is None
            return effects.by_mode(node.inputs[0], node.inputs[1], switch) if unowned else node

        dims: dict[str, Size] = {}
        for node, operand in zip(self._input_nodes, operands, strict=True):
            if operand.dtype != node.dtype:
                raise ParameterError(
                    f"the input {node.name!r} is {node.dtype}, but was given {operand.dtype}: use astype"
                )
            if operand.rank != node.rank:
                raise ShapeError(f"the input {node.name!r} is {node.shape}, but was given {operand.shape}")
            for size, given in zip(node.shape, operand.shape, strict=True):
                if isinstance(size, Symbolic) and size.name:
                    dims.setdefault(size.name, given)
        replacements = {
            node: views.assume_shape(operand, walk.resized(node.shape, dims), f"the input {node.name!r}")
            for node, operand in zip(self._input_nodes, operands, strict=True)
        }
        replacements.update(zip(self._random_keys, keys, strict=True))
        outputs = walk.rewrite(self._output_nodes, in_callers_mode) if switch else self._output_nodes
        return walk.substitute(outputs, replacements, dims)

    def __call__(self, /, *tensors: Any, **named: Any) -> Any:
        """Apply the graph to other tensors, by position or by name. The result shares the graph's parameters."""
        operands = self._in_order(tensors, named)
        if not all(isinstance(operand, Tensor) for operand in operands):
            raise GraphError("a graph is applied to tensors: to run it on arrays, compile it first")
        owner = common_context(tensor._context for tensor in (*operands, *self._outputs))
        keys = [random_key(owner) for _ in self._random_keys]  # each use of a layer has its own dropout masks
        return self._packaged(lift(self._apply)(operands, keys, current_switch.get()))

    @property
    def _named_outputs(self) -> dict[str, Node]:
        names = self._output_names or [f"output {index}" for index in range(len(self._outputs))]
        return dict(zip(names, self._output_nodes, strict=True))

    def summary(self) -> str:
        """A table of the inputs, parameters, states and outputs, with totals and a count of each operation."""
        return drawing.summary(self._input_nodes, self._named_outputs)

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        return drawing.to_dot(drawing.boxes(self._input_nodes, self._named_outputs))

    def _repr_svg_(self) -> str | None:
        """What a notebook shows; for a graph that is too large to draw, it falls back to `repr`."""
        boxes = drawing.boxes(self._input_nodes, self._named_outputs)
        return drawing.to_svg(boxes) if len(boxes) <= drawing.MOST_BOXES else None

    def __reduce__(self) -> tuple[Any, ...]:
        """It pickles and deep-copies through the saved format, which is a later stage."""
        return importlib.import_module("basalt_compile.saving").pickled(self)

    def __repr__(self) -> str:
        return f"Graph({list(self._input_nodes)} -> {list(self._output_nodes)})"
