"""An optimizer's state, and its groups of parameters."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.eager.programs import Programs
from basalt_compile.frontend.leaves import state
from basalt_compile.frontend.step import Follower
from basalt_compile.frontend.tensor import StoredTensor, Tensor
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.native.context import Context
from basalt_compile.ops import leaves
from basalt_compile.ops.elementwise import cast
from basalt_compile.optim.settings import CHECKS, check_note


def listed(params: Any) -> list[StoredTensor]:
    """Each parameter once, from one of them, several, or the pairs of `named_parameters`."""
    if not isinstance(params, Iterable) or isinstance(params, Mapping):
        raise ParameterError(f"give parameters, such as a module's .parameters(), not {type(params).__name__}")
    items: list[Any] = [params] if isinstance(params, Tensor) else list(params)
    tensors = [
        item[1] if isinstance(item, tuple) and len(item) == 2 and type(item[0]) is str else item for item in items
    ]
    for tensor in tensors:
        if (
            not isinstance(tensor, StoredTensor)
            or tensor._node.op is not leaves.PARAMETER
            or not dtypes.is_float(tensor.dtype)
        ):
            raise ParameterError(f"an optimizer takes floating-point parameters, but was given {tensor!r}")
    return list(dict.fromkeys(tensors))


def split_into_groups(params: Any) -> list[dict[str, Any]]:
    """An optimizer's first argument, as a dict for each group with its parameters listed."""
    items = list(params) if isinstance(params, Iterable) and not isinstance(params, Tensor | Mapping) else None
    if not items or not any(isinstance(item, Mapping) for item in items):
        items = [{"params": params if items is None else items}]
    if not all(isinstance(item, Mapping) and "params" in item for item in items):
        raise ParameterError('each group must be a dict with the key "params", as in {"params": [weight], "lr": 0.1}')
    groups, seen = [{**item, "params": listed(item["params"])} for item in items], set()
    for tensor in (tensor for group in groups for tensor in group["params"]):
        if tensor in seen:
            raise ParameterError(f"{tensor.name or 'a parameter'} is in more than one group")
        seen.add(tensor)
    if not seen:
        raise ParameterError("an optimizer needs at least one parameter")
    return groups


class Slots(dict[str, StoredTensor]):
    """An optimizer's state by name, and the steps that have been built on it."""

    def __init__(self, context: Context, dtype: DType) -> None:
        self.context, self.dtype = context, dtype  # that of the rates
        self.programs, self.followers = Programs(), weakref.WeakSet[Follower]()

    def node(self, name: str, shape: tuple[Any, ...], dtype: DType) -> Node:
        """A piece of the state, which is zeros when first asked for."""
        if name not in self:
            with self.context.as_current():
                self[name] = state(np.zeros(shape, dtype), f"optimizer.{name}", dtype)
        node = self[name]._node
        if (node.shape, node.dtype) != (shape, dtype):
            raise ParameterError(f"the optimizer's state {name!r} must be {dtype}{list(shape)}, but is {node}")
        return node

    def rebuild(self) -> None:
        """Have the steps built again, since something that is written into them has changed."""
        self.programs = Programs()
        for follower in list(self.followers):
            follower._respecify()

    def trial(self) -> Slots:
        """The same tensors, to which more can be added without a trace."""
        return _copied(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _copied, (dict(self),)


def _copied(tensors: Mapping[str, StoredTensor]) -> Slots:
    slots = Slots(tensors["lr"]._variable.context, tensors["lr"].dtype)
    slots.update(tensors)
    return slots


def _same(first: Any, second: Any) -> bool:
    """A file holds a tuple as a list."""
    return first is second or np.array_equal(first, second)


class Group(MutableMapping[str, Any]):
    """Some parameters and their settings, as an item of PyTorch's `param_groups`.

    The rate is state. The momentum, which is Adam's first beta, is a constant of the steps until it first changes, and
    state from then on. The other settings are fixed.
    """

    def __init__(self, slots: Slots, index: int, values: dict[str, Any], settings: Collection[str], cycles: bool):
        self._slots, self._values, self._settings = slots, values, tuple(settings)
        self.prefix = f"group{index}." if index else ""
        self.momentum_name = next((name for name in ("betas", "momentum") if cycles and name in settings), None)
        self["lr"] = values["lr"]

    @property
    def rate(self) -> Node:
        """The state that holds the learning rate."""
        return self._slots.node(f"{self.prefix}lr", (), self._slots.dtype)

    @property
    def momentum(self) -> float:
        """The momentum, or 0 for an optimizer that has none to set."""
        value = self._values[self.momentum_name] if self.momentum_name else 0.0
        return value[0] if isinstance(value, tuple) else value

    @momentum.setter
    def momentum(self, value: float) -> None:
        self[str(self.momentum_name)] = (value, self["betas"][1]) if self.momentum_name == "betas" else value

    @property
    def cycled(self) -> bool:
        """Whether the momentum is state."""
        return f"{self.prefix}momentum" in self._slots

    def momentum_in(self, dtype: DType) -> Any:
        """The momentum as a step reads it: a number, or a node."""
        if not self.cycled:
            return self.momentum
        return cast(self._slots.node(f"{self.prefix}momentum", (), self._slots.dtype), dtype)

    def cycle(self) -> None:
        """Keep the momentum in the state."""
        fixed = not self.cycled
        self._slots.node(f"{self.prefix}momentum", (), self._slots.dtype).attrs["variable"].write(self.momentum)
        if fixed:
            self._slots.rebuild()

    def taking(self, values: dict[str, Any], slots: Slots) -> Group:
        """This group with other values, over other slots. It writes nothing."""
        twin = copy.copy(self)
        twin._values, twin._slots = values, slots
        return twin

    def is_built_for(self, values: Mapping[str, Any]) -> bool:
        """Whether a step that was built for this group would serve with these values."""
        own = {**self._values, "lr": values["lr"]}
        if self.cycled and (name := self.momentum_name):
            own[name] = (values[name][0], own[name][1]) if name == "betas" else values[name]
        return all(_same(own[name], values[name]) for name in self._settings)

    def take(self, values: dict[str, Any], cycled: bool) -> None:
        """Replace every value, with no check. The steps may then need to be built again."""
        self._values = values
        self["lr"] = values["lr"]
        if self.momentum_name and (cycled or self.cycled):
            self.cycle()

    def __getitem__(self, name: str) -> Any:
        value = self._values[name]
        if name == "lr" and (stored := self._slots[f"{self.prefix}lr"].numpy()) != stored.dtype.type(value):
            return float(stored)
        return list(value) if name == "params" else value

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "lr":
            value = CHECKS[name](value, name)
            self.rate.attrs["variable"].write(dtypes.to_stored(value, self._slots.dtype, "lr"))
        elif name == "params":
            raise ParameterError("a group's parameters are fixed when the optimizer is made")
        elif name not in self._settings:
            check_note(name, self._settings)
        elif not _same(value := CHECKS[name](value, name) if name == self.momentum_name else value, self[name]):
            if name != self.momentum_name or (name == "betas" and value[1] != self["betas"][1]):
                also = {"betas": " and betas[0]", "momentum": " and momentum"}.get(str(self.momentum_name), "")
                raise ParameterError(f"an optimizer's {name} is fixed when it is made; only lr{also} can be set")
            self._values[name] = value
            self.cycle()
        self._values[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._settings or name == "params":
            raise ParameterError(f"a group cannot be without its {name}")
        del self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict(self))
