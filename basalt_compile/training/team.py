"""The processes that fit one model together: the ranks of `data_parallel`, or else this one alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Team:
    """One process. `distributed.ranks.Ranks` has the same methods for several, all of which must call each."""

    rank, size = 0, 1

    def gathered(self, value: Any) -> list[Any]:
        """Each rank's value."""
        return [value]

    def from_first(self, action: Callable[[], Any]) -> Any:
        """Do something on the first rank, and give every rank its result or its error."""
        return action()


def team_of(step: Any) -> Team:
    """Those who take a step together."""
    return getattr(step, "_ranks", None) or Team()
