"""A model's results as a table, with labels in place of the indices of classes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from basalt_compile.errors import ShapeError, import_extra
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.ops.schemas import Meaning


def _columns(name: str, values: Array, meaning: Meaning | None, *, alone: bool) -> dict[str, Array]:
    values = values.astype(np.float32) if values.dtype in (dtypes.BFLOAT16, dtypes.FLOAT16) else values
    if meaning and meaning.is_index:
        values = np.array(meaning.classes, object)[values]
    name = meaning.method if meaning and alone else name
    if values.ndim == 1:
        return {name: values}
    if meaning and meaning.classes:
        titles = [str(label) if alone else f"{name}_{label}" for label in meaning.classes]
    else:
        titles = [f"{name}_{index}" for index in range(values.shape[1])] if values.shape[1] > 1 else [name]
    return dict(zip(titles, values.T, strict=True))


def is_table(results: Mapping[str, Array]) -> bool:
    """Whether each result has a number or a vector for each of the same rows."""
    return all(y.ndim in (1, 2) and y.shape[1:] != (0,) for y in results.values()) and (
        len({len(y) for y in results.values()}) == 1
    )


def write(
    file: BinaryIO, results: Mapping[str, Array], meanings: Mapping[str, Meaning | None], *, parquet: bool
) -> None:
    """Write results side by side, as Parquet or as CSV in UTF-8."""
    if not is_table(results):
        shapes = {name: y.shape for name, y in results.items()}
        raise ShapeError(f"the results are not the rows of one table, as their shapes are {shapes}: write an .npz")
    pandas = import_extra("pandas", "tables")
    parts = [
        pandas.DataFrame(_columns(name, y, meanings[name], alone=len(results) == 1)) for name, y in results.items()
    ]
    table: Any = pandas.concat(parts, axis=1)
    if parquet:
        import_extra("pyarrow", "tables")
        table.to_parquet(file, index=False)
    else:
        file.write(table.to_csv(index=False, lineterminator="\n", na_rep="NaN").encode())
