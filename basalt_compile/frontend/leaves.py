"""The tensors that a graph starts from."""

from __future__ import annotations

import copyreg
from typing import Any, cast

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.tensor import StoredTensor, Tensor, derived
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.node import Op
from basalt_compile.native import context
from basalt_compile.native.variable import Variable
from basalt_compile.ops import leaves, views

RANDOM_KEY = "random_key"  # the name of the key of a random tensor


def input(name: str, shape: Any, dtype: Any = "float32") -> Tensor:
    """A value that each call supplies. A string in the shape names a dimension whose size may differ between calls."""
    return derived(leaves.placeholder(name, shape, dtype))


def constant(array: Any, dtype: Any = None) -> Tensor:
    """A copy of an array, as a fixed value. Without a dtype, floating-point data becomes float32."""
    return derived(leaves.constant(array, dtype))


def _stored(op: Op, array: Any, name: str | None, dtype: Any) -> StoredTensor:
    if name is not None and not isinstance(name, str):
        raise ParameterError(f"a {op.name}'s name must be a string, not {name!r}")
    value = dtypes.to_array(array, dtype, what=f"a {op.name}")
    return cast(StoredTensor, derived(op.make(variable=Variable.holding(context.current(), value, name))))


def parameter(array: Any, name: str | None = None, dtype: Any = None) -> StoredTensor:
    """A value to train, starting as a copy of an array."""
    return _stored(leaves.PARAMETER, array, name, dtype)


def state(array: Any, name: str | None = None, dtype: Any = None) -> StoredTensor:
    """A value that is kept between calls but not trained; `compile(updates=...)` says how it changes."""
    return _stored(leaves.STATE, array, name, dtype)


def random_key(owner: context.Context | None, name: str = "dropout_key") -> StoredTensor:
    """A new state for `ops.random` to draw from, seeded by this context or else the current one."""
    with (owner or context.current()).as_current():
        return state(context.current().next_seed(), name, "uint64")


def seed(n: int) -> None:
    """Seed the current context, from which layers draw their first weights and dropout its masks."""
    context.current().reseed(n)


def _restored(trained: bool, array: Any, name: str | None, frozen: bool, role: str | None = None) -> StoredTensor:
    tensor = _stored(leaves.PARAMETER if trained else leaves.STATE, array, name, array.dtype)
    tensor._variable.frozen, tensor._variable.role = frozen, role
    return tensor


def _pickled(tensor: Tensor) -> tuple[Any, ...]:
    """How `pickle` and `copy` rebuild a variable or a fixed value, and so a module, in the current context."""
    if isinstance(tensor, StoredTensor):
        trained, variable = tensor._node.op is leaves.PARAMETER, tensor._variable
        return _restored, (trained, tensor.numpy(), tensor.name, variable.frozen, variable.role)
    if (node := tensor._node).op is views.TRANSPOSE and leaves.is_variable(node.inputs[0]):  # a tied weight
        return Tensor.transpose, (derived(node.inputs[0]), node.attrs["axes"])
    if not tensor._readable or any(map(leaves.is_variable, walk.ordered([node]))):
        raise ParameterError(
            f"{tensor} is part of a graph, so it cannot be copied alone: copy a Graph, or .detach() it"
        )
    return constant, (tensor.numpy(), tensor.dtype)


copyreg.pickle(Tensor, _pickled)
copyreg.pickle(StoredTensor, _pickled)
