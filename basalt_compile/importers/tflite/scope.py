"""Running converters over the operators of a subgraph."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from basalt_compile.errors import BasaltError, UnsupportedError
from basalt_compile.frontend.leaves import state
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.importers.common import known, patterns
from basalt_compile.importers.tflite import coding, registry
from basalt_compile.importers.tflite.reading import Operator, Subgraph, Tensor, damaged, names_of, pick
from basalt_compile.ops import leaves, views

MAX_DEPTH = 16  # of subgraphs that call each other
MAX_VARIABLE = 1 << 28  # elements. A few bytes of a file can ask for any number, and they are allocated on import
MAX_OPERATORS = 100_000  # once loops are unrolled


@dataclass(frozen=True)
class Variable:
    """A state, and the value that it starts from."""

    state: Node
    start: Array


@dataclass
class Conversion:
    """What all of a model's subgraphs share. A variable's key is its tensor, or the name in its handle."""

    subgraphs: Sequence[Subgraph]
    parameters: Mapping[Tensor, Node]
    variables: dict[Hashable, Variable] = field(default_factory=dict)
    latest: dict[Hashable, Node] = field(default_factory=dict)  # each variable's value at this point of a call
    handles: dict[str, int] = field(default_factory=dict)
    converted: int = 0

    def declare(self, key: Hashable, name: str, start: Array, shape: Shape) -> None:
        """Add a variable. Its start is broadcast to its shape."""
        sides = [known.fixed(size, "a variable's shape") for size in shape]
        if math.prod(max(side, 1) for side in sides) > MAX_VARIABLE:
            raise UnsupportedError(f"the variable {name!r} of {shape} has more than {MAX_VARIABLE:,} elements")
        start = np.broadcast_to(start, sides)
        self.variables[key] = Variable(state(start, name, start.dtype)._node, start)
        self.latest[key] = self.variables[key].state

    def assign(self, key: Hashable, value: Node) -> None:
        """Give a variable its next value."""
        old = self.variables[key].state
        if value.dtype != old.dtype:
            raise damaged(f"the variable {old.name!r} is {old.dtype}, but is given {value.dtype}")
        self.latest[key] = views.assume_shape(value, old.shape, f"the variable {old.name!r}")

    def updates(self) -> dict[Hashable, Node]:
        """The values of the variables that have been written."""
        return {key: value for key, value in self.latest.items() if value is not self.variables[key].state}


def describe(operator: Operator) -> str:
    """An operator, and the name of its first output."""
    return f"{operator.name} (making {operator.outputs[0].name!r})" if operator.outputs else operator.name


class Scope:
    """One run of a subgraph: each tensor's node, as it is stored."""

    def __init__(self, conversion: Conversion, depth: int = 0) -> None:
        self.conversion, self.depth = conversion, depth
        self.values: dict[Tensor, Node] = dict(conversion.parameters)

    def read(self, tensor: Tensor) -> Node:
        """A tensor's value at this point."""
        if tensor.is_variable and tensor not in self.values:
            if tensor not in self.conversion.variables:
                zero = coding.parameters(tensor)[1] if tensor.is_quantized else leaves.scalar(0, tensor.dtype)
                start = known.array(views.reshape(zero, ()), "a variable's zero point")
                self.conversion.declare(tensor, tensor.name, start, tensor.shape)
            return self.conversion.latest[tensor]
        if tensor not in self.values:
            if not tensor.is_stored:
                raise damaged(f"nothing gives the tensor {tensor.name!r} a value before it is read")
            name = tensor.name.partition(";")[0] or None  # the converter joins the names of all that it has fused
            self.values[tensor] = leaves.constant(tensor.array(), tensor.dtype, name=name, copy=False)
        return self.values[tensor]

    def run(self, subgraph: Subgraph, inputs: Sequence[Node]) -> list[Node]:
        """A subgraph's outputs for these inputs. An error is made to name its operator."""
        if len(inputs) != len(subgraph.inputs):
            raise damaged(f"a subgraph takes {len(subgraph.inputs)} inputs, but is given {len(inputs)}")
        self.values.update(zip(subgraph.inputs, inputs, strict=True))
        self.conversion.converted += len(subgraph.operators) + 1
        if self.conversion.converted > MAX_OPERATORS:
            raise UnsupportedError(f"with its loops unrolled, the model has more than {MAX_OPERATORS:,} operators")
        for operator in subgraph.operators:
            try:
                self.values.update(zip(operator.outputs, Call(self, operator).results(), strict=True))
            except BasaltError as error:
                error.args = (f"{describe(operator)}: {str(error).removesuffix(known.BIND_THEM)}",)
                raise
        return [self.read(tensor) for tensor in subgraph.outputs]


class Call:
    """One operator, as its converter sees it. `call["StrideW"]` is an option, or 0 if the file has none."""

    def __init__(self, scope: Scope, operator: Operator) -> None:
        self.scope, self.conversion, self.operator = scope, scope.conversion, operator

    def __getitem__(self, option: str) -> Any:
        return self.operator.options.get(option, 0)

    def choice(self, option: str, enumeration: type) -> str:
        """An option's name in one of the schema's enumerations."""
        if (name := names_of(enumeration).get(self[option])) is None:
            raise UnsupportedError(f"its {option} is {self[option]}, which is unknown")
        return name

    def has(self, index: int) -> bool:
        """Whether an optional input is there."""
        return index < len(self.operator.inputs) and self.operator.inputs[index] is not None

    def input(self, index: int) -> Tensor:
        """The record of an input that must be there."""
        if (tensor := pick(self.operator.inputs, index, "input")) is None:
            raise damaged(f"its input {index} is left out")
        return tensor

    @property
    def output(self) -> Tensor:
        """The record of the first output."""
        return pick(self.operator.outputs, 0, "output")

    def stored(self, index: int) -> Node:
        """An input as it is stored."""
        return self.scope.read(self.input(index))

    def value(self, index: int) -> Node:
        """What an input stands for."""
        return coding.decoded(self.stored(index), self.input(index))

    def subgraph(self, option: str, inputs: Sequence[Node]) -> list[Node]:
        """The outputs, for these inputs, of the subgraph that an option names."""
        if self.scope.depth >= MAX_DEPTH:
            raise damaged("its subgraphs call each other without end")
        subgraph = pick(self.conversion.subgraphs, self[option], "subgraph")
        return Scope(self.conversion, self.scope.depth + 1).run(subgraph, inputs)

    def results(self) -> list[Node]:
        """The outputs, as they are stored."""
        converter, tensors = registry.table()[self.operator.name], self.operator.inputs
        if not converter.accepts([tensor is not None for tensor in tensors]):
            raise damaged(f"it cannot have the inputs {[tensor and tensor.name for tensor in tensors]}")
        read = self.stored if converter.on_codes else self.value
        inputs = [tensor and read(index) for index, tensor in enumerate(tensors)]
        results = converter.function(self, *inputs)
        results = results if isinstance(results, list) else [results]
        if len(results) != len(self.operator.outputs):
            raise damaged(f"it has {len(results)} results, but {len(self.operator.outputs)} outputs")
        return [self._kept(*pair, converter.on_codes) for pair in zip(results, self.operator.outputs, strict=True)]

    def _kept(self, result: Node, tensor: Tensor, is_stored: bool) -> Node:
        if not is_stored and (dtypes.is_float(result.dtype) == dtypes.is_float(tensor.dtype) or tensor.is_quantized):
            result = coding.encoded(patterns.recognised(result), tensor)
        if result.dtype != tensor.dtype:
            raise damaged(f"its result is {result.dtype}, but its output is {tensor.dtype}")
        return known.folded(result)
