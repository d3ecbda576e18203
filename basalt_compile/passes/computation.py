"""What the passes work on: everything that one call computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from basalt_compile.graph import sizes, walk
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Requirement
from basalt_compile.graph.sizes import Size
from basalt_compile.targets import Target


@dataclass(frozen=True)
class Check:
    """A rank-0 bool that must be true before any state is written, and the error if it is not."""

    holds: Node
    code: int
    message: str


@dataclass(frozen=True)
class Finding:
    """A named dimension that a call finds out: the value of a rank-0 int64, which needs only earlier ones."""

    name: str
    count: Node
    most: Size | None


@dataclass(frozen=True)
class Computation:
    """Outputs, and the next values of some variables, from inputs and the variables' present values."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    updates: tuple[tuple[Node, Node], ...] = ()
    checks: tuple[Check, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    found: tuple[Finding, ...] = ()

    @property
    def roots(self) -> list[Node]:
        """The values that a call must compute."""
        values, checks = (value for _, value in self.updates), (check.holds for check in self.checks)
        return [*self.outputs, *values, *checks, *(finding.count for finding in self.found)]

    def with_roots(self, roots: Sequence[Node]) -> Computation:
        """The computation with other nodes in the places of `roots`."""
        new = iter(roots)
        return replace(
            self,
            outputs=tuple(next(new) for _ in self.outputs),
            updates=tuple((variable, next(new)) for variable, _ in self.updates),
            checks=tuple(replace(check, holds=next(new)) for check in self.checks),
            found=tuple(replace(finding, count=next(new)) for finding in self.found),
        )

    def rewritten(self, rule: Callable[[Node], Node]) -> Computation:
        """The computation rebuilt from its leaves up."""
        return self.with_roots(walk.rewrite(self.roots, rule))


@dataclass(frozen=True)
class Options:
    """How to compile."""

    target: Target
    skipped: frozenset[str] = frozenset()  # names from passes.OPTIONAL
    volatile: frozenset[Node] = frozenset()  # variables not to freeze, though this computation does not write them
    threaded: bool = True  # whether the program may be given a pool
    verify: bool = False  # check the graph after each pass
    planned: tuple[tuple[str, int], ...] = ()  # sizes of named dimensions, to plan memory for in place of typical ones

    def estimate(self, size: Size) -> int:
        """The value of a size that memory is planned for."""
        return sizes.estimate(sizes.substitute(size, dict(self.planned)) if self.planned else size)
