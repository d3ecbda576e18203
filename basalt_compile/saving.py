"""`save` and `load`, for graphs, functions and fitted estimators. docs/saving.md describes the format."""

from __future__ import annotations

import importlib
import io
import json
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
from basalt_compile.frontend.step import check_optimizer, checked_updates, members_of, parameters_of
from basalt_compile.frontend.tensor import StoredTensor, derived
from basalt_compile.graph.node import Node
from basalt_compile.graph.rules import DamageError, expect
from basalt_compile.native import context
from basalt_compile.ops.effects import Switch
from basalt_compile.optim import records
from basalt_compile.storage import archive, files, values
from basalt_compile.storage.checks import field
from basalt_compile.storage.nodes import Reader, Writer, numbered

__all__ = ["load", "save"]

Place: TypeAlias = str | os.PathLike[str] | BinaryIO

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
        "output_names": None if names is None else list(names),
    }


def _restore_graph(description: Any, reader: Reader) -> Graph:
    outputs, names = _tensors(reader, description, "outputs"), field(description, "output_names", list[str] | None)
    expect(names is None or len(names) == len(set(names)) == len(outputs), "the outputs do not match their names")
    named = outputs if names is None else dict(zip(names, outputs, strict=True))
    return Graph(_tensors(reader, description, "inputs"), named)


def _describe_specification(specification: Specification, writer: Writer) -> dict[str, Any]:
    """All but the optimizer."""
    return {
        "graph": _describe_graph(specification.graph, writer),
        "updated": writer.nodes(specification.updates),
        "updates": writer.nodes(specification.updates.values()),
        "trained": writer.nodes(specification.trained),
        "training": specification.training,
        "pinned": [writer.switch(switch) for switch in specification.pinned],
        "threads": specification.threads,
    }


def _restore_with(optimizer: Any, description: Any, reader: Reader) -> Function:
    graph = _restore_graph(field(description, "graph", dict), reader)
    updated, following = (_tensors(reader, description, key) for key in ("updated", "updates"))
    expect(len(updated) == len(following), "the updates do not match their variables")
    trained, threads = set(reader.nodes(field(description, "trained", list))), field(description, "threads", int | None)
    specification = Specification(
        graph,
        None if optimizer is None else check_optimizer(optimizer),
        checked_updates(dict(zip(updated, following, strict=True))),
        training=field(description, "training", bool),
        pinned=tuple(numbered(reader.switches, number) for number in field(description, "pinned", list)),
        trained=tuple(each._node for each in parameters_of(optimizer) if each._node in trained),
        threads=None if threads is None else context.check_threads(threads),
    )
    specification.explicit  # noqa: B018  (it refuses a function that could not be built)
    return Function._unbuilt(specification)


def _describe_function(function: Function, writer: Writer) -> dict[str, Any]:
    description = _describe_specification(function._specification, writer)
    members = [records.describe(member, writer) for member in members_of(function.optimizer)]
    return description | {"optimizer": members if isinstance(function.optimizer, tuple) else next(iter(members), None)}


def _restore_function(description: Any, reader: Reader) -> Function:
    def member(described: Any) -> Any:
        """Functions that shared an optimizer have equal descriptions of it, and share it again."""
        if (key := json.dumps(described)) not in reader.shared:
            reader.shared[key] = records.restore(described, reader)
        return reader.shared[key]

    described = field(description, "optimizer", dict | list | None)
    optimizer = (
        None if described is None else member(described) if type(described) is dict else [*map(member, described)]
    )
    return _restore_with(optimizer, description, reader)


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


def _describe(model: Any, writer: Writer) -> dict[str, Any]:
    kind = _kind_of(model)
    return {"kind": kind, "model": _KINDS[kind][0](model, writer)}


def _restore(description: Any, reader: Reader) -> Any:
    kind = field(description, "kind", str)
    expect(kind in _KINDS, f"there is no kind of model called {kind[:40]!r}")
    return _KINDS[kind][1](field(description, "model", dict), reader)


def _describe_several(models: Any, writer: Writer) -> dict[str, Any]:
    names = list(models) if isinstance(models, Mapping) else None
    if not all(isinstance(name, str) for name in names or ()):
        raise UnsupportedError(f"the names of models must be strings to be saved, but they are {names}")
    return {"names": names, "items": [_describe(each, writer) for each in (models.values() if names else models)]}


def _restore_several(description: Any, reader: Reader) -> Any:
    names = field(description, "names", list[str] | None)
    models = [_restore(item, reader) for item in field(description, "items", list)]
    return models if names is None else dict(zip(names, models, strict=True))


_KINDS: Mapping[str, tuple[Callable[[Any, Writer], Any], Callable[[Any, Reader], Any]]] = {
    "graph": (_describe_graph, _restore_graph),
    "function": (_describe_function, _restore_function),
    "estimator": (_describe_estimator, _restore_estimator),
    "several": (_describe_several, _restore_several),
}


def _kind_of(model: Any) -> str:
    if isinstance(model, Graph) or hasattr(model, "_specification"):
        return "graph" if isinstance(model, Graph) else "function"
    if isinstance(model, list | tuple | Mapping):
        return "several"
    if any(kind.__module__.startswith(f"{_ESTIMATORS}.") for kind in type(model).__mro__):
        return "estimator"
    raise ParameterError(
        "save takes a Graph, a Function, a fitted estimator of basalt_compile.ml, or a list or a dict of those, not "
        f"{type(model).__name__}. For a module, save Graph(inputs, module(*inputs)); for a state dict, use safetensors"
    )


def _is_path(place: Any, method: str) -> bool:
    if isinstance(place, str | os.PathLike):
        return True
    if not hasattr(place, method) or isinstance(place, io.TextIOBase):
        raise ParameterError(f"the first argument must be a path or a binary file, not {type(place).__name__}")
    return False


def write(place: Any, model: Any, progress: Mapping[str, Any] | None = None) -> None:
    """`save`, with a run's progress if there is any."""
    is_path, writer = _is_path(place, "write"), Writer()
    document = _describe(model, writer)
    if progress:
        text, referred = values.encoded(progress)
        document["progress"] = {"text": text, "arrays": list(map(writer.array, referred))}
    tables, arrays = writer.finish()
    if not is_path:
        return archive.write(place, document | tables, arrays)
    with files.replacing(place) as file:
        return archive.write(file, document | tables, arrays)


def save(path: Place, model: Any) -> None:
    """Write a graph, a function, a fitted estimator, or a list or a dict of those, to a binary file or a path.

    A path is written atomically. A training function keeps its optimizer, step counts and random state, so that it goes
    on bit for bit. Models that are saved together still share their weights when they are loaded.
    """
    write(path, model)


def _contents(document: Mapping[str, Any], arrays: dict[str, Any]) -> tuple[Any, Any]:
    switches = [Switch(pinned) for pinned in field(document, "switches", list[bool])]
    try:
        reader = Reader(field(document, "nodes", list), switches, arrays, context.current())
        model, noted = _restore(document, reader), document.get("progress")
        return model, noted and values.decoded(
            field(noted, "text", str), [*map(reader.array, field(noted, "arrays", list))]
        )
    except (ClosedError, CompileError, OutOfMemoryError):
        raise
    except (BasaltError, ArithmeticError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise DamageError(str(error)) from error


def read(content: bytes, name: str) -> tuple[Any, Any]:
    """What `write` was given."""
    try:
        return _contents(*archive.read(content))
    except DamageError as error:
        raise ParameterError(f"{name} is damaged, or is not a Basalt model: {error}") from error


def load(path: Place) -> Any:
    """Read what `save` wrote, into the current context. It runs no code from the file, and checks all of it."""
    place: Any = path
    if _is_path(place, "read"):
        return read(Path(place).read_bytes(), repr(os.fspath(place)))[0]
    return read(place.read(), "the file")[0]


def _from_bytes(content: bytes) -> Any:
    """Pickles of the released version name this function, so it keeps its name."""
    return load(io.BytesIO(content))


def _from_parts(description: Any, table: list[Any], switches: list[Switch], sources: list[Any], optimizer: Any) -> Any:
    """Pickles name this function, so it keeps its name."""
    arrays = {str(key): x._variable if isinstance(x, StoredTensor) else x for key, x in enumerate(sources)}
    reader = Reader(table, switches, arrays, context.current())
    return (
        _restore_with(optimizer, description, reader) if "graph" in description else _restore_graph(description, reader)
    )


def pickled(model: Graph | Function) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """How `pickle` and `copy` rebuild a graph or a function.

    Its variables, switches and optimizer stay objects, of which either makes one copy however many models hold them.
    """
    writer = Writer()
    if isinstance(model, Graph):
        description, optimizer = _describe_graph(model, writer), None
    else:
        description, optimizer = _describe_specification(model._specification, writer), model.optimizer
    table, switches, sources = writer.parts()
    return _from_parts, (
        description,
        table,
        switches,
        [derived(x) if isinstance(x, Node) else x for x in sources],
        optimizer,
    )
