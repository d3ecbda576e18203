"""The steps of `quantize`, in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import derived
from basalt_compile.graph import walk
from basalt_compile.graph.node import Node
from basalt_compile.ops import leaves
from basalt_compile.ops.contraction import CONTRACT
from basalt_compile.ops.indexing import GATHER
from basalt_compile.passes.effects import choose_mode
from basalt_compile.quantizing import activations, layers
from basalt_compile.quantizing.calibration import Data, Range, measure
from basalt_compile.quantizing.fixed import Fixed, Values, beneath_views, copy_of, elements, stored_bytes, stored_in
from basalt_compile.quantizing.folding import fold_norms
from basalt_compile.quantizing.formats import FORMATS, Narrow
from basalt_compile.quantizing.layers import Layer
from basalt_compile.quantizing.progress import bar
from basalt_compile.quantizing.report import Report, Row
from basalt_compile.quantizing.rewriting import rewritten
from basalt_compile.quantizing.weights import narrowed, replacements


class QuantizedGraph(Graph):
    """The graph that `quantize` returns. Its `report` is not saved with it."""

    report: Report


class _Quantizer:
    """A graph in inference, with its norms folded, and what has been decided about it so far."""

    def __init__(self, graph: Graph, exclude: Any, progress: bool | None) -> None:
        inference = choose_mode(graph._output_nodes, training=False)
        self._graph, self._progress, self._fixed = graph, progress, Fixed(graph._output_nodes, inference)
        roots = layers.in_usual_form(inference, self._fixed)
        found = layers.find(roots, self._fixed)
        self._names = layers.names_of(roots, found)
        self._excluded = layers.excluded(exclude, roots, self._names, found)
        untied = [uses[0] for uses in layers.by_source(found).values() if len(uses) == 1]
        self._roots = fold_norms(roots, [x for x in untied if self._is_free(x.source)], self._is_free, self._names)
        self._uses = layers.by_source(layers.find(self._roots, self._fixed))
        self._narrow: dict[Node, Narrow] = {}
        self._reasons: dict[Node, str] = {}
        self._ranges: dict[Node, Range] = {}

    def _is_free(self, node: Node) -> bool:
        """Whether a node may be replaced by its present value."""
        return self._fixed[node] and self._excluded.isdisjoint(stored_in([node]))

    def _name(self, source: Node) -> str:
        stored = self._uses[source][0].stored
        return stored.name or self._names[stored]

    def narrow_weights(self, wanted: str) -> None:
        factors = layers.factor_tables(self._roots, self._uses, self._fixed)
        self._reasons = dict.fromkeys(factors, "a table of factors")
        self._reasons |= {source: "excluded" for source in self._uses if not self._is_free(source)}
        sources = [source for source in self._uses if source not in self._reasons]
        with bar("weights", len(sources), self._progress) as advance:
            values = Values(sources)
            for source in sources:
                result = narrowed(values[source], self._uses[source], wanted, self._name(source))
                if isinstance(result, str):
                    self._reasons[source] = result
                else:
                    self._narrow[source] = result
                advance()

    def _computing(self) -> list[Layer]:
        """The products and convolutions whose weights are narrow."""
        return [layer for source in self._narrow for layer in self._uses[source] if layer.node.op is not GATHER]

    def calibrate(self, data: Data) -> None:
        operands = [layer.node.inputs[0] for layer in self._computing()]
        points = activations.Activations(self._roots, self._fixed).leading_to(operands)
        maxima = activations.maxima_among(points)
        with bar("calibration", data.count, self._progress) as advance:
            self._ranges = measure(data, self._roots, [x for x in points if x not in maxima], advance)
        for x in walk.ordered(maxima):
            if x in maxima and maxima[x] in self._ranges:
                self._ranges[x] = self._ranges[maxima[x]]

    def _input_range(self, layer: Layer) -> Range | None:
        return self._ranges.get(beneath_views(layer.node.inputs[0])[0])

    def result(self) -> QuantizedGraph:
        new: dict[Node, Node] = {}
        for source, narrow in self._narrow.items():
            new |= replacements(narrow, self._uses[source])
        calibrated = {layer.node for layer in self._computing() if self._input_range(layer)}
        integer = (x for x in self._computing() if self._narrow[x.source].format in ("int8", "int4"))
        dynamic = {layer.node for layer in integer if layer.node.op is CONTRACT} - calibrated
        kept = {layer.node for source in self._reasons for layer in self._uses[source]}
        roots = rewritten(
            self._roots, new, self._ranges, calibrated=calibrated, dynamic=dynamic, kept=kept, fixed=self._fixed
        )
        # With shared biases and norms, training either graph would spoil the other.
        own = {x: copy_of(x) for x in stored_in(roots) if leaves.is_variable(x) and self._is_free(x)}
        roots = walk.substitute(roots, own)
        graph = QuantizedGraph(self._graph.inputs, self._graph._packaged([derived(root) for root in roots]))
        rows = tuple(self._row(source, uses, dynamic) for source, uses in self._uses.items())
        graph.report = Report(rows, stored_bytes(self._graph._output_nodes), stored_bytes(roots))
        return graph

    def _row(self, source: Node, uses: Sequence[Layer], dynamic: set[Node]) -> Row:
        kind = " and ".join(dict.fromkeys(layers.KINDS[layer.node.op] for layer in uses))
        name, before = self._name(source), elements(source) * source.dtype.itemsize
        if (narrow := self._narrow.get(source)) is None:
            return Row(name, kind, source.dtype.name, before, before, 0.0, None, f"kept: {self._reasons[source]}")
        error = max((seen.error for layer in uses if (seen := self._input_range(layer))), default=None)
        note = "input rounded at run time" if any(layer.node in dynamic for layer in uses) else ""
        return Row(name, kind, narrow.format, before, stored_bytes([narrow.node]), narrow.error, error, note)


def quantize(
    graph: Graph,
    calibration: Any = None,
    *,
    weights: str = "int8",
    exclude: Any = (),
    batch_size: int | None = None,
    progress: bool | None = None,
) -> QuantizedGraph:
    """A graph for inference with the same inputs, outputs and state, whose weights are narrow.

    `weights` is "int8", "int4", "float16" or "bfloat16". With `calibration`, typical inputs in any form that `fit`
    takes, activations are int8 with fixed scales. `exclude` lists the layers to leave as they are: modules, weights,
    names or patterns of names. The result's `report` prints as a table of each layer's error and size.
    """
    if not isinstance(graph, Graph):
        raise ParameterError(
            f"quantize takes a Graph, not {type(graph).__name__}: give a function's .graph, Graph(inputs, "
            "module(*inputs)) for a module, or what from_onnx or from_torch returns"
        )
    if not isinstance(weights, str) or weights not in FORMATS:
        raise ParameterError(f"weights must be one of {', '.join(map(repr, FORMATS))}, not {weights!r}")
    data = None if calibration is None else Data(graph, calibration, batch_size)
    quantizer = _Quantizer(graph, exclude, progress)
    quantizer.narrow_weights(weights)
    if data is not None:
        quantizer.calibrate(data)
    return quantizer.result()
