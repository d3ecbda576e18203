"""Running converters over the nodes of a graph, a subgraph or a function."""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import onnx

from basalt_compile.errors import BasaltError, GraphError, ParameterError, UnsupportedError
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known, patterns
from basalt_compile.importers.onnx import loading, operators, registry, small, tensors

Value: TypeAlias = Any  # a Node; a tuple of them for a sequence; None for an absent input or an empty optional
FunctionKey: TypeAlias = tuple[str, str, str]  # domain, name and overload

MAX_FUNCTION_DEPTH = 64
BODIES_OPSET = 18  # the first in which every activation has a function body
# The inputs that may be of the small element types, which Basalt lacks.
CODES = {
    "Cast": (0,),
    "CastLike": (0, 1),
    "DequantizeLinear": (0, 2),
    "GatherBlockQuantized": (0, 3),
    "QuantizeLinear": (2,),
}


def describe(node: onnx.NodeProto) -> str:
    """An operator and its node's name, or failing that its first output's."""
    operator = f"{node.domain}.{node.op_type}" if operators.domain_of(node.domain) else node.op_type
    return f"{operator} (node {node.name or next(iter(node.output), '')!r})"


def initializers(graph: onnx.GraphProto) -> dict[str, Any]:
    """A graph's stored tensors, dense and sparse, by name."""
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {tensor.name: tensor for tensor in graph.initializer} | sparse


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """The names that a node needs, those that its subgraphs take from outside included."""
    yield from filter(None, node.input)
    for graph in loading.subgraphs(node):
        own = {*initializers(graph), *(value.name for value in graph.input)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in _reads(inner)), *(value.name for value in graph.output)]
        yield from (name for name in used if name not in own)


def needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that these outputs depend on, each after those that it reads."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sources: dict[int, list[int]] = {}
    waiting = [makers[name] for name in outputs if name in makers]
    while waiting:
        if (index := waiting.pop()) not in sources:
            sources[index] = [makers[name] for name in _reads(nodes[index]) if name in makers]
            waiting += sources[index]
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        raise GraphError(f"the model has a cycle through {describe(nodes[error.args[1][0]])}") from error


@dataclass(frozen=True)
class Scope:
    """What a node can see: values by name, the opsets, the model's functions, and its function's attributes.

    A value may still be a stored tensor, which becomes a constant when it is first read.
    """

    values: ChainMap[str, Value]
    opsets: Mapping[str, int]
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    depth: int = 0
    declared: Mapping[str, Sequence[int | str]] = field(default_factory=dict)  # the model's inputs' and outputs' shapes

    def small_type(self, name: str) -> int | None:
        """A value's element type, if that is one of `small.TYPES`."""
        value = self.values.get(name)
        if isinstance(value, onnx.TensorProto) and value.data_type in small.TYPES:
            return int(value.data_type)
        return value.code if isinstance(value, small.Small) else None

    def read(self, name: str, *, widened: bool = False) -> Value:
        """The value with this name; None for the empty name. One of a small element type must be `widened`."""
        if not name:
            return None
        owner = next((values for values in self.values.maps if name in values), None)
        if owner is None:
            raise GraphError(f"nothing in the model gives the value {name!r}")
        if code := self.small_type(name):
            if not widened:
                raise UnsupportedError(f"the element type {small.TYPES[code]} can only be cast or dequantised")
            value = owner[name]
            return value.values if isinstance(value, small.Small) else tensors.codes(tensors.to_array(value), name)
        if isinstance(owner[name], onnx.TensorProto | onnx.SparseTensorProto):
            owner[name] = tensors.constant(tensors.to_array(owner[name]), name)
        return owner[name]

    def function_for(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        """The model's own function that a node calls."""
        return self.functions.get((node.domain, node.op_type, node.overload))

    def obstacle(self, node: onnx.NodeProto) -> str | None:
        """Why a node's operator cannot be imported, or None if it can."""
        domain = operators.domain_of(node.domain)
        return None if self.function_for(node) else operators.obstacle(domain, node.op_type, self.opsets.get(domain, 1))

    def can_read(self, node: onnx.NodeProto) -> bool:
        """Whether all that a node needs has been converted."""
        return all(name in self.values for name in _reads(node))

    def convert(self, node: onnx.NodeProto) -> None:
        """Give a node's outputs their values. An error is made to name the node."""
        try:
            if reason := self.obstacle(node):
                raise UnsupportedError(reason)
            results = Call(self, node).results()
            if any(node.output[len(results) :]):
                raise UnsupportedError(f"only its first {len(results)} outputs are supported")
        except BasaltError as error:
            error.args = (f"{describe(node)}: {error}",)
            raise
        for name, value in zip(node.output, results, strict=False):
            if name:
                self.values[name] = patterns.recognised(known.folded(value)) if isinstance(value, Node) else value

    def run(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Value]:
        """Convert what these outputs need, and return them."""
        for node in needed(nodes, outputs):
            self.convert(node)
        return [self.read(name) for name in outputs]


class Call:
    """One node, as its converter sees it. `call["axis"]` is an attribute, or the standard's default, or None."""

    def __init__(self, scope: Scope, node: onnx.NodeProto) -> None:
        self.scope, self.node, self.operator = scope, node, node.op_type
        self._domain = operators.domain_of(node.domain)
        self.opset = scope.opsets.get(self._domain, 1)
        self._schema = operators.schema_of(self._domain, node.op_type, self.opset)
        self.given = {
            attribute.name: scope.attributes[attribute.ref_attr_name] if attribute.ref_attr_name else attribute
            for attribute in node.attribute
            if not attribute.ref_attr_name or attribute.ref_attr_name in scope.attributes
        }
        formal = self._schema.attributes if self._schema else {}
        defaults = {name: entry.default_value for name, entry in formal.items() if entry.default_value.type}
        self._attributes = defaults | self.given
        self.defaults: Mapping[str, Any] = {}  # of an operator that the standard lacks
        codes = CODES.get(self.operator, ())
        self.inputs = [scope.read(name, widened=index in codes) for index, name in enumerate(node.input)]

    def __getitem__(self, name: str) -> Any:
        return self.get(name, None)

    def get(self, name: str, default: Any) -> Any:
        """An attribute, or `default` if neither the node nor the standard gives it."""
        if name in self._attributes:
            return tensors.attribute_value(self._attributes[name])
        return self.defaults.get(name, default)

    def small_type(self, index: int) -> int | None:
        """The element type of an input that is given in a wider one."""
        return self.scope.small_type(self.node.input[index]) if index < len(self.node.input) else None

    def wants(self, output: int) -> bool:
        """Whether the node has this optional output."""
        return output < len(self.node.output) and bool(self.node.output[output])

    def declared_like(self, output: int, operand: int) -> bool:
        """Whether the model says that an output of the node has the shape of one of its inputs."""
        shape = self.scope.declared.get(self.node.output[output]) if self.wants(output) else None
        return bool(shape) and shape == self.scope.declared.get(self.node.input[operand])

    def standard(self, operator: str, x: Node, attributes: Mapping[str, Any]) -> Value:
        """The result of one of the standard's operators of one input."""
        node = onnx.helper.make_node(operator, ["x"], ["y"], **attributes)
        return Scope(ChainMap({"x": x}), {"": BODIES_OPSET}, {}).run([node], ["y"])[0]

    def subgraph(self, graph: onnx.GraphProto, inputs: Sequence[Value] = ()) -> list[Value]:
        """The outputs of a graph attribute for these inputs. It sees the outer values, and may be run many times."""
        stored = initializers(graph)
        if len(inputs) > len(graph.input) or any(value.name not in stored for value in graph.input[len(inputs) :]):
            raise ParameterError(f"its subgraph takes {len(graph.input)} inputs, but is given {len(inputs)}")
        own = stored | {formal.name: value for formal, value in zip(graph.input, inputs, strict=False)}
        inner = replace(self.scope, values=self.scope.values.new_child(own))
        return inner.run(graph.node, [value.name for value in graph.output])

    def expand(self) -> list[Value]:
        """The outputs by the standard's function body, which a converter may leave its rare cases to."""
        node = onnx.helper.make_node(self.operator, self.node.input, self.node.output, domain=self._domain)
        for name, attribute in self._attributes.items():
            node.attribute.append(attribute)
            node.attribute[-1].name = name
        function = operators.body(self._schema, self.opset, node, self.inputs)
        if not function.node:
            raise UnsupportedError("the standard has no function body for these attributes and input types")
        return self._apply(function)

    def _apply(self, function: onnx.FunctionProto) -> list[Value]:
        if self.scope.depth >= MAX_FUNCTION_DEPTH:
            raise GraphError("the model's functions call each other without end")
        inner = Scope(
            ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, self.inputs, strict=False))),
            {**self.scope.opsets, **operators.opsets_of(function.opset_import)},
            self.scope.functions,
            {attribute.name: attribute for attribute in function.attribute_proto} | self._attributes,
            self.scope.depth + 1,
        )
        return inner.run(function.node, [name if self.wants(i) else "" for i, name in enumerate(function.output)])

    def results(self) -> list[Value]:
        """The node's outputs: by the model's own function, by a converter, or by the standard's body."""
        if function := self.scope.function_for(self.node):
            return self._apply(function)
        if self._schema:
            operators.check(self.node, self._schema, self.given)
        if (convert := registry.find(self._domain, self.operator, self.opset)) is None:
            return self.expand()
        result = convert(self, *self.inputs)
        return result if isinstance(result, list) else [result]
