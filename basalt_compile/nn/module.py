"""The base of all layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Self

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.tensor import StoredTensor
from basalt_compile.ops import leaves


def _members(name: str, value: Any) -> Iterator[tuple[str, Module | StoredTensor]]:
    """The modules and variables in an attribute, which may be a list, a tuple or a dict of them."""
    if isinstance(value, Module | StoredTensor):
        yield name, value
    elif isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _members(f"{name}.{key}", item)


class Module:
    """A layer or a model. Attributes that hold parameters, states or other modules register themselves."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Build the module's result from its inputs."""
        raise ParameterError(f"{type(self).__name__} must define forward")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Apply the module."""
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Errors and generated C call a variable by its path from the outermost module that holds it.
        for path, member in _members(name, value):
            for full_name, tensor in member._variables(f"{path}.") if isinstance(member, Module) else [(path, member)]:
                tensor._variable.name = full_name

    def _walk(self, prefix: str = "") -> Iterator[tuple[str, Module | StoredTensor]]:
        """Every module and variable beneath this one, each once, under its first name."""
        seen = {id(self)}
        stack: list[tuple[str, Module | StoredTensor]] = []

        def push(module: Module, prefix: str) -> None:
            stack.extend(
                reversed([pair for name, value in vars(module).items() for pair in _members(prefix + name, value)])
            )

        push(self, prefix)
        while stack:
            name, member = stack.pop()
            if id(member) not in seen:
                seen.add(id(member))
                yield name, member
                if isinstance(member, Module):
                    push(member, f"{name}.")

    def _variables(self, prefix: str = "") -> list[tuple[str, StoredTensor]]:
        return [(name, member) for name, member in self._walk(prefix) if isinstance(member, StoredTensor)]

    def named_parameters(self) -> list[tuple[str, StoredTensor]]:
        """Each parameter once, with its dotted name."""
        return [(name, tensor) for name, tensor in self._variables() if tensor._node.op is leaves.PARAMETER]

    def parameters(self) -> list[StoredTensor]:
        """Each parameter once, frozen ones included."""
        return [tensor for _, tensor in self.named_parameters()]

    def freeze(self, frozen: bool = True) -> Self:
        """Keep the parameters out of steps that are compiled from now on; they then cost no gradient work."""
        for tensor in self.parameters():
            tensor._variable.frozen = frozen
        return self
