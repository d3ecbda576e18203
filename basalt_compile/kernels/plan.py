"""What a planner returns. A plan is a frozen value with every decision made, so equal plans are one kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from basalt_compile.graph.sizes import Size


class Helper(ABC):
    """A C function that kernels call. Its template sees its attributes."""

    @property
    @abstractmethod
    def template(self) -> str:
        """Its file in templates/kernels/, without the suffix."""

    @property
    @abstractmethod
    def name(self) -> str:
        """A name that no unequal helper has."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A kernel, decided. Its template only spells out the fields; those that are strings are expressions in C."""

    template: ClassVar[str]
    header: ClassVar[str] = "basalt_simd.h"  # what it needs of runtime_c/, beyond elementwise functions

    tasks: Size
    work: Size  # in operations on one element, of which a core does about 16 in a cycle
    flops: Size = 0
    helpers: tuple[Helper, ...] = ()


class Loop(NamedTuple):
    """A loop's variable and bounds."""

    variable: str
    start: str
    end: str


class Nest(NamedTuple):
    """Loops shared among tasks: a task works out `constants` from its number, and then runs `loops`."""

    tasks: Size
    constants: tuple[tuple[str, str], ...]
    loops: tuple[Loop, ...]


class Buffers(NamedTuple):
    """The element type of a standalone kernel, its result, and its operands."""

    type: str
    out: str
    operands: tuple[str, ...]
