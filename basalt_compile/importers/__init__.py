"""Graphs from trained models. The libraries that read them are imported on first use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from basalt_compile.errors import import_extra
from basalt_compile.frontend.graph import Graph
from basalt_compile.importers.common.trainable import as_choice

__all__ = ["copy_to_torch", "from_onnx", "from_tflite", "from_torch"]


def from_onnx(
    path_or_proto: Any,
    *,
    dims: Mapping[str, int] | None = None,
    constants: Mapping[str, Any] | None = None,
    trainable: bool | Sequence[str] = False,
) -> Graph:
    """The graph of an ONNX model, given as a path, a `ModelProto` or its bytes.

    Named dimensions stay run-time sizes unless `dims` fixes them. `constants` binds inputs to arrays, as those whose
    values decide a shape need. `trainable` turns all weights, or those that it names, into parameters.
    """
    import_extra("onnx", "onnx")
    from basalt_compile.importers.onnx import loading, model

    return model.convert(loading.load(path_or_proto), dims or {}, constants or {}, as_choice(trainable))


def from_tflite(path: Any, *, dims: Mapping[str, int] | None = None, trainable: bool | Sequence[str] = False) -> Graph:
    """The graph of a TensorFlow Lite model, given as a path or as its bytes.

    Inputs and outputs keep the file's dtypes and layout. A free first axis is named `batch`, and stays a run-time size
    unless `dims` fixes it. `trainable` turns all float weights, or those that it names, into parameters.
    """
    import_extra("tflite", "tflite")
    from basalt_compile.importers.tflite import model, reading

    return model.convert(reading.read(path), dims or {}, as_choice(trainable))


def from_torch(
    module: Any, example_inputs: Any = None, *, dynamic_shapes: Any = None, trainable: bool | Sequence[str] = False
) -> Graph:
    """The graph of a PyTorch module, traced on example inputs; or of an `ExportedProgram`, or the path of a saved one.

    `dynamic_shapes` names the axes that may change, as in `({0: "batch"},)`. `trainable` turns the parameters that
    require a gradient, or those that it names, into Basalt's. Buffers that `forward` writes become state, and the parts
    that are not in `eval()` follow `compile(training=...)`. The module is left as it was.
    """
    import_extra("torch", "torch")
    from basalt_compile.importers.torch import model

    return model.convert(module, example_inputs, dynamic_shapes, as_choice(trainable))


def copy_to_torch(graph: Graph, module: Any) -> None:
    """Copy the parameters and states of a graph from `from_torch` into a PyTorch module: all by name, or none."""
    import_extra("torch", "torch")
    from basalt_compile.importers.torch import weights

    weights.copy_back(graph, module)
