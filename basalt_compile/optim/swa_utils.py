"""A running average of a model's weights."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.eager.programs import Programs
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.leaves import state
from basalt_compile.frontend.tensor import StoredTensor
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.native.context import common_context, current
from basalt_compile.nn.module import Module, variables_in
from basalt_compile.ops import leaves
from basalt_compile.ops.arithmetic import where
from basalt_compile.ops.elementwise import cast
from basalt_compile.optim.settings import fraction
from basalt_compile.passes.computation import Computation


class Exponential(NamedTuple):
    """The kind of average in which each step keeps this share of the old value."""

    decay: float


def get_ema_multi_avg_fn(decay: float = 0.999) -> Exponential:
    """What makes an `AveragedModel` an exponential moving average."""
    return Exponential(fraction(decay, "decay"))


get_ema_avg_fn = get_ema_multi_avg_fn


class AveragedModel(Module):
    """A copy of a module or a graph, as `module`, whose weights are an average: by default, of all steps alike.

    Give it to `compile` beside the optimizer, or call `update_parameters`. States, such as batch norm's statistics, are
    copied, unless `use_buffers` has them averaged too.
    """

    _sources: list[StoredTensor]

    def __init__(
        self,
        model: Module | Graph,
        *,
        avg_fn: Exponential | None = None,
        multi_avg_fn: Exponential | None = None,
        use_buffers: bool = False,
    ) -> None:
        if not isinstance(model, Module | Graph):
            raise ParameterError(f"AveragedModel takes a module or a graph, not {type(model).__name__}")
        kinds = [kind for kind in (avg_fn, multi_avg_fn) if kind is not None]
        if len(kinds) > 1 or not all(isinstance(kind, Exponential) for kind in kinds):
            raise ParameterError("AveragedModel takes multi_avg_fn=get_ema_multi_avg_fn(decay), or no function")
        sources = list(variables_in(model).values())
        for tensor in sources:
            if (
                tensor._node.op is leaves.PARAMETER
                and tensor.dtype in dtypes.NARROW_FLOATS
                and not tensor._variable.frozen
            ):
                raise ParameterError(
                    f"{tensor.name or 'a weight'} is {tensor.dtype}, in which an average's small steps would round to "
                    "nothing: train it in float32, or freeze it"
                )
        with (common_context(tensor._context for tensor in sources) or current()).as_current():
            self.module, self.n_averaged = copy.deepcopy(model), state(0)
        self._start(sources, kinds[0].decay if kinds else None, bool(use_buffers))

    def _start(self, sources: list[StoredTensor], decay: float | None, use_buffers: bool) -> None:
        self.decay, self.use_buffers = decay, use_buffers
        vars(self)["_sources"] = sources  # they keep their names

    def _attributes(self) -> Mapping[str, Any]:
        return {"n_averaged": self.n_averaged, "module": self.module}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_programs"}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Apply the averaged model."""
        return self.module(*args, **kwargs)

    def update_parameters(self, model: Module | Graph) -> None:
        """Take the model's present weights into the average. The first call copies them."""
        given = [tensor._node for tensor in variables_in(model).values()]
        if [(x.shape, x.dtype) for x in given] != [(x.shape, x.dtype) for x in self._sources]:
            raise ParameterError("this model has other weights than the one that is averaged")

        def describe() -> Computation:
            following = {source._node: node for source, node in zip(self._sources, given, strict=True)}
            return Computation((), (), tuple(self._averages(following).items()))

        programs = vars(self).setdefault("_programs", Programs())
        programs.run(self.n_averaged._variable.context, tuple(given), describe, [], flush=True)

    def _averages(self, following: Mapping[Node, Node]) -> dict[Node, Node]:
        steps = self.n_averaged._node
        updates = {steps: steps + 1}
        for source, tensor in zip(self._sources, variables_in(self.module).values(), strict=True):
            average, latest = tensor._node, following.get(source._node, source._node)
            if dtypes.is_float(average.dtype) and (self.use_buffers or average.op is leaves.PARAMETER):
                old, new = (cast(x, dtypes.computing(x.dtype)) for x in (average, latest))
                share = 1 / cast(steps + 1, old.dtype) if self.decay is None else 1 - self.decay
                start, end = old, new
                if self.decay is not None and self.decay < 0.5:
                    start, end, share = new, old, self.decay
                # With a share of at most a half this cannot overflow, and it leaves a constant weight exactly as it is.
                latest = cast(where(steps > 0, start + (share * end - share * start), new), average.dtype)
            updates[average] = latest
        return updates
