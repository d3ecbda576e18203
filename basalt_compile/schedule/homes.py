"""Where a value's elements are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.schedule.chains import Window
from basalt_compile.schedule.memory import Temporary


@dataclass(frozen=True)
class External:
    """Memory outside the workspace: an entry of a call's `arrays` (its inputs, then its outputs), or a stored leaf."""

    table: Literal["arrays", "stored"]
    key: int | Node


@dataclass(frozen=True)
class Within:
    """What a loop's step sees of memory around the loop: `start` bytes in, and `stride` further at each step."""

    base: Home
    start: Size = 0
    stride: Size = 0
    depth: int = 0  # how many loops are around the one whose steps count
    alternates: bool = False  # it goes back to `start` at every second step


@dataclass(frozen=True)
class Slotted:
    """A tensor that never leaves its chain: `base` has slots of `slot_bytes`, and each holds a window on it."""

    base: Temporary
    slot_bytes: Size
    window: Window


Home: TypeAlias = External | Temporary | Within | Slotted
