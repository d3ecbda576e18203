"""A training step cut in two, with one sum over the ranks between the gradients and the update.

What is summed is one vector: each gradient and each next running statistic, then the outputs, all times the rank's
number of rows; then rank 0's learning rates; then the rows; 1 if the rank has a batch; and 1 if it failed. Dividing by
the total rows gives the whole batch's means.
A loss that divides by a count, as of the labels that are not ignored, needs an earlier sum, of those counts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from basalt_compile import program
from basalt_compile.distributed.means import Summary
from basalt_compile.distributed.ranks import Ranks
from basalt_compile.errors import GraphError, ParameterError
from basalt_compile.frontend import feeds, finite
from basalt_compile.frontend.function import MAX_REMEMBERED_SHAPES
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.specification import Specification
from basalt_compile.frontend.step import Optimizing, check_optimizer, follow, groups_of, step_of
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph import dtypes, sizes, walk
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.native.variable import read_all, write_all
from basalt_compile.ops import assembly, effects, leaves, slicing, views
from basalt_compile.ops.elementwise import cast
from basalt_compile.passes.computation import Computation
from basalt_compile.passes.effects import collect_effects

ROWS, ACTIVE, FAILED = -3, -2, -1  # places in the vector


def _rows(inputs: Sequence[Node]) -> Size:
    if (position := feeds.position_of_rows(inputs)) is None:
        raise ParameterError("data_parallel needs an input whose first axis is the rows of the batch")
    return inputs[position].shape[0]


def _without_statistics(inputs: tuple[Node, ...], outputs: Sequence[Node]) -> tuple[list[Node], dict[Node, Node]]:
    """The outputs with their running statistics left unchanged, and the next values of those."""
    statistics = finite.running_statistics(inputs, outputs)

    def rule(node: Node) -> Node:
        return node.inputs[0] if node.op is effects.WITH_UPDATE and node.inputs[1] in statistics else node

    return walk.rewrite(outputs, rule), statistics


def _build(computation: Computation) -> program.Executable:
    # Both halves run between updates, so packing the weights ahead of a call would gain nothing.
    options = dataclasses.replace(program.current_options(), volatile=frozenset(program.variables_of(computation)))
    return program.Executable(computation, options, flush=True)


class DataParallel:
    """A training step that every rank calls on its own rows. It returns the loss of all the ranks' rows."""

    def __init__(self, graph: Graph, optimizer: Optimizing, comm: Any) -> None:
        self.graph, self.optimizer, self.training = graph, optimizer, True
        self._specification = Specification.of(graph, optimizer)  # of the same step in one process, which is saved
        self._compile()
        follow(optimizer, self)
        self._ranks = Ranks(comm)
        self._start_alike(self._specification.variables)

    def _respecify(self) -> None:
        self._specification = dataclasses.replace(self._specification)
        self._compile()

    def _compile(self) -> None:
        self._inputs = inputs = self.graph._input_nodes
        (loss, *metrics), statistics = _without_statistics(inputs, self._specification.computation.outputs)
        summary, self._counts = Summary(loss, _rows(inputs)), None
        if summary.counts:
            counts = [*summary.counts, leaves.scalar(_rows(inputs), dtypes.FLOAT64)]
            own = assembly.concatenate([views.reshape(cast(count, dtypes.FLOAT64), (1,)) for count in counts], 0)
            # Only the gradients' program may move dropout's keys, so that both see the same masks.
            (own,) = walk.rewrite([own], lambda node: node.inputs[0] if node.op is effects.WITH_UPDATE else node)
            self._counts = _build(Computation(inputs, (own,)))
            totals = leaves.placeholder("counts of all ranks", own.shape, own.dtype)
            inputs, loss = (*inputs, totals), summary.with_totals(totals)
        gradients = program.loss_gradients(loss, self._specification.trained)
        means = [*gradients.values(), *statistics.values(), loss]
        dtype = dtypes.computing(dtypes.promote(*(mean.dtype for mean in means)))

        rows = views.reshape(leaves.scalar(_rows(self._inputs), dtype), (1,))
        pieces = [views.reshape(cast(mean, dtype), (-1,)) * rows for mean in (*means, *metrics)]
        rates = views.full((len(groups_of(self.optimizer)),), 0, dtype)
        vector = assembly.concatenate([*pieces, rates, rows, views.full((2,), 0, dtype)], 0)
        self._gradients = _build(Computation(inputs, (vector,)))
        written = collect_effects(self._gradients.computation, program.current_options()).updates
        self._counters = [node.attrs["variable"] for node, _ in written]
        self._extent = functools.lru_cache(MAX_REMEMBERED_SHAPES)(self._new_extent)

        self._sums = sums = leaves.placeholder("sums", vector.shape, dtype)
        start: Size = 0

        def next_mean(like: Node, wanted: DType) -> Node:
            """The pieces are known by their order alone, since an output may itself be a parameter or a statistic."""
            nonlocal start
            piece = slicing.getitem(sums, slice(start, start := start + like.count)) / slicing.getitem(sums, ROWS)
            return cast(views.reshape(piece, like.shape), wanted)

        whole = {x: next_mean(x, dtypes.computing(x.dtype)) for x in gradients}
        averaged = {state: next_mean(state, state.dtype) for state in statistics}
        outputs = tuple(next_mean(x, dtypes.floating(x.dtype)) for x in (loss, *metrics))
        updates, bounded, _ = step_of(self.optimizer, whole, averaged)
        checks = (finite.finite_loss(outputs[0]), *bounded, *finite.stay_finite(averaged.items()))
        self._update = _build(Computation((sums,), outputs, tuple((updates | averaged).items()), checks))
        self._update_extent = self._update.extent({})

    def _start_alike(self, nodes: Sequence[Node]) -> None:
        """Give every rank the first one's weights and optimizer state, but dropout masks of its own."""
        comm, variables = self._ranks.comm, [node.attrs["variable"] for node in dict.fromkeys(nodes)]
        models = comm.allgather((self._sums.shape, [(each.shape, each.dtype.name) for each in variables]))
        if other := next((rank for rank, model in enumerate(models) if model != models[0]), 0):
            raise GraphError(f"ranks 0 and {other} have different parameters or optimizers: build one model on all")
        keys = {variable for variable in self._counters if variable.dtype == np.uint64}
        values = dict(zip(variables, read_all(variables), strict=True))
        for variable, value in values.items():
            comm.Bcast(value.reshape(-1).view(np.uint8))
            if variable in keys and comm.rank:
                value[...] = np.random.SeedSequence([value.item(), comm.rank]).generate_state(1, np.uint64)[0]
        write_all(values)

    def _new_extent(self, half: program.Executable, *shapes: tuple[int, ...]) -> program.Extent | None:
        """None for a rank without rows, whose means are 0 / 0."""
        dims = feeds.read_dimensions(self._inputs, shapes)
        return half.extent(dims) if walk.resized((_rows(self._inputs),), dims) != (0,) else None

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """Take one step. If any rank fails in it, every rank raises an error, and nothing changes."""
        taken = self._take(arrays, named)
        assert taken
        return taken[0]

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """For a loop in which ranks have different numbers of batches. Every rank must enter it.

        A rank that reaches the end of the block takes part in the others' steps, with no rows, until all are there.
        """
        yield
        while True:
            try:
                if not self._take(None, {}):
                    return
            except GraphError:  # a step that every rank has refused; those that gave it rows decide what follows
                continue

    def _take(self, arrays: Sequence[Any] | None, named: dict[str, Any]) -> tuple[Any, int] | None:
        """A step's results and the rows of all ranks; or None, if no rank has a batch."""
        before = read_all(self._counters) if self._counters else []  # the first half moves dropout's keys
        try:
            return self._step(arrays, named)
        except Exception:
            if before:
                write_all(dict(zip(self._counters, before, strict=True)))
            raise

    def _step(self, arrays: Sequence[Any] | None, named: dict[str, Any]) -> tuple[Any, int] | None:
        failure: Exception | None = None

        def result(half: program.Executable, *totals: Array) -> Array:
            nonlocal failure
            try:
                if arrays is not None and not failure:
                    inputs = feeds.as_arrays(self._inputs, self.graph._in_order(arrays, named))
                    if extent := self._extent(half, *(array.shape for array in inputs)):
                        return half.call(extent, [*inputs, *totals])[0]
            except Exception as error:  # the other ranks are waiting, so this one must still join the sum
                failure = error
            (output,) = half.computation.outputs
            return np.zeros(sizes.evaluate(output.count, {}), output.dtype)

        totals = [result(self._counts)] if self._counts else []
        for counts in totals:
            self._ranks.sum(counts)
        vector, groups = result(self._gradients, *totals), groups_of(self.optimizer)
        rates, own_rates = vector[ROWS - len(groups) : ROWS], [group["lr"] for group in groups]
        vector[FAILED], vector[ACTIVE] = failure is not None, arrays is not None
        rates[:] = 0 if self._ranks.rank else own_rates
        self._ranks.sum(vector)
        if not vector[ACTIVE]:
            return None
        if vector[FAILED]:
            causes = self._ranks.comm.allgather(failure and f"{type(failure).__name__}: {failure}")
            rank = next(rank for rank, cause in enumerate(causes) if cause)
            raise failure or GraphError(f"rank {rank} failed, so nothing was updated: {causes[rank]}")
        if not vector[ROWS]:
            raise GraphError("no rank was given any rows, so nothing was updated")
        for group, own, first in zip(groups, own_rates, rates, strict=True):
            if vector.dtype.type(own) != first:
                group["lr"] = float(first)
        return self.graph._packaged(self._update.call(self._update_extent, [vector])), int(vector[ROWS])


def data_parallel(
    inputs: Tensor | Sequence[Tensor],
    loss: Tensor | Sequence[Tensor] | Mapping[str, Tensor],
    *,
    optimizer: Optimizing,
    comm: Any = None,
) -> DataParallel:
    """Compile a training step for the ranks of an mpi4py communicator, by default the world. Each must call this.

    `loss` must be a mean over the rows, as Basalt's losses are by default; ranks count by their numbers of rows.
    It may be the first of a list or a dict of single numbers, each of which is averaged so. All ranks start from the
    weights of rank 0, and follow its learning rates.
    """
    graph = Graph(inputs, loss)
    if not graph.outputs or any(output._node.count != 1 for output in graph.outputs):
        raise ParameterError("data_parallel takes the loss, and after it only single numbers, such as an accuracy")
    return DataParallel(graph, check_optimizer(optimizer), comm)
