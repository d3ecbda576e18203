"""A PyTorch module as a graph, by way of PyTorch's own ONNX exporter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.frontend.graph import Graph
from basalt_compile.importers.onnx import model

OPSET = 20  # the first with Gelu


def _as_tensor(value: Any) -> Any:
    return torch.tensor(value) if hasattr(value, "__array_interface__") else value


def _exported(module: Any, example_inputs: Any, dynamic_shapes: Any, optimize: bool) -> Any:
    named = example_inputs if isinstance(example_inputs, Mapping) else {}
    listed = () if named else example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,)
    modes = [(part, part.training) for part in module.modules()]
    try:
        program = torch.onnx.export(
            module.eval(),
            tuple(map(_as_tensor, listed)),
            kwargs={name: _as_tensor(value) for name, value in named.items()},
            dynamo=True,
            dynamic_shapes=dynamic_shapes,
            opset_version=OPSET,
            optimize=optimize,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UnsupportedError(f"PyTorch could not export {type(module).__name__}: {cause}") from error
    finally:
        for part, training in modes:
            part.training = training
    assert program is not None
    return program.model_proto


def convert(module: Any, example_inputs: Any, dynamic_shapes: Any, trainable: bool | Sequence[str]) -> Graph:
    """The graph of a module; see `from_torch`."""
    if not isinstance(module, torch.nn.Module):
        raise ParameterError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    # The exporter's optimiser merges and renames weights, so it is left out where they are to be trained.
    proto = _exported(module, example_inputs, dynamic_shapes, optimize=not trainable)
    if trainable is True:
        stored = {tensor.name for tensor in proto.graph.initializer}
        weights = module.named_parameters(remove_duplicate=False)
        trainable = [name for name, weight in weights if weight.requires_grad and name in stored]
    return model.convert(proto, {}, {}, trainable)
