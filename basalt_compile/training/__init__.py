"""The training loop."""

from basalt_compile.training.history import History
from basalt_compile.training.loop import fit

__all__ = ["History", "fit"]
