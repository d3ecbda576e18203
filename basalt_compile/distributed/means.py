"""Making a loss one whose mean over the ranks, weighted by their rows, is the loss of all the rows.

Only the last steps of a loss are examined: those from its sums over the batch to its value, all on single numbers.
"""

from __future__ import annotations

from collections.abc import Sequence

from basalt_compile.errors import ParameterError
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import arithmetic, effects, leaves, reductions, slicing, views
from basalt_compile.ops.contraction import CONTRACT
from basalt_compile.ops.elementwise import CAST, cast

_LINEAR = (arithmetic.add, arithmetic.subtract, arithmetic.negative, CAST)


def _operands(node: Node) -> Sequence[Node]:
    """The inputs that make a node's value: an effect's others are notes."""
    return node.inputs[:1] if node.op.family is Family.EFFECT else node.inputs


def _above(nodes: Sequence[Node], op: Op) -> set[Node]:
    """Those of some ordered nodes that are of this primitive, or that lead to one through the rest."""
    found: set[Node] = set()
    for node in nodes:
        if node.op is op or not found.isdisjoint(_operands(node)):
            found.add(node)
    return found


class Summary:
    """The last steps of a loss. `counts` are the sums without a gradient that it divides by, as of tokens."""

    def __init__(self, loss: Node, rows: Size) -> None:
        self._loss, self._rows = loss, rows
        nodes = walk.ordered([loss])
        self._fed, self._sized = _above(nodes, leaves.INPUT), _above(nodes, leaves.SIZE)
        smooth = [node for node in nodes if dtypes.is_float(node.dtype) and node.op is not effects.STOP_GRADIENT]
        trained = _above(smooth, leaves.PARAMETER)
        self._ends = {node for node in nodes if any(x.count != 1 for x in (node, *_operands(node)))}
        self._steps = walk.ordered([loss], self._ends)
        if any(node.op is leaves.SIZE and node.counts for node in self._steps):
            raise ParameterError(
                "data_parallel cannot weigh a mean over a size that depends on data: divide a sum by mask.sum()"
            )
        self._divisors = [x.inputs[1] for x in self._steps if x.op is arithmetic.divide and x not in self._ends]
        self.counts = [node for node in self._sums_in(self._divisors) if node not in trained]
        self._check({node for node in self._sums_in([loss]) if node in trained})

    def _sums_in(self, roots: Sequence[Node]) -> list[Node]:
        steps = walk.ordered(roots, self._ends)
        return [node for node in steps if node.op in (reductions.SUM, CONTRACT) and node in self._fed]

    def _check(self, sums: set[Node]) -> None:
        """Refuse a loss that is not linear in these sums, or in which one is divided by nothing that grows with it."""
        # With a fixed number of rows, any number may be that divisor.
        bare = {node for node in sums if node not in self._sized and not isinstance(self._rows, int)}
        for node in self._steps:
            if node in self._ends or not (terms := [x for x in _operands(node) if x in sums]):
                continue
            scales = node.op is arithmetic.multiply or (node.op is arithmetic.divide and node.inputs[1] not in sums)
            if not (
                node.op in _LINEAR or node.op.family in (Family.VIEW, Family.EFFECT) or (scales and len(terms) == 1)
            ):
                raise ParameterError(
                    f"data_parallel needs a loss that is a mean over the rows, but this one ends in {node.op.name}"
                )
            sums.add(node)
            averages = scales and any(x in self._sized or x in self._fed for x in node.inputs if x not in terms)
            if not bare.isdisjoint(terms) and not averages:
                bare.add(node)
        if self._loss in bare:
            raise ParameterError("data_parallel needs a loss that is a mean over the rows, but this one is their sum")

    def with_totals(self, totals: Node) -> Node:
        """The loss, given a vector of the counts and then the rows, each summed over the ranks."""
        share = leaves.scalar(self._rows, totals.dtype) / slicing.getitem(totals, -1)

        def counted(divisor: Node, scale: Node | int) -> Node:
            new = {
                count: cast(views.reshape(slicing.getitem(totals, index) * scale, count.shape), count.dtype)
                for index, count in enumerate(self.counts)
            }
            return walk.substitute([divisor], new)[0]

        def rule(node: Node) -> Node:
            if node.op is not arithmetic.divide or set(self.counts).isdisjoint(self._sums_in(node.inputs[1:])):
                return node
            dividend, divisor = node.inputs
            if divisor in self._sized:  # a mean, as in mean(losses * mask) / mean(mask)
                return dividend / counted(divisor, share)
            return dividend / (counted(divisor, 1) * cast(share, divisor.dtype))

        return walk.rewrite([self._loss], rule, {*self._ends, *self._divisors})[0]
