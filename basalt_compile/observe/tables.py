"""Plain columns of text, which read the same in a terminal, a pipe and a log."""

from __future__ import annotations

from collections.abc import Sequence


def show(rows: Sequence[Sequence[object]]) -> None:
    """Print rows. A column that holds numbers is aligned to the right."""

    def text(cell: object) -> str:
        return f"{cell:,}" if isinstance(cell, int) else str(cell) if str(cell).isprintable() else repr(cell)

    columns = [
        (max(len(text(cell)) for cell in column), str.rjust if any(isinstance(c, int) for c in column) else str.ljust)
        for column in zip(*rows, strict=True)
    ]
    for row in rows:
        print("  ".join(pad(text(cell), width) for cell, (width, pad) in zip(row, columns, strict=True)).rstrip())
