"""Graphs from trained models. The libraries that read them are imported on first use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import import_extra
from basalt_compile.frontend.graph import Graph

__all__ = ["from_onnx", "from_torch"]


def _chosen(trainable: Any) -> bool | Sequence[str]:
    return bool(trainable) if isinstance(trainable, np.bool_) else trainable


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

    return model.convert(loading.load(path_or_proto), dims or {}, constants or {}, _chosen(trainable))


def from_torch(
    module: Any, example_inputs: Any, *, dynamic_shapes: Any = None, trainable: bool | Sequence[str] = False
) -> Graph:
    """The graph of a PyTorch module in evaluation mode, traced on example inputs by PyTorch's ONNX exporter.

    `dynamic_shapes` is that of `torch.onnx.export`, such as `({0: "batch"},)`. `trainable` turns the parameters that
    require a gradient, or those that it names, into Basalt's. The module is left as it was.
    """
    for needed in ("torch", "onnx", "onnxscript"):
        import_extra(needed, "torch")
    from basalt_compile.importers import pytorch

    return pytorch.convert(module, example_inputs, dynamic_shapes, _chosen(trainable))
