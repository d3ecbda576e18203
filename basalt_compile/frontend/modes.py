"""Whose `eval()` governs the part of a graph that is being built."""

from __future__ import annotations

import contextvars

from basalt_compile.ops.effects import Switch

# The switch of the innermost module whose `forward` is running, so that a plain `dropout(x, p)` there obeys it too.
current_switch: contextvars.ContextVar[Switch | None] = contextvars.ContextVar("switch", default=None)
