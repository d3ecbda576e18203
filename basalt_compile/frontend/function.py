"""`compile`, and the function that it returns."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import _cffi_backend
import numpy as np

from basalt_compile import program
from basalt_compile.errors import ParameterError
from basalt_compile.frontend import feeds, tables
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.specification import Specification
from basalt_compile.frontend.step import Optimizing, follow, groups_of
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import as_integer
from basalt_compile.native import cache
from basalt_compile.native.library import ffi
from basalt_compile.native.variable import write_all
from basalt_compile.ops import leaves
from basalt_compile.program import Executable, Extent

if TYPE_CHECKING:  # exporting and observing bring in the whole compiler, so they are imported where they are used
    from basalt_compile.exporting import bundle
    from basalt_compile.observe.profile import Profile
    from basalt_compile.observe.recorder import Recorder

MAX_REMEMBERED_SHAPES = 1024
SMALL_ARRAY = 1024  # elements
# cffi's compiled FFI class has `from_buffer` without the Python wrapper, which costs half as much again.
_address: Any = _cffi_backend.FFI().from_buffer
_empty, _ndarray = np.empty, np.ndarray


class _Build:
    """A specification's native code, which is generated and compiled when it is first asked for."""

    def __init__(self, specification: Specification, profile: bool) -> None:
        self._specification, self._profile = specification, profile
        self._context, self._options = specification.owner(), program.current_options()
        self._lock = threading.Lock()
        self._executable: Executable | None = None
        self.recorder: Recorder | None = None

    def executable(self) -> Executable:
        with self._lock:
            if self._executable is None:
                wanted, trains = self._specification, self._specification.optimizer is not None
                built = Executable(wanted.computation, self._options, self._context, wanted.threads, flush=trains)
                if self._profile:
                    from basalt_compile.observe.recorder import Recorder

                    self.recorder = Recorder(built)
                self._executable = built
            return self._executable


class Memory:
    """The native memory that a function uses."""

    def __init__(self, build: _Build, variables: Sequence[Node]) -> None:
        self._build = build
        sizes = [(node.op, node.attrs["variable"].bytes) for node in variables]
        self.parameter_bytes: int = sum(size for op, size in sizes if op is leaves.PARAMETER)
        self.state_bytes: int = sum(size for op, size in sizes if op is leaves.STATE)

    def workspace_bytes(self, /, **dims: int) -> int:
        """The size of one call's temporaries, given each named dimension."""
        executable = self._build.executable()
        manifest = executable.manifest
        names = [*manifest.dimensions, *(name for name, _ in manifest.found)]
        dims = {name: as_integer(size, f"workspace_bytes: {name}") for name, size in dims.items()}
        if set(dims) != set(names) or any(size < 0 for size in dims.values()):
            raise ParameterError(f"workspace_bytes needs a size for each of {list(names)}, but was given {dims}")
        extent = executable.extent(dims)
        return manifest.workspace.bytes(dims) if extent.room else extent.workspace_bytes


class _Route(NamedTuple):
    """What a call needs, once arrays of its kinds and shapes have been checked."""

    handle: Any
    invoke: Callable[[Any, Sequence[Any]], int]  # the runtime's `basalt_call`, or a recorder's stand-in for it
    single: tuple[tuple[int, ...], DType] | None  # the result's shape and dtype, if it is a bare array
    extent: Extent


class Function:
    """A compiled graph. Call it with arrays, by position or by name; several threads may call it at once."""

    def __init__(
        self,
        graph: Graph,
        *,
        optimizer: Optimizing | None = None,
        updates: Mapping[Any, Any] | None = None,
        training: bool | None = None,
        threads: int | None = None,
        profile: bool = False,
    ) -> None:
        self._start(Specification.of(graph, optimizer, updates, training, threads), profile)
        self._build.executable()  # so that a compiler's error is raised here, and not by the first call

    @classmethod
    def _unbuilt(cls, specification: Specification, profile: bool = False) -> Function:
        """A function that is built only if something needs its native code; saving and exporting do not."""
        function = cls.__new__(cls)
        function._start(specification, profile)
        return function

    def _start(self, specification: Specification, profile: bool) -> None:
        self._specification, self._computation = specification, specification.computation
        self.graph, self.optimizer, self.training = specification.graph, specification.optimizer, specification.training
        self._build = _Build(specification, profile)
        self.memory = Memory(self._build, specification.variables)
        self._routes: dict[Any, _Route] = {}
        self._extents: dict[Any, Extent] = {}
        self._shortcut: tuple[Any, ...] = ()
        self._profiles, self._variants = profile, dict[tables.Answers, Function]()
        follow(self.optimizer, self)

    def _respecify(self) -> None:
        self._start(dataclasses.replace(self._specification), self._profiles)

    @functools.cached_property
    def _questions(self) -> tables.Questions:
        return tables.Questions(self.graph)

    def _variant(self, answers: tables.Answers) -> Function:
        """The function for tables on which the graph computes otherwise than on arrays of its inputs' dtypes."""
        if answers not in self._variants:
            specification = dataclasses.replace(self._specification, graph=self._questions.graph_for(answers))
            self._variants[answers] = Function._unbuilt(specification, self._profiles)
        return self._variants[answers]

    @property
    def _executable(self) -> Executable:
        return self._build.executable()

    @property
    def _recorder(self) -> Recorder | None:
        self._build.executable()
        recorders = (function._build.recorder for function in (self, *self._variants.values()))
        return next((recorder for recorder in recorders if recorder and recorder.has_calls), self._build.recorder)

    @property
    def source(self) -> str:
        """The C that a call runs."""
        return self._executable.program.source

    @property
    def source_path(self) -> Path:
        """The file in the cache that holds `source`."""
        return self._executable.entry / cache.SOURCE

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """Run once. One output gives an array, several a tuple, a dict a dict; `out=` takes arrays in the same form."""
        # Small models spend longer here than in C, so the shortest way is written out; see `_offer_shortcut`.
        if len(arrays) == 1 and not named and self._shortcut:
            x, (shape, dtype, idle, invoke, extent) = arrays[0], self._shortcut
            if type(x) is _ndarray and x.dtype is dtype and x.shape == shape:
                try:
                    feed, result, addresses = borrowed = idle.pop()
                except IndexError:  # another thread has them
                    return self._call_by_route(arrays, named)
                try:
                    feed[...] = x
                    if status := invoke(extent.handle, addresses):
                        raise self._executable.error(status, extent)
                    return result.copy()
                finally:
                    idle.append(borrowed)
        return self._call_by_route(arrays, named)

    def _call_by_route(self, arrays: Sequence[Any], named: dict[str, Any]) -> Any:
        """Arrays like those of an earlier call are not checked again."""
        # Plain loops are used because, for one or two arrays, a comprehension or a `map` costs more than they do.
        key: tuple[Any, ...] = ()
        try:
            for a in arrays:
                key += type(a), a.shape, a.dtype, a.flags.num
            route = self._routes.get(key)
        except (AttributeError, TypeError):
            route = None
        if route is None or named:
            return self._call_with_checks(arrays, named)
        handle, invoke, single, extent = route
        if single is None:
            return self.graph._packaged(self._run(route, arrays, extent.new_outputs()))
        try:
            result, addresses = _empty(*single), []
        except MemoryError:
            return self._call_with_checks(arrays, named)  # which says what could not be allocated
        for a in arrays:
            addresses.append(_address(a))
        addresses.append(_address(result))
        if status := invoke(handle, addresses):
            raise self._executable.error(status, extent)
        return result

    def _run(self, route: _Route, inputs: Sequence[Array], outputs: list[Array]) -> list[Array]:
        if status := route.invoke(route.handle, [*map(_address, inputs), *map(_address, outputs)]):
            raise self._executable.error(status, route.extent)
        return outputs

    def _route_for(self, inputs: Sequence[Array]) -> _Route:
        key = tuple([part for a in inputs for part in (type(a), a.shape, a.dtype, a.flags.num)])
        if (route := self._routes.get(key)) is None:
            extent = self._executable.extent(feeds.read_dimensions(self._computation.inputs, [a.shape for a in inputs]))
            if len(self._routes) >= MAX_REMEMBERED_SHAPES:
                self._routes.clear()
            invoke = self._build.recorder.invoker(extent) if self._build.recorder else self._executable.invoke
            single = len(extent.outputs) == 1 and self.graph._output_names is None
            route = self._routes[key] = _Route(extent.handle, invoke, extent.outputs[0] if single else None, extent)
            if route.single and len(inputs) == 1:
                self._offer_shortcut(route, inputs[0])
        return route

    def _offer_shortcut(self, route: _Route, x: Array) -> None:
        """Keep an input and a result for the smallest call so far: copying so little beats finding two addresses."""
        largest = math.prod(self._shortcut[0]) if self._shortcut else SMALL_ARRAY
        if 0 < x.size <= largest and math.prod(route.extent.outputs[0][0]) <= SMALL_ARRAY:
            own = [_empty(x.shape, x.dtype), *route.extent.new_outputs()]
            idle = [(*own, ffi.new("void *[]", [*map(_address, own)]))]
            self._shortcut = (x.shape, x.dtype, idle, route.invoke, route.extent)

    def _call_with_checks(self, positional: Sequence[Any], named: dict[str, Any]) -> Any:
        nodes = self._computation.inputs
        out = None if any(node.name == "out" for node in nodes[len(positional) :]) else named.pop("out", None)
        arguments = self.graph._in_order(positional, named)
        inputs, answers = self._questions.read(arguments)
        return (self if answers is None else self._variant(answers))._call_checked(inputs, out)

    def _call_finding(self, inputs: Sequence[Array]) -> list[Array]:
        """Sizes depend on data, so what is remembered for the inputs' shapes is only how much room was enough."""
        key, recorder = tuple(array.shape for array in inputs), self._build.recorder
        extent = self._extents.get(key) or self._executable.extent(feeds.read_dimensions(self._computation.inputs, key))
        if len(self._extents) >= MAX_REMEMBERED_SHAPES:
            self._extents.clear()
        outputs, self._extents[key] = self._executable.find(extent, inputs, recorder.invoker if recorder else None)
        return outputs

    def _call_checked(self, inputs: Sequence[Array], out: Any) -> Any:
        if self._executable.manifest.found:
            if out is not None:
                raise ParameterError("out= cannot be used, since this function has sizes that depend on data")
            return self.graph._packaged(self._call_finding(inputs))
        route = self._route_for(inputs)
        if out is None:
            return self.graph._packaged(self._run(route, inputs, route.extent.new_outputs()))
        if isinstance(out, Mapping):
            out = [out.get(name) for name in self.graph._output_names or ()]
        given = list(out) if isinstance(out, list | tuple) else [out]
        feeds.check_outputs(given, route.extent.outputs)
        direct = [
            array if feeds.takes_result_directly(array, inputs) else _empty(array.shape, array.dtype) for array in given
        ]
        for array, result in zip(given, self._run(route, inputs, direct), strict=True):
            if result is not array:
                array[...] = result
        return self.graph._packaged(given)

    def profile(self) -> Profile:
        """Each kernel's time over the latest calls. It prints as a table, and `write_trace` writes it for Perfetto."""
        if self._recorder is None:
            raise ParameterError("this function keeps no times: compile it with profile=True")
        return self._recorder.profile()

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one HTML page with the graph, what was fused, the memory plan, the C, and any profile."""
        from basalt_compile.observe import report

        profile = self.profile() if self._recorder and self._recorder.has_calls else None
        return report.write(path, self._page(self._executable.program, self._executable.threads, profile))

    def _page(
        self, generated: program.Program, threads: int, profile: Profile | None, dims: Mapping[str, int] | None = None
    ) -> str:
        from basalt_compile.observe import report

        held = {"parameters": self.memory.parameter_bytes, "state": self.memory.state_bytes}
        return report.page(generated, threads, [str(name) for name in self.graph._named_outputs], held, profile, dims)

    def export(
        self,
        directory: str | os.PathLike[str],
        *,
        name: str,
        target: str = "portable",
        threads: int = 1,
        max_dims: Mapping[str, int] | None = None,
        inputs: Any = None,
        arduino: bool = False,
    ) -> Path:
        """Write this function as standalone C, under the name `NAME_run`; see `basalt_compile.export`."""
        from basalt_compile.exporting import bundle, folder

        planned = bundle.plan([self._as_source("run", inputs)], name, target, threads, max_dims, arduino=arduino)
        folder.write(planned, Path(directory))
        return Path(directory)

    def _as_source(self, name: str, inputs: Any = None) -> bundle.Source:
        from basalt_compile.exporting import bundle

        examples, nodes = None, self._computation.inputs
        if inputs is not None:
            named = inputs if isinstance(inputs, Mapping) else {}
            positional = () if named is inputs else inputs if isinstance(inputs, tuple | list) else [inputs]
            arrays, _ = self._questions.read(self.graph._in_order(positional, named))
            examples = bundle.Examples(arrays, feeds.read_dimensions(nodes, [array.shape for array in arrays]))
        explicit, rates = self._specification.explicit, [group.rate for group in groups_of(self.optimizer)]
        misread = self._questions.misread_floats()
        names, legend = self.graph._output_names, self._questions.legend()
        return bundle.Source(name, self._computation, explicit, names, rates, examples, misread, *legend)

    def reset_state(self) -> None:
        """Put the buffers that an imported model writes in inference back to their values at its import."""
        self.graph.reset_state()

    def load_state(self, path: str | os.PathLike[str]) -> None:
        """Take over the state that an export of this function has written. Either all variables change, or none."""
        from basalt_compile.exporting import state

        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise ParameterError(f"cannot read the state {path}: {error.strerror}") from error
        values = state.read(self._computation, data, str(path))
        write_all({node.attrs["variable"]: value for node, value in values.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        """It pickles and deep-copies through the saved format, which is a later stage."""
        return importlib.import_module("basalt_compile.saving").pickled(self)

    def __repr__(self) -> str:
        return f"<Function of {self.graph}>"


def compile(
    inputs: Graph | Tensor | Sequence[Tensor],
    outputs: Tensor | Sequence[Tensor] | Mapping[str, Tensor] | None = None,
    *,
    optimizer: Optimizing | None = None,
    updates: Mapping[Any, Any] | None = None,
    training: bool | None = None,
    threads: int | None = None,
    profile: bool = False,
) -> Function:
    """Compile a graph, given as a `Graph` or as its inputs and outputs, into one C function.

    With an `optimizer`, the first output is the loss and each call takes one step; outputs are those from before the
    step. It may be a list of optimizers and averages of the weights.

    `updates` maps a state or a parameter to its next value. `training` decides what dropout and batch norm do,
    and is true by default only with an optimizer. `threads` is the context's by default. With `profile`, each call
    times its kernels, for `Function.profile` and for `metrics`.
    """
    if isinstance(inputs, Graph) != (outputs is None):
        raise ParameterError("compile takes either a Graph, or inputs and outputs")
    graph = inputs if isinstance(inputs, Graph) else Graph(inputs, outputs if outputs is not None else [])
    return Function(graph, optimizer=optimizer, updates=updates, training=training, threads=threads, profile=profile)
