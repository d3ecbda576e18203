"""The names by which users pick a model's inputs, dimensions and weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from basalt_compile.errors import ParameterError


def check_names(given: Iterable[str], allowed: Sequence[str], what: str) -> None:
    """Refuse a name that the model lacks, and list those that it has."""
    for name in given:
        if name not in allowed:
            listed = ", ".join(map(repr, allowed[:20])) + (", ..." if len(allowed) > 20 else "")
            raise ParameterError(f"the model has no {what} named {name!r}: it has {listed or 'none'}")
