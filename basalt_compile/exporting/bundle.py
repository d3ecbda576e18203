"""From computations to all that an export holds: its kernels, its weights, its state and its interface."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from basalt_compile import program
from basalt_compile.codegen.module import Module, Routine
from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.exporting import limits, names, state
from basalt_compile.exporting.running import Runner
from basalt_compile.exporting.weights import MAX_EMBEDDED_BYTES, Weights
from basalt_compile.graph import sizes, validation
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import MAX_TENSOR_BYTES, Node
from basalt_compile.graph.shapes import as_integer
from basalt_compile.native.context import MAX_THREADS
from basalt_compile.native.toolchain import toolchain
from basalt_compile.native.variable import read_all
from basalt_compile.ops import leaves, scales
from basalt_compile.ops.schemas import Meaning, Schema
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.targets import WASM, Target, target_named


@dataclass(frozen=True)
class Examples:
    """Real inputs for a self-test, checked, and the dimensions that they give."""

    arrays: Sequence[Array]
    dims: Mapping[str, int]


@dataclass(frozen=True)
class Source:
    """A function to export."""

    name: str
    computation: Computation
    explicit: Computation  # the same, with every check, update and requirement listed
    output_names: Sequence[str] | None
    rates: Sequence[Node]  # the learning rate of each parameter group; nothing writes them but the caller
    examples: Examples | None
    misread: Mapping[str, list[str]]  # for some inputs, dtypes for which the model's library gives other answers
    schemas: Sequence[Schema | None]  # of each input that is a table
    meanings: Sequence[Meaning | None]  # of each output

    @property
    def trains(self) -> bool:
        """Whether it takes an optimizer's step."""
        return bool(self.rates)


@dataclass(frozen=True)
class Argument:
    """An input or an output of a public function."""

    identifier: str
    name: str | None
    node: Node
    most: int  # elements
    quantization: scales.Quantization | None

    @property
    def bytes(self) -> int:
        """The most that it takes."""
        return self.most * self.node.dtype.itemsize


@dataclass(frozen=True)
class Entry:
    """A public function, and the routine behind it."""

    source: Source
    routine: Routine
    inputs: Sequence[Argument]
    outputs: Sequence[Argument]
    workspace_bytes: int
    uses_state: bool

    @property
    def arguments(self) -> list[Argument]:
        """The inputs, then the outputs."""
        return [*self.inputs, *self.outputs]

    @property
    def found(self) -> list[str]:
        """The sizes that depend on data, in the order in which a call finds them."""
        return [finding.name for finding in self.routine.schedule.computation.found]

    @property
    def reported(self) -> list[str]:
        """Those that the shapes of the outputs have."""
        names = {name for each in self.outputs for size in each.node.shape for name in sizes.names_in(size)}
        return [name for name in self.found if name in names]

    @property
    def writes_state(self) -> bool:
        """Whether a call changes the state."""
        return bool(self.routine.schedule.computation.updates)


@dataclass(frozen=True)
class Place:
    """Where a stored node lies."""

    name: str
    in_state: bool
    offset: int
    bytes: int


@dataclass(frozen=True)
class Bundle:
    """An export, before it is spelled out."""

    name: str
    threads: int
    maxima: Mapping[str, int]
    module: Module
    code: str
    entries: Sequence[Entry]
    values: Mapping[Node, Array]  # of the variables, all from one moment
    weights: bytearray
    state: state.StateLayout
    places: Sequence[Place]  # in the order of the module's `stored`
    first_state: Sequence[tuple[int, int, int]]  # to where in the state, from where in the weights, how many bytes
    arduino: bool  # it is laid out as a library for Arduino and PlatformIO

    @property
    def embedded(self) -> bool:
        """Whether the weights are a C array, and not a file. A sketch has no files."""
        return self.arduino or len(self.weights) <= MAX_EMBEDDED_BYTES

    @property
    def workspace_bytes(self) -> int:
        """A workspace that serves every function."""
        return max(entry.workspace_bytes for entry in self.entries)

    @property
    def largest_bytes(self) -> int:
        """The size of the largest block that the code must be able to index."""
        arrays = (each.bytes for entry in self.entries for each in entry.arguments)
        return max([self.workspace_bytes, self.state.bytes, len(self.weights), *arrays])


def _prepared(preparation: program.Program, values: Mapping[Node, Array]) -> dict[Node, Array]:
    """What depends only on frozen values, computed now by generated C."""
    runner = Runner(preparation, values)
    runner.reset(preparation.run)
    runner.run(preparation.run, {}, [])
    return {node: runner.stored[node] for node, _ in preparation.run.schedule.computation.updates}


def _entry(source: Source, routine: Routine, module: Module, maxima: Mapping[str, int], options: Options) -> Entry:
    computation, outputs = source.computation, source.explicit.outputs  # in whose shapes every size has its name

    def listed(
        prefix: str, nodes: Sequence[Node], named: Sequence[Node], given: Sequence[str | None]
    ) -> list[Argument]:
        identifiers = names.arguments(prefix, given, module.size.identifiers.values())
        codings = scales.quantizations_of(nodes, computation.outputs)
        return [
            Argument(identifier, name, node, limits.largest(node.count, maxima), coding)
            for identifier, name, node, coding in zip(identifiers, given, named, codings, strict=True)
        ]

    return Entry(
        source,
        routine,
        listed("in", computation.inputs, computation.inputs, [node.name for node in computation.inputs]),
        listed("out", computation.outputs, outputs, source.output_names or [None] * len(outputs)),
        limits.workspace_bytes(routine.schedule.memory, maxima),
        not options.volatile.isdisjoint(program.variables_of(routine.schedule.computation)),
    )


def _kept(sources: Sequence[Source]) -> list[Node]:
    """The variables that are state: what any function writes, and the learning rates. The rest is frozen."""
    written = [node for source in sources for node, _ in source.explicit.updates]
    return list(dict.fromkeys([*(rate for source in sources for rate in source.rates), *written]))


def _check_platform(name: str, target: Target, threads: int, arduino: bool) -> None:
    if threads > 1 and (arduino or target is WASM or not target.threads):
        raise ParameterError(f"an export for {'Arduino' if arduino else target.name} has one thread, not {threads}")
    if arduino and target.macros:
        raise ParameterError(f"an Arduino library is for the portable or the cortex-m4 target, not {target.name}")
    if arduino and name.lower() == "arduino":
        raise ParameterError(f"{name}.h would hide Arduino's own header: give the export another name")


def plan(
    sources: Sequence[Source],
    name: str,
    target: str,
    threads: int,
    max_dims: Mapping[str, int] | None,
    *,
    arduino: bool = False,
) -> Bundle:
    """Compile functions for a target, over one copy of their weights."""
    names.check_given(name, [source.name for source in sources])
    if not 1 <= (threads := as_integer(threads, "threads")) <= MAX_THREADS:
        raise ParameterError(f"an export's threads must be from 1 to {MAX_THREADS}, not {threads}")
    computations = [source.computation for source in sources]
    inputs = [node for computation in computations for node in computation.inputs]
    found = [finding for source in sources for finding in source.explicit.found]
    maxima = limits.check_maxima(validation.input_dimensions(inputs), found, max_dims)
    chosen = toolchain().native_target if target == "native" else target_named(target)
    _check_platform(name, chosen, threads, arduino)
    kept, planned = _kept(sources), () if chosen.threads else tuple(maxima.items())
    options = dataclasses.replace(
        program.current_options(), target=chosen, threaded=threads > 1, volatile=frozenset(kept), planned=planned
    )

    variables = list(dict.fromkeys(node for each in computations for node in program.variables_of(each)))
    values = dict(zip(variables, read_all([node.attrs["variable"] for node in variables]), strict=True))
    module, routines, preparations = program.generate_together([(s.computation, s.trains) for s in sources], options)
    frozen = values | {node: value for each in preparations for node, value in _prepared(each, values).items()}
    entries = [_entry(*pair, module, maxima, options) for pair in zip(sources, routines, strict=True)]

    weights, layout, places = Weights(), state.lay_out(computations, kept), []
    for node in module.stored:
        in_state, value = node in layout.offsets, frozen.get(node, leaves.constant_value(node))
        assert value is not None, f"{node} has no value"
        offset = layout.offsets[node] if in_state else weights.add(value)
        title = f"{node.name or node.op.name} {node.dtype}{list(node.shape)}"
        places.append(Place(title, in_state, offset, value.nbytes))
    pieces = [(0, np.frombuffer(layout.directory, np.uint8)), *((layout.offsets[node], values[node]) for node in kept)]
    # The state starts as zeros, so an optimizer that has taken no step costs no flash.
    first = [(to, weights.add(value), value.nbytes) for to, value in pieces if value.reshape(-1).view(np.uint8).any()]

    code = module.source()
    interface = [(entry.source.name, [each.name for each in entry.arguments]) for entry in entries]
    sealed = weights.sealed(ascii((code, places, first, interface, maxima, threads)))
    bundle = Bundle(name, threads, maxima, module, code, entries, values, sealed, layout, places, first, arduino)
    if bundle.largest_bytes > MAX_TENSOR_BYTES:
        raise UnsupportedError(f"with max_dims={maxima}, a buffer has {bundle.largest_bytes} bytes: lower the maxima")
    return bundle
