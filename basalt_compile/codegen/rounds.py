"""Adding up a very deep product's short passes in rounds, since one long sum of them would cost precision."""

from __future__ import annotations

from dataclasses import dataclass

from basalt_compile.codegen.tiling import round_up
from basalt_compile.graph import sizes
from basalt_compile.graph.sizes import Size
from basalt_compile.passes.contractions import STREAMED_PASSES


@dataclass(frozen=True)
class Rounds:
    """The rounds' totals lie after a task's sums, so a task may have to take `fewer` rows than it does as `usual`."""

    steps: int  # in one round
    needed: Size  # 1 or 0
    usual: int
    fewer: int

    @property
    def block(self) -> Size:
        """The rows that one task takes."""
        return self.usual + self.needed * (self.fewer - self.usual)

    @property
    def kept(self) -> int:
        """The rows of sums and totals that a task has room for."""
        return self.usual if self.needed == 0 else max(self.usual, 2 * self.fewer)

    def blocks(self, rows: Size) -> Size:
        """The tasks for so many rows."""
        tasks = sizes.ceil_divide(rows, self.usual)
        return tasks + self.needed * (sizes.ceil_divide(rows, self.fewer) - tasks)


def choose_rounds(depth: Size, steps: int, block: int, room: int, unit: int) -> Rounds:
    """Rounds for passes of so many `steps`, where a task would take `block` rows and the stack holds `room`."""
    most, half_room = steps * STREAMED_PASSES, max(room // unit // 2, 1) * unit
    parts = -(-block // half_room)
    return Rounds(most, sizes.reaches(depth, most + 1), block, min(round_up(-(-block // parts), unit), block))
