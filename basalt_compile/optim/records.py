"""Optimizers and averages as a saved file holds them. docs/saving.md describes the format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from basalt_compile.frontend.step import checked_updates
from basalt_compile.frontend.tensor import StoredTensor, Tensor, derived
from basalt_compile.graph import dtypes
from basalt_compile.graph.rules import expect
from basalt_compile.nn.module import Module, variables_in
from basalt_compile.ops import leaves
from basalt_compile.optim.optimizer import Optimizer, RecordedOptimizer, Rule
from basalt_compile.optim.rules import SGD, Adam, AdamW, Muon, RMSprop
from basalt_compile.optim.settings import OF_ALL_GROUPS, fraction
from basalt_compile.optim.swa_utils import AveragedModel
from basalt_compile.storage.checks import field
from basalt_compile.storage.nodes import Reader, Writer, numbered

_BUILT_IN: dict[str, Any] = {kind.__name__: kind for kind in (SGD, Adam, AdamW, RMSprop, Muon)}


def _numbers(tensors: Iterable[Tensor], writer: Writer) -> list[int]:
    return writer.nodes(tensor._node for tensor in tensors)


def _tensors(reader: Reader, numbers: Iterable[Any]) -> list[Any]:
    return [derived(node) for node in reader.nodes(numbers)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | str | None) or (isinstance(value, float) and bool(np.isfinite(value)))


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """What JSON can hold. Anything else that a rule has read, such as a function, is built into its graph."""
    return {name: value for name, value in values.items() if isinstance(name, str) and _is_plain(value)}


def class_name(member: Optimizer | AveragedModel) -> str:
    """The class that an optimizer or an average has once it is loaded."""
    if isinstance(member, AveragedModel):
        return AveragedModel.__name__
    own = (kind.__name__ for kind in type(member).__mro__ if kind in _BUILT_IN.values() and member._built_in)
    return next(own, RecordedOptimizer.__name__)


def _describe_optimizer(optimizer: Optimizer, writer: Writer) -> dict[str, Any]:
    return {
        "class": class_name(optimizer),
        "settings": _plain(optimizer.defaults) | {name: getattr(optimizer, name) for name in OF_ALL_GROUPS},
        "parameters": _numbers(optimizer.parameters, writer),
        "groups": [_plain(group) | {"params": len(group["params"])} for group in optimizer.param_groups],
        "state": dict(zip(optimizer._state, _numbers(optimizer._state.values(), writer), strict=True)),
        "rules": [
            {
                "parameter": position,
                "gradient": _numbers(graph.inputs, writer)[0],
                "updated": _numbers(variables, writer),
                "updates": _numbers(graph.outputs, writer),
            }
            for position, (variables, graph) in optimizer._rules.items()
        ],
    }


def _restore_rule(description: Any, reader: Reader, optimizer: Optimizer) -> tuple[int, Rule]:
    position = field(description, "parameter", int)
    parameter, (gradient,) = numbered(optimizer.parameters, position), _tensors(reader, [description["gradient"]])
    expect(
        (gradient.shape, gradient.dtype) == (parameter.shape, dtypes.computing(parameter.dtype)), "a rule is damaged"
    )
    variables, values = (_tensors(reader, field(description, key, list)) for key in ("updated", "updates"))
    return position, optimizer._as_rule(parameter, gradient, checked_updates(dict(zip(variables, values, strict=True))))


def _restore_optimizer(description: Any, reader: Reader) -> Optimizer:
    name, state = field(description, "class", str), field(description, "state", dict[str, int])
    expect(name in _BUILT_IN or name == RecordedOptimizer.__name__, f"there is no optimizer {name[:40]!r}")
    rest, settings = _tensors(reader, field(description, "parameters", list)), field(description, "settings", dict)
    groups: list[dict[str, Any]] = []
    for group in field(description, "groups", list) if "groups" in description else [{"params": len(rest)}]:
        expect(0 <= (size := field(group, "params", int)) <= len(rest), "a group has parameters that are not there")
        groups, rest = [*groups, group | {"params": rest[:size]}], rest[size:]
    expect(not rest, "a parameter is in no group")
    if name in _BUILT_IN:
        optimizer: Optimizer = _BUILT_IN[name](groups, **settings)
    else:
        shared = {key: settings[key] for key in OF_ALL_GROUPS}
        optimizer = RecordedOptimizer(groups, {key: settings[key] for key in settings if key not in shared}, **shared)
    nodes = reader.nodes(state.values())
    expect(all(node.op is leaves.STATE for node in nodes) and len(set(nodes)) == len(nodes), "the optimizer is damaged")
    optimizer._state.update(zip(state, _tensors(reader, state.values()), strict=True))
    expect(all(group.rate for group in optimizer.param_groups), "a rate is missing")
    for rule in field(description, "rules", list) if name not in _BUILT_IN else ():
        optimizer._rules.update([_restore_rule(rule, reader, optimizer)])
    return optimizer


def _describe_average(average: AveragedModel, writer: Writer) -> dict[str, Any]:
    averages = variables_in(average.module)
    return {
        "class": class_name(average),
        "decay": average.decay,
        "use_buffers": average.use_buffers,
        "count": _numbers([average.n_averaged], writer)[0],
        "sources": _numbers(average._sources, writer),
        "averages": dict(zip(averages, _numbers(averages.values(), writer), strict=True)),
    }


class _Weights(Module):
    """What a file keeps of a module: its variables by name."""

    def __init__(self, variables: Mapping[str, StoredTensor]) -> None:
        vars(self)["_variables"] = variables

    def _attributes(self) -> Mapping[str, Any]:
        return vars(self)["_variables"]


def _restore_average(description: Any, reader: Reader) -> AveragedModel:
    named, decay = field(description, "averages", dict[str, int]), field(description, "decay", float | None)
    sources, averages = _tensors(reader, field(description, "sources", list)), _tensors(reader, named.values())
    (count,) = _tensors(reader, [field(description, "count", int)])
    tensors = [count, *sources, *averages]
    expect(
        all(isinstance(tensor, StoredTensor) for tensor in tensors)
        and len(set(tensors)) == len(tensors)
        and (count.shape, count.dtype) == ((), dtypes.INT64)
        and [(x.shape, x.dtype) for x in sources] == [(x.shape, x.dtype) for x in averages],
        "an average is damaged",
    )
    average = AveragedModel.__new__(AveragedModel)
    vars(average).update(module=_Weights(dict(zip(named, averages, strict=True))), n_averaged=count)
    average._start(sources, decay and fraction(decay, "decay"), field(description, "use_buffers", bool))
    return average


def describe(member: Optimizer | AveragedModel, writer: Writer) -> dict[str, Any]:
    """An optimizer or an average, as JSON."""
    return (
        _describe_average(member, writer) if isinstance(member, AveragedModel) else _describe_optimizer(member, writer)
    )


def restore(description: Any, reader: Reader) -> Optimizer | AveragedModel:
    """What `describe` was given. A user's optimizer comes back as its rules, and a module as its weights."""
    is_average = field(description, "class", str) == AveragedModel.__name__
    return _restore_average(description, reader) if is_average else _restore_optimizer(description, reader)
