"""Plain columns of text, which read the same in a terminal, a pipe and a log."""

from __future__ import annotations

from collections.abc import Container, Sequence


def _text(cell: object) -> str:
    return f"{cell:,}" if isinstance(cell, int) else str(cell) if str(cell).isprintable() else repr(cell)


def table(rows: Sequence[Sequence[object]], right: Container[int] = ()) -> str:
    """A line for each row. The columns whose positions are in `right` are aligned to the right."""
    texts = [[_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    padded = (
        [(cell.rjust if index in right else cell.ljust)(widths[index]) for index, cell in enumerate(row)]
        for row in texts
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)
