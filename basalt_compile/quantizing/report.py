"""What quantising did to each layer."""

from __future__ import annotations

from dataclasses import dataclass

from basalt_compile.observe.tables import table


@dataclass(frozen=True)
class Row:
    """One weight, and the layers that read it. An error is the norm of a change, as a share of the value's norm."""

    name: str
    kind: str
    format: str
    bytes_before: int
    bytes: int
    weight_error: float
    input_error: float | None  # of an input with a fixed scale
    note: str


@dataclass(frozen=True)
class Report:
    """A row for each weight, and the size of all the graph's constants and parameters. It prints as a table."""

    rows: tuple[Row, ...]
    bytes_before: int
    bytes: int

    def __repr__(self) -> str:
        lines: list[tuple[object, ...]] = [
            ("layer", "kind", "format", "bytes before", "bytes", "weight error", "input error", "")
        ]
        for row in self.rows:
            errors = f"{row.weight_error:.2%}", "" if row.input_error is None else f"{row.input_error:.2%}"
            lines.append((row.name, row.kind, row.format, row.bytes_before, row.bytes, *errors, row.note))
        lines.append(("whole model", "", "", self.bytes_before, self.bytes, "", "", ""))
        return table(lines, right=range(3, 7))
