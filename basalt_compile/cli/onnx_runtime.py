"""What ONNX Runtime makes of a file, for `basalt verify`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError, import_extra
from basalt_compile.frontend.function import Function
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.ops import schemas


def _as_tensor(result: Any, meaning: schemas.Meaning | None) -> Any:
    """A classifier's maps as a table, and its text labels as their indices."""
    if meaning and isinstance(result, list):
        return np.array([[row[label] for label in meaning.classes] for row in result]).reshape(-1, len(meaning.classes))
    return np.array([*map(meaning.classes.index, result)], np.int64) if meaning and meaning.is_index else result


def reference(path: Path, function: Function, inputs: Sequence[Array], bound: Mapping[str, Any]) -> list[Array]:
    """The outputs of the file that `function` was imported from, with the constants that were `bound` then."""
    runtime = import_extra("onnxruntime", "verify")
    runtime.disable_telemetry_events()
    runtime.set_default_logger_severity(4)  # its errors are reported below, once
    options = runtime.SessionOptions()  # some of its rewrites are approximate, and its fused int8 kernels can saturate
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    named = {node.name: array for node, array in zip(function._computation.inputs, inputs, strict=True)}
    try:
        session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        for each in (each for each in session.get_inputs() if each.name in bound):
            element = each.type.removeprefix("tensor(").removesuffix(")")
            named[each.name] = np.array(bound[each.name], "float32" if element == "float" else element)
        results = session.run(None, named)
    except Exception as error:  # its exceptions have no closer base
        raise UnsupportedError(f"ONNX Runtime cannot run {path}, so nothing was compared: {error}") from error
    meanings = map(schemas.meaning_of, function.graph._output_nodes)
    results = [_as_tensor(result, next(meanings, None)) for result in results]
    if len(results) != len(function.graph.outputs) or not all(
        isinstance(result, np.ndarray) and dtypes.is_real(result.dtype) for result in results
    ):
        raise UnsupportedError(f"the outputs of {path} are not all tensors of numbers, so they cannot be compared")
    return results
