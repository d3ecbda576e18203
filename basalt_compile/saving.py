"""`save` and `load`, for graphs, functions and fitted estimators. docs/saving.md describes the format."""

from __future__ import annotations

import importlib
import io
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from basalt_compile.errors import (
    BasaltError,
    ClosedError,
    CompileError,
    OutOfMemoryError,
    ParameterError,
    UnsupportedError,
)
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.specification import Specification
from basalt_compile.frontend.step import checked_updates
from basalt_compile.frontend.tensor import derived
from basalt_compile.graph.rules import DamageError, expect
from basalt_compile.native import context
from basalt_compile.ops import leaves
from basalt_compile.optim import SGD, Adam, AdamW, Optimizer
from basalt_compile.storage import archive, files
from basalt_compile.storage.checks import field
from basalt_compile.storage.nodes import Reader, Writer, numbered

__all__ = ["load", "save"]

Place: TypeAlias = str | os.PathLike[str] | BinaryIO

_OPTIMIZERS: dict[str, Any] = {kind.__name__: kind for kind in (SGD, Adam, AdamW)}
_ESTIMATORS = "basalt_compile.ml"  # a layer above this one, so it is reached by name


def _tensors(reader: Reader, description: Any, key: str) -> list[Any]:
    return [derived(node) for node in reader.nodes(field(description, key, list))]


def _describe_graph(graph: Graph, writer: Writer) -> dict[str, Any]:
    names = graph._output_names
    if names is not None and not all(isinstance(name, str) for name in names):
        raise UnsupportedError(f"the names of outputs must be strings to be saved, but they are {names}")
    return {
        "inputs": writer.nodes(graph._input_nodes),
        "outputs": writer.nodes(graph._output_nodes),
        "output_names": names,
    }


def _restore_graph(description: Any, reader: Reader) -> Graph:
    outputs, names = _tensors(reader, description, "outputs"), field(description, "output_names", list[str] | None)
    expect(names is None or len(names) == len(set(names)) == len(outputs), "the outputs do not match their names")
    named = outputs if names is None else dict(zip(names, outputs, strict=True))
    return Graph(_tensors(reader, description, "inputs"), named)


def _describe_optimizer(optimizer: Any, writer: Writer) -> dict[str, Any]:
    name = type(optimizer).__name__
    if _OPTIMIZERS.get(name) is not type(optimizer):
        raise UnsupportedError(f"only {', '.join(_OPTIMIZERS)} can be saved, not {name}: save the function's .graph")
    return {
        "class": name,
        "settings": {"lr": optimizer.lr, **optimizer._settings},
        "parameters": writer.nodes(tensor._node for tensor in optimizer.parameters),
        "state": {key: writer.nodes([tensor._node])[0] for key, tensor in optimizer._state.items()},
    }


def _restore_optimizer(description: Any, reader: Reader) -> Optimizer:
    name, state = field(description, "class", str), field(description, "state", dict[str, int])
    expect(name in _OPTIMIZERS, f"there is no optimizer {name[:40]!r}")
    settings = field(description, "settings", dict)
    optimizer: Optimizer = _OPTIMIZERS[name](_tensors(reader, description, "parameters"), **settings)
    nodes = reader.nodes(state.values())
    expect(all(node.op is leaves.STATE for node in nodes) and len(set(nodes)) == len(nodes), "the optimizer is damaged")
    optimizer._adopt(dict(zip(state, nodes, strict=True)))
    return optimizer


def _describe_function(function: Function, writer: Writer) -> dict[str, Any]:
    specification = function._specification
    return {
        "graph": _describe_graph(specification.graph, writer),
        "updated": writer.nodes(specification.updates),
        "updates": writer.nodes(specification.updates.values()),
        "optimizer": specification.optimizer and _describe_optimizer(specification.optimizer, writer),
        "trained": writer.nodes(specification.trained),
        "training": specification.training,
        "pinned": [writer.switch(switch) for switch in specification.pinned],
        "threads": specification.threads,
    }


def _restore_function(description: Any, reader: Reader) -> Function:
    graph = _restore_graph(field(description, "graph", dict), reader)
    updated, values = (_tensors(reader, description, key) for key in ("updated", "updates"))
    expect(len(updated) == len(values), "the updates do not match their variables")
    described = field(description, "optimizer", dict | None)
    optimizer = None if described is None else _restore_optimizer(described, reader)
    trained, threads = set(reader.nodes(field(description, "trained", list))), field(description, "threads", int | None)
    specification = Specification(
        graph,
        optimizer,
        checked_updates(dict(zip(updated, values, strict=True))),
        training=field(description, "training", bool),
        pinned=tuple(numbered(reader.switches, number) for number in field(description, "pinned", list)),
        trained=tuple(each._node for each in optimizer.parameters if each._node in trained) if optimizer else (),
        threads=None if threads is None else context.check_threads(threads),
    )
    specification.explicit  # noqa: B018  (it refuses a function that could not be built)
    return Function._unbuilt(specification)


def _describe_estimator(estimator: Any, writer: Writer) -> dict[str, Any]:
    description, arrays, graphs = importlib.import_module(f"{_ESTIMATORS}.persistence").describe(estimator)
    return {
        "description": description,
        "arrays": {name: writer.array(array) for name, array in arrays.items()},
        "graphs": {name: _describe_graph(graph, writer) for name, graph in graphs.items()},
    }


def _restore_estimator(description: Any, reader: Reader) -> Any:
    arrays = {name: reader.array(key) for name, key in field(description, "arrays", dict).items()}
    graphs = {name: _restore_graph(graph, reader) for name, graph in field(description, "graphs", dict).items()}
    restore = importlib.import_module(f"{_ESTIMATORS}.persistence").restore
    return restore(field(description, "description", dict), arrays, graphs)


_KINDS: Mapping[str, tuple[Callable[[Any, Writer], Any], Callable[[Any, Reader], Any]]] = {
    "graph": (_describe_graph, _restore_graph),
    "function": (_describe_function, _restore_function),
    "estimator": (_describe_estimator, _restore_estimator),
}


def _kind_of(model: Any) -> str:
    if isinstance(model, Graph | Function):
        return "graph" if isinstance(model, Graph) else "function"
    if any(kind.__module__.startswith(f"{_ESTIMATORS}.") for kind in type(model).__mro__):
        return "estimator"
    raise ParameterError(
        f"save takes a Graph, a Function or a fitted estimator of basalt_compile.ml, not {type(model).__name__}. "
        "For a module, save Graph(inputs, module(*inputs))"
    )


def _is_path(place: Any, method: str) -> bool:
    if isinstance(place, str | os.PathLike):
        return True
    if not hasattr(place, method) or isinstance(place, io.TextIOBase):
        raise ParameterError(f"the first argument must be a path or a binary file, not {type(place).__name__}")
    return False


def save(path: Place, model: Any) -> None:
    """Write a graph, a function or a fitted estimator to a path, atomically, or to a binary file.

    A training function keeps its optimizer, step counts and random state, so that it goes on bit for bit.
    """
    place: Any = path
    is_path, kind, writer = _is_path(place, "write"), _kind_of(model), Writer()
    description = _KINDS[kind][0](model, writer)
    tables, arrays = writer.finish()
    document = {"kind": kind, "model": description, **tables}
    if not is_path:
        return archive.write(place, document, arrays)
    with files.replacing(place) as file:
        return archive.write(file, document, arrays)


def _restore(document: Mapping[str, Any], arrays: dict[str, Any]) -> Any:
    kind = field(document, "kind", str)
    expect(kind in _KINDS, f"there is no kind of model called {kind[:40]!r}")
    try:
        return _KINDS[kind][1](field(document, "model", dict), Reader(document, arrays, context.current()))
    except (ClosedError, CompileError, OutOfMemoryError):
        raise
    except (BasaltError, ArithmeticError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise DamageError(str(error)) from error


def load(path: Place) -> Any:
    """Read what `save` wrote, into the current context. It runs no code from the file, and checks all of it."""
    place: Any = path
    is_path = _is_path(place, "read")
    try:
        return _restore(*archive.read(Path(place).read_bytes() if is_path else place.read()))
    except DamageError as error:
        name = repr(os.fspath(place)) if is_path else "the file"
        raise ParameterError(f"{name} is damaged, or is not a Basalt model: {error}") from error


def _from_bytes(content: bytes) -> Any:
    """Pickles name this function, so it keeps its name."""
    return load(io.BytesIO(content))


def pickled(model: Graph | Function) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
    """How `pickle` and `copy` rebuild a graph or a function."""
    file = io.BytesIO()
    save(file, model)
    return _from_bytes, (file.getvalue(),)
