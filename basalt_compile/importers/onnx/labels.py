"""Text labels that a classifier looks up just before it gives them. Tensors hold no text, so they stay indices."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx

_RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze")


@dataclass
class Lookups:
    """The labels in each list, and behind each output; and the graph's nodes, less their casts of labels to text."""

    nodes: list[onnx.NodeProto]
    lists: dict[str, tuple[str, ...]] = field(default_factory=dict)
    outputs: dict[str, tuple[str, ...]] = field(default_factory=dict)


def find(graph: onnx.GraphProto) -> Lookups:
    """The lookups of a graph; or none, if it does anything else with such text."""
    lists = {
        tensor.name: tuple(text.decode(errors="replace") for text in tensor.string_data)
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.STRING and len(tensor.dims) == 1
    }
    found, nothing = Lookups([], lists), Lookups(list(graph.node))
    for node in graph.node if lists else ():
        source = node.input[0] if node.input else ""
        is_to_text = node.op_type == "Cast" and any(
            a.name == "to" and a.i == onnx.TensorProto.STRING for a in node.attribute
        )
        if source in lists and node.op_type == "ArrayFeatureExtractor":
            found.outputs[node.output[0]] = lists[source]
        elif source in found.outputs and (is_to_text or node.op_type in _RESHAPING):
            found.outputs[node.output[0]] = found.outputs[source]
            node = onnx.helper.make_node("Identity", node.input, node.output) if is_to_text else node
        elif any(name in lists or name in found.outputs for name in node.input) or any(
            a.HasField("g") for a in node.attribute
        ):
            return nothing
        found.nodes.append(node)
    return found if lists and not any(value.name in lists for value in graph.output) else nothing
