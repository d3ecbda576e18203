"""Printing results as Markdown."""


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def duration(seconds):
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}" if seconds * scale < 999.5 else f"{seconds * scale:.0f} {unit}"


def ratio(theirs, ours):
    """Their time over Basalt's, with a loss marked as plainly as possible."""
    return f"{theirs / ours:.2f}×" + ("" if theirs >= ours else " **slower**")
