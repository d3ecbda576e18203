"""What the steps of an imported model turn out to want of each column of its input."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from basalt_compile.errors import UnsupportedError
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph import dtypes
from basalt_compile.ops import schemas
from basalt_compile.ops.schemas import Category, Column, Schema


@dataclass
class Usage:
    """The uses of one column so far."""

    coded: bool = False
    uses: set[str] = field(default_factory=set)
    codes: dict[Category, int] = field(default_factory=dict)
    listed: dict[Category, None] = field(default_factory=dict)  # by encoders, in their order
    closed: bool = False

    def code(self, category: Category) -> int:
        """The code of a category, which is given one if it is new."""
        self.coded = True
        return self.codes.setdefault(category, len(self.codes))

    def expect(self, categories: Iterable[Category], *, closed: bool) -> None:
        """Note the categories that a step knows, and whether it refuses others."""
        self.listed |= dict.fromkeys(categories)
        self.closed |= closed

    def settled(self) -> Usage:
        """A fresh start, with what is known now: whether there are codes, and those of the encoders first."""
        ordered = (self.listed | self.codes) if self.coded else {}
        return Usage(self.coded, codes={category: code for code, category in enumerate(ordered)})

    @property
    def is_settled(self) -> bool:
        """Whether starting afresh would change nothing."""
        return not self.coded or (schemas.NUMBER not in self.uses and self.codes == self.settled().codes)

    @property
    def column(self) -> Column:
        """What a caller must know."""
        if self.coded:
            return Column(schemas.CODE, tuple(self.codes), self.closed)
        use = next((use for use in schemas.USES if use in self.uses), schemas.NOTHING)
        return Column(use, tuple(self.listed), self.closed)


@dataclass(frozen=True, eq=False)
class Source:
    """A graph's input, while the model is converted."""

    x: Tensor
    names: tuple[str, ...] | None
    usages: Sequence[Usage]
    example: Any  # a DataFrame like that of the fit, if the caller gave one

    def schema(self) -> Schema:
        """The columns, once every step is converted."""
        schema = Schema(self.names, tuple(usage.column for usage in self.usages))
        dtype = self.x.dtype
        most = 2 ** (dtypes.float_limits(dtype).nmant + 1) if dtypes.is_float(dtype) else dtypes.extremes(dtype)[1]
        for index, usage in enumerate(self.usages):
            if usage.coded and schemas.NUMBER in usage.uses:
                raise UnsupportedError(
                    f"{schema.title(index)} is a category to one step and a number to another: give each a copy of it"
                )
            if len(usage.codes) > most:
                raise UnsupportedError(f"{schema.title(index)} has more categories than {dtype} can number")
        return schema
