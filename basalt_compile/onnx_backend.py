"""Basalt behind the standard `onnx.backend` interface: `prepare(model).run(inputs)`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, UnsupportedError, import_extra
from basalt_compile.frontend.function import Function, compile
from basalt_compile.graph.dtypes import Array

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

MAX_VARIANTS = 32  # compiled functions that a prepared model keeps, one for each set of bound values


class PreparedModel:
    """A model that is ready to run. Inputs whose values decide a shape are bound anew on each run; no others are."""

    def __init__(self, source: Any) -> None:
        base = import_extra("onnx.backend.base", "onnx")
        from basalt_compile.importers.onnx import loading, model, small

        self._model = loading.load(source, whole=True)
        self._inputs = {value.name: value for value in model.fed_inputs(self._model.graph)}
        self._shapes = {name: model.declared_shape(value) for name, value in self._inputs.items()}
        self._results = base.namedtupledict("Outputs", [value.name for value in self._model.graph.output])
        self._holders = {dtype: small.holder(code) for code, dtype in small.TYPES.items()}
        codes = (value.type.tensor_type.elem_type for value in self._model.graph.output)
        self._narrowed = [small.TYPES.get(code) for code in codes]
        self._bound: set[str] = set()
        self._fixed: set[str] = set()
        self._variant = functools.lru_cache(MAX_VARIANTS)(self._compile)
        self._function({})

    def _compile(self, constants: tuple[Any, ...], dims: tuple[tuple[str, int], ...]) -> Function:
        from basalt_compile.importers.onnx import model

        arrays = {name: np.frombuffer(data, dtype).reshape(shape) for name, dtype, shape, data in constants}
        return compile(model.convert(self._model, dict(dims), arrays, False))

    def _function(self, feeds: Mapping[str, Array]) -> Function | None:
        """The function for these inputs, or None if more are needed. An import that fails tells what to bind."""
        from basalt_compile.importers.common.known import NotKnownError

        sizes = {
            size: length
            for name, shape in self._shapes.items()
            if name in feeds
            for size, length in zip(shape, feeds[name].shape, strict=False)
        }
        while True:
            bound = sorted(self._bound | (feeds.keys() - self._inputs.keys()))
            if not (set(bound) <= feeds.keys() and self._fixed <= sizes.keys()):
                return None
            constants = tuple((name, feeds[name].dtype, feeds[name].shape, feeds[name].tobytes()) for name in bound)
            try:
                return self._variant(constants, tuple((name, sizes[name]) for name in sorted(self._fixed)))
            except NotKnownError as error:
                inputs = set(error.inputs) & self._inputs.keys()
                dims = set(error.dims) & {size for shape in self._shapes.values() for size in shape}
                if inputs <= self._bound and dims <= self._fixed:
                    raise
                self._bound |= inputs
                self._fixed |= dims

    def run(self, inputs: Any, **options: Any) -> tuple[Array, ...]:
        """The outputs, by position or by name, for a list of inputs, a dict of them, or a single array."""
        if not isinstance(inputs, Mapping):
            listed = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(listed) != len(self._inputs):
                raise ParameterError(f"{len(listed)} values were given, but the inputs are {list(self._inputs)}")
            inputs = dict(zip(self._inputs, listed, strict=True))
        if missing := [name for name in self._inputs if name not in inputs]:
            raise ParameterError(f"no value was given for {', '.join(map(repr, missing))}")
        feeds = {name: np.asarray(value) for name, value in inputs.items()}
        feeds |= {name: x.astype(self._holders[x.dtype]) for name, x in feeds.items() if x.dtype in self._holders}
        if (function := self._function(feeds)) is None:
            raise ParameterError(f"the inputs do not have the model's shapes, which are {self._shapes}")
        results = function(*(feeds[str(tensor.name)] for tensor in function.graph.inputs))
        pairs = zip(results if isinstance(results, tuple) else [results], self._narrowed, strict=True)
        return self._results(*(result if dtype is None else result.astype(dtype) for result, dtype in pairs))


def supports_device(device: str) -> bool:
    """Whether this is a CPU."""
    return device.partition(":")[0] == "CPU"


def prepare(model: Any, device: str = "CPU", **options: Any) -> PreparedModel:
    """Import and compile a model, so that it can be run many times."""
    if not supports_device(device):
        raise UnsupportedError(f"Basalt runs on the CPU, not on {device}")
    return PreparedModel(model)


def is_compatible(model: Any, device: str = "CPU", **options: Any) -> bool:
    """Whether `prepare` accepts the model."""
    try:
        prepare(model, device)
    except UnsupportedError:
        return False
    return True


def run_model(model: Any, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Array, ...]:
    """Prepare a model and run it once."""
    return prepare(model, device).run(inputs)


def run_node(
    node: Any, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **options: Any
) -> tuple[Array, ...]:
    """Run one node, with an array for each input that it names, in the newest opset or in `opset_version`."""
    onnx = import_extra("onnx", "onnx")
    helper = onnx.helper
    feeds = {name: np.asarray(value) for name, value in zip(filter(None, node.input), inputs, strict=True)}
    typed = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    graph = helper.make_graph([node], "node", typed, [onnx.ValueInfoProto(name=name) for name in node.output if name])
    opset = helper.make_opsetid(node.domain, options.get("opset_version", onnx.defs.onnx_opset_version()))
    return run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device)
