"""An optimizer's state and settings, as the dict that PyTorch's `state_dict` gives."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend.tensor import StoredTensor
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.native.variable import read_all, write_all
from basalt_compile.nn.state_dicts import is_torch
from basalt_compile.optim.settings import KERNEL_CHOICES, count

if TYPE_CHECKING:
    from basalt_compile.optim.optimizer import Optimizer

# Saved files and exported states know these slots by the names on the left.
_TORCH_NAMES = {"velocity": "momentum_buffer", "mean": "exp_avg", "square": "exp_avg_sq"}


def _slots(optimizer: Optimizer) -> dict[int, dict[str, StoredTensor]]:
    """The state of each parameter that has any."""
    found: dict[int, dict[str, StoredTensor]] = {}
    for key, tensor in optimizer._state.items():
        position, _, name = key.partition(".")
        if position.isdecimal():
            found.setdefault(int(position), {})[_TORCH_NAMES.get(name, name) if optimizer._built_in else name] = tensor
    return dict(sorted(found.items()))


def _counts(optimizer: Optimizer) -> dict[int, tuple[StoredTensor, int]]:
    """Where the steps of each parameter are counted, if they are."""
    return {
        optimizer._positions[tensor._node]: (steps, place)
        for group in optimizer.param_groups
        if (steps := optimizer._state.get(f"{group.prefix}steps")) is not None
        for place, tensor in enumerate(group["params"])
    }


def _laid_out(array: Array, parameter: StoredTensor, torch: bool) -> Array:
    return np.ascontiguousarray(array.T) if torch and parameter._variable.role == "dense" and array.ndim == 2 else array


def read(optimizer: Optimizer, layout: str) -> dict[str, Any]:
    """The dict, as of one moment. One without the key "layout" is in PyTorch's."""
    torch, tensors = is_torch(layout), list(optimizer._state.values())
    values = dict(zip(tensors, read_all([tensor._variable for tensor in tensors]), strict=True))
    state = {
        position: {name: _laid_out(values[x], optimizer.parameters[position], torch) for name, x in slots.items()}
        for position, slots in _slots(optimizer).items()
    }
    for position, (steps, place) in _counts(optimizer).items():
        if position in state:
            state[position]["step"] = np.array(values[steps][place])
    positions = itertools.count()
    groups = [{**group, "params": [next(positions) for _ in group["params"]]} for group in optimizer.param_groups]
    extras = {
        "gathered": "gathered" in optimizer._state and int(values[optimizer._state["gathered"]]),
        "cycled": [index for index, group in enumerate(optimizer.param_groups) if group.cycled],
        "layout": not torch and layout,
    }
    return {"state": state, "param_groups": groups} | {key: value for key, value in extras.items() if value}


def _settings(optimizer: Optimizer, groups: Any) -> list[dict[str, Any]]:
    ours, theirs = ([len(group["params"]) for group in each] for each in (optimizer.param_groups, groups))
    if ours != theirs:
        raise ParameterError(f"the optimizer's groups have {ours} parameters, but those of the state have {theirs}")
    settings = []
    for own, given in zip(optimizer.param_groups, groups, strict=True):
        decoupled = getattr(optimizer, "_decoupled", None)
        if given.get("decoupled_weight_decay", decoupled) != decoupled:
            raise ParameterError(f"the state is of another kind of optimizer than {type(optimizer).__name__}")
        skipped = {"params", "decoupled_weight_decay", *KERNEL_CHOICES}
        settings.append(optimizer._completed({**own, **{key: given[key] for key in given if key not in skipped}}))
    return settings


def _values(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> dict[StoredTensor, Array]:
    """A new value for each slot but the settings. The rule is built first, which makes the slots that it needs."""
    numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
    state = {position: given for position, number in enumerate(numbers) if (given := state_dict["state"].get(number))}
    if state:
        optimizer._step_from_inputs([position in state for position in range(len(numbers))])
    slots, counts, torch = _slots(optimizer), _counts(optimizer), is_torch(state_dict.get("layout", "torch"))
    tensors = [*(x for each in slots.values() for x in each.values()), *(steps for steps, _ in counts.values())]
    values = {tensor: np.zeros(tensor._variable.shape, tensor.dtype) for tensor in tensors}
    for position, given in state.items():
        parameter, own = optimizer.parameters[position], slots.get(position, {})
        what = f"the state of {parameter.name or f'parameter {position}'}"
        names = {name for name, value in given.items() if value is not None}
        if (names ^ own.keys()) - {"step", "gradient_sum"}:
            raise ParameterError(f"{what} must hold {sorted(own)}, but holds {sorted(names)}")
        for name in names & own.keys():
            array = _laid_out(dtypes.to_stored(given[name], own[name].dtype, what), parameter, torch)
            if array.shape != own[name].shape:
                raise ShapeError(f"{name} in {what} must be {own[name].shape}, but is {array.shape}")
            if not np.isfinite(array).all():
                raise ParameterError(f"{name} in {what} is not finite")
            values[own[name]] = array
        if position in counts:
            values[counts[position][0]][counts[position][1]] = count(int(given.get("step", 1)), f"step in {what}", 0)
    gathered = count(state_dict.get("gathered", 0), "gathered", 0)
    if gathered >= optimizer.accumulation_steps:
        raise ParameterError(f"the state has {gathered} gradients summed, so it needs accumulation_steps above that")
    if "gathered" in optimizer._state:
        values[optimizer._state["gathered"]] = np.array(gathered)
    return values


def prepared(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> Callable[[], None]:
    """Check a dict, and return what loads it."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ParameterError('an optimizer\'s state is a dict with the keys "state" and "param_groups"')
    settings = _settings(optimizer, state_dict["param_groups"])
    pairs = list(zip(optimizer.param_groups, settings, strict=True))
    changed = not all(group.is_built_for(new) for group, new in pairs)
    # The slots depend on the settings, so those are tried on a twin.
    twin, slots = copy.copy(optimizer), optimizer._state.trial()
    groups = [group.taking(new, slots) for group, new in pairs]
    vars(twin).update(param_groups=groups, _state=slots, _rules={} if changed else dict(optimizer._rules))
    values = _values(twin, state_dict)

    def load() -> None:
        optimizer._state.update(slots)
        optimizer._rules = twin._rules
        write_all({tensor._variable: value for tensor, value in values.items()})
        for index, (group, new) in enumerate(pairs):
            group.take(new, index in state_dict.get("cycled", ()))
        if changed:
            optimizer._state.rebuild()

    return load
