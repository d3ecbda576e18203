"""The base of all layers."""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from basalt_compile.errors import ParameterError
from basalt_compile.frontend import habits
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.leaves import RANDOM_KEY
from basalt_compile.frontend.modes import current_switch
from basalt_compile.frontend.tensor import Follows, StoredTensor, Tensor
from basalt_compile.graph import walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.nn import state_dicts
from basalt_compile.nn.state_dicts import Entry, IncompatibleKeys
from basalt_compile.ops import leaves, random
from basalt_compile.ops.effects import Switch


def _members(name: str, value: Any, kind: Any = None) -> Iterator[tuple[str, Any]]:
    """The modules, graphs and variables (or another kind) in an attribute, which may be a list, a tuple or a dict."""
    if isinstance(value, kind or Member):
        yield name, value
    elif isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _members(f"{name}.{key}", item, kind)


def _children(member: Member) -> list[tuple[str, Member]]:
    if isinstance(member, Module):
        return [pair for name, value in member._attributes().items() for pair in _members(name, value)]
    return list(member._named_variables.items()) if isinstance(member, Graph) else []


def _walk(members: list[tuple[str, Member]]) -> Iterator[tuple[str, Member]]:
    """These members and all beneath them, each once, under its first dotted name."""
    seen, stack = set(), members[::-1]
    while stack:
        path, member = stack.pop()
        if id(member) not in seen:
            seen.add(id(member))
            yield path, member
            stack.extend((f"{path}.{name}" if path else name, child) for name, child in reversed(_children(member)))


def _entries(member: Member, torch: bool, ancestors: frozenset[int] = frozenset()) -> dict[str, Entry]:
    """What a state dict holds. A shared variable is there under each of its names, as in PyTorch."""
    entries, ancestors = {}, ancestors | {id(member)}
    for name, child in _children(member):
        if isinstance(child, StoredTensor):
            entries[name] = Entry((child,))
        elif id(child) not in ancestors:
            entries |= {f"{name}.{rest}": entry for rest, entry in _entries(child, torch, ancestors).items()}
    return member._torch_entries(entries) if torch and isinstance(member, Module) else entries


def variables_in(member: Module | Graph) -> dict[str, StoredTensor]:
    """Each parameter and state once, by its dotted name."""
    return {name: each for name, each in _walk([("", member)]) if isinstance(each, StoredTensor)}


def _outline(member: Member, ancestors: frozenset[int] = frozenset()) -> str:
    if not isinstance(member, Module):
        return repr(member)
    if id(member) in ancestors:
        return "..."
    layers = [(name, child) for name, child in _children(member) if not isinstance(child, StoredTensor)]
    lines = "".join(f"({name}): {_outline(child, ancestors | {id(member)})}\n" for name, child in layers)
    inside = member._settings() + ("\n" + textwrap.indent(lines, "  ") if lines else "")
    return f"{type(member).__name__}({inside})"


def _check_fixed(name: str, tensor: Tensor) -> None:
    if tensor._readable and any(key.name == RANDOM_KEY for key in random.keys_in(walk.ordered([tensor._node]))):
        raise ParameterError(
            f"{name} is random, so a compiled function would draw it anew in each call: to keep one draw, wrap it in "
            "bc.parameter or bc.constant; for new ones, make it in forward"
        )


def _in_own_mode(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method whose dropout follows its module's `eval()`."""

    @functools.wraps(method)
    def switched(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        token = current_switch.set(self._switch)
        try:
            return method(self, *args, **kwargs)
        finally:
            current_switch.reset(token)

    return switched


class Module:
    """A layer or a model. Attributes that hold parameters, states, graphs or other modules register themselves."""

    _switch: Switch
    _path_prefix = ""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Give the module its switch here, so that subclasses need not call `super().__init__()`."""
        module = super().__new__(cls)
        module._switch = Switch()
        return module

    def __init_subclass__(cls, **options: Any) -> None:
        """Make `module.forward(x)` mean the same as `module(x)`."""
        super().__init_subclass__(**options)
        if inspect.isfunction(forward := vars(cls).get("forward")):
            cls.forward = _in_own_mode(forward)  # type: ignore[method-assign]

    def __init__(self) -> None:
        pass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Build the module's result from its inputs."""
        raise ParameterError(f"{type(self).__name__} must define forward")

    @_in_own_mode
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Apply the module."""
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self._adopt(name, value)
        if current_switch.get() is None:  # what `forward` keeps is a result, such as a recurrent state, and no weight
            for _, tensor in _members(name, value, Tensor):
                _check_fixed(name, tensor)
                tensor._follows = tensor._follows or Follows.IN_MODULES

    def _adopt(self, name: str, value: Any) -> None:
        """Errors, generated C and saved files call a variable by its path from the outermost module that holds it."""
        for path, member in _walk(list(_members(self._path_prefix + name, value))):
            if isinstance(member, StoredTensor):
                member._variable.name = path
            elif isinstance(member, Module):
                member._placed(path)

    def _placed(self, path: str) -> None:
        """Note that the module now has this name in another."""

    def _attributes(self) -> Mapping[str, Any]:
        """Where the module's members are to be found, by name."""
        return vars(self)

    def _torch_entries(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """The entries of this module's state dict, changed to what its twin in PyTorch holds."""
        return entries

    def named_parameters(self) -> list[tuple[str, StoredTensor]]:
        """Each parameter once, with its dotted name."""
        return [(name, tensor) for name, tensor in variables_in(self).items() if tensor._node.op is leaves.PARAMETER]

    def parameters(self) -> list[StoredTensor]:
        """Each parameter once, frozen ones included."""
        return [tensor for _, tensor in self.named_parameters()]

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, whose name is empty, and each one beneath it once."""
        return [(name, member) for name, member in _walk([("", self)]) if isinstance(member, Module)]

    def modules(self) -> list[Module]:
        """This module, and each one beneath it once."""
        return [module for _, module in self.named_modules()]

    def named_children(self) -> list[tuple[str, Module]]:
        """Each module directly beneath this one once, with its name."""
        first: dict[int, tuple[str, Module]] = {}
        for name, child in _children(self):
            if isinstance(child, Module):
                first.setdefault(id(child), (name, child))
        return list(first.values())

    def children(self) -> list[Module]:
        """Each module directly beneath this one once."""
        return [module for _, module in self.named_children()]

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call a function on each module beneath this one, children before their parent, and then on this one."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def freeze(self, frozen: bool = True) -> Self:
        """Keep the parameters out of steps that are compiled from now on; they then cost no gradient work."""
        for tensor in self.parameters():
            tensor._variable.frozen = frozen
        return self

    def eval(self) -> Self:
        """Pin this module, and all beneath it, to inference behaviour in functions that are compiled from now on."""
        return self.train(False)

    def train(self, mode: bool = True) -> Self:
        """Undo `eval()`: dropout and batch norm again follow the `training` argument of `compile`."""
        for _, member in _walk([("", self)]):
            if isinstance(member, Module):
                member._switch.pinned = not mode
            elif isinstance(member, Graph):
                for switch in member._switches():
                    switch.pinned = not mode
        return self

    def state_dict(self, layout: str = "basalt") -> dict[str, Array]:
        """Copies of the parameters and states by name, as of one moment. The "torch" layout is PyTorch's."""
        torch = state_dicts.is_torch(layout)
        arrays = state_dicts.read(_entries(self, torch))
        return arrays if torch else state_dicts.marked(arrays, _entries(self, True))

    def load_state_dict(self, weights: Any, layout: str | None = None, *, strict: bool = True) -> IncompatibleKeys:
        """Take every value from a dict of arrays, a safetensors file, a graph or a function; or, if any misfits, none.

        Unless `strict`, names that either side lacks are only returned. Without a layout, the weights are in Basalt's,
        and are refused if they could as well be in PyTorch's.
        """
        if isinstance(layout, bool):
            raise ParameterError(f"the second argument is the layout: write strict={layout}")
        entries = _entries(self, layout is not None and state_dicts.is_torch(layout))
        return state_dicts.write(entries, weights, _entries(self, True) if layout is None else None, strict)

    def _settings(self) -> str:
        """The constructor's arguments that the module keeps as plain attributes, where they are not the defaults."""
        shown = []
        for name, argument in inspect.signature(type(self).__init__).parameters.items():
            value = vars(self).get(name, argument.default)
            if name == "bias" and value is None:
                value = False
            if isinstance(value, int | float | str | tuple) and not any(_members(name, value)):
                same = isinstance(value, tuple) and all(item == argument.default for item in value)
                if not same and value != argument.default:
                    shown.append(f"{name}={value!r}")
        return ", ".join(shown)

    def __repr__(self) -> str:
        return _outline(self)


Member = Module | Graph | StoredTensor
habits.advise(Module, habits.OF_MODULES)
