"""What passes between the steps of a pipeline: numbers, and the dtype that the library would hold them in.

That dtype follows from the caller's, so it is a value of the graph, which the compiler folds. The numbers themselves
are float64. A sum, product, quotient or root that is done in float64 and then rounded has the bits that it would have
in a narrower float, so one graph serves every dtype.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from basalt_compile.errors import import_extra
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend import leaves
from basalt_compile.frontend.tensor import Tensor, lift
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml.importing.source import Source, Usage
from basalt_compile.ops import given, schemas
from basalt_compile.ops.given import Kind

_given_kind = lift(given.given_kind)


def columns(x: Tensor, indices: Array) -> Tensor:
    """Some columns, in the given order."""
    if len(indices) and indices[0] >= 0 and (np.diff(indices) == 1).all():
        return x[:, int(indices[0]) : int(indices[-1]) + 1]
    return fn.take(x, leaves.constant(indices, "int64"), 1)


def kind_of(dtype: Any) -> Tensor:
    """The kind of a dtype that is known already."""
    return leaves.constant(int(given.kind_of(np.dtype(dtype))), "int32")


def has(kind: Tensor, wanted: Kind) -> Tensor:
    """Whether any of some kinds is among those of a table."""
    return fn.not_equal(kind & int(wanted), 0)


def floating(kind: Tensor) -> Tensor:
    """The float in which scikit-learn works on such columns: NumPy's promotion, and float64 for integers alone."""
    narrow = fn.where(has(kind, Kind.FLOAT32 | Kind.SHORT), kind_of("float32"), kind_of("float16"))
    return fn.where(has(kind, Kind.FLOAT64 | Kind.LONG) | ~has(kind, given.FLOATS), kind_of("float64"), narrow)


def rounded(values: Tensor, kind: Tensor) -> Tensor:
    """Float64 values, rounded to the float of such columns."""
    single, half = (values.astype(dtype).astype("float64") for dtype in ("float32", "float16"))
    kind = floating(kind)
    return fn.where(has(kind, Kind.FLOAT32), single, fn.where(has(kind, Kind.FLOAT16), half, values))


@dataclass(frozen=True, eq=False)
class Table:
    """Rows of features. Until a step computes with them, `values` has the input's dtype."""

    values: Tensor
    source: Source
    kinds: Sequence[Tensor | int]  # for each column its `Kind`, or the column of the input whose kind it has
    origins: Sequence[Usage | None]  # for each column, that of the input whose numbers or codes it still holds
    sparse: bool = False
    stores_zeros: bool = False  # the sparse matrix may have entries that are zero

    @property
    def stored(self) -> Tensor:
        """The values as float64, for a step that takes codes as well as numbers."""
        return self.values.astype("float64")

    @property
    def real(self) -> Tensor:
        """The values as float64, for a step that computes with them."""
        for usage in filter(None, self.origins):
            usage.uses.add(schemas.NUMBER)
        return self.stored

    @property
    def result(self) -> Tensor:
        """The values as the output of a graph, in which a category stays its code."""
        for usage in filter(None, self.origins):
            usage.uses.add(schemas.CODE if usage.coded else schemas.NUMBER)
        return self.stored

    @functools.cached_property
    def kind(self) -> Tensor:
        """The union of the columns' kinds."""
        unchanged = tuple(kind for kind in self.kinds if isinstance(kind, int))
        kinds = list({id(kind): kind for kind in self.kinds if isinstance(kind, Tensor)}.values())
        if unchanged or not kinds:
            kinds.append(_given_kind(self.source.x, unchanged))
        return functools.reduce(operator.or_, kinds)

    @property
    def column_kinds(self) -> Tensor:
        """A vector with the kind of each column."""
        x = self.source.x
        return fn.stack([_given_kind(x, (kind,)) if isinstance(kind, int) else kind for kind in self.kinds])

    def select(self, indices: Array) -> Table:
        """Some columns, in the given order."""
        kinds, origins = [self.kinds[index] for index in indices], [self.origins[index] for index in indices]
        return replace(self, values=columns(self.values, indices), kinds=kinds, origins=origins)

    def holding(self, values: Tensor, kind: Tensor) -> Table:
        """A step's result: an array of one dtype."""
        width = values.shape[1]
        assert isinstance(width, int)
        return replace(self, values=values, kinds=[kind & int(given.NUMBERS)] * width, origins=[None] * width)

    def as_array(self, kind: Tensor) -> Table:
        """The same values, in an array of one dtype."""
        return replace(self.holding(self.values, kind), origins=self.origins)

    def computed(self, values: Tensor) -> Table:
        """The result of one operation in this table's float."""
        return self.holding(rounded(values, self.kind), floating(self.kind))

    def mapped(self, values: Tensor, promoted: Callable[[Tensor], Tensor]) -> Table:
        """The result of one of NumPy's functions, which treats each column of a DataFrame in its own dtype."""
        whole, apart = (rounded(values, promoted(kind)) for kind in (self.kind, self.column_kinds))
        return self.holding(fn.where(has(self.kind, Kind.FRAME), apart, whole), floating(promoted(self.kind)))

    def with_number(self, number: Any) -> Table:
        """The table in the dtype in which it meets a number. Python's numbers adopt the table's dtype."""
        return self.as_array(self.kind | kind_of(number.dtype)) if isinstance(number, np.generic) else self

    def number(self, number: Any) -> Tensor:
        """A number as it is when it meets the table."""
        return rounded(leaves.constant(float(number), "float64"), self.with_number(number).kind)

    def merged(self, model: Any) -> Table:
        """The table as a step hands it on: the columns of a DataFrame keep their dtypes, and an array has one."""
        default = import_extra("sklearn", "sklearn").get_config()["transform_output"]
        output = getattr(model, "_sklearn_output_config", {}).get("transform", default)
        return self.as_array(self.kind) if output == "default" else self
