"""The checks on the settings of optimizers and schedules."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

from basalt_compile.errors import ParameterError
from basalt_compile.graph.shapes import as_integer

OF_ALL_GROUPS = ("max_grad_norm", "accumulation_steps")
KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")  # PyTorch's, which change no result


def within(value: Any, what: str, low: float = 0, high: float = math.inf, *, open_below: bool = False) -> float:
    """`value`, if it is a number from `low` up to, but not including, `high`."""
    if not isinstance(value, numbers.Real) or not low <= float(value) < high or (open_below and value == low):
        upper = "finite" if high == math.inf else f"below {high}"
        raise ParameterError(f"{what} must be {'above' if open_below else 'at least'} {low} and {upper}, not {value!r}")
    return float(value)


def fraction(value: Any, what: str, *, open_below: bool = False) -> float:
    """`value`, if it is a number from 0 to 1."""
    if within(value, what, open_below=open_below) > 1:
        raise ParameterError(f"{what} must be at most 1, not {value!r}")
    return float(value)


def count(value: Any, what: str, low: int = 1) -> int:
    """`value`, if it is a whole number of at least `low`."""
    if as_integer(value, what) < low:
        raise ParameterError(f"{what} must be at least {low}, not {value}")
    return int(value)


def one_of(value: Any, what: str, *choices: Any) -> Any:
    """`value`, if it is among these."""
    if value not in choices:
        raise ParameterError(f"{what} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def _numbers(value: Any, what: str, length: int, low: float, high: float) -> tuple[float, ...]:
    if not isinstance(value, tuple | list) or len(value) != length:
        raise ParameterError(f"{what} must be {length} numbers, not {value!r}")
    return tuple(within(item, f"{what}[{index}]", low, high) for index, item in enumerate(value))


def _flag(value: Any, what: str) -> bool:
    return bool(one_of(value, what, True, False))


CHECKS: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys(("lr", "momentum", "weight_decay", "eps"), within),
    **dict.fromkeys(("dampening", "alpha"), fraction),
    **dict.fromkeys(("nesterov", "amsgrad", "centered", "maximize"), _flag),
    "betas": lambda value, what: _numbers(value, what, 2, 0, 1),
    "ns_coefficients": lambda value, what: _numbers(value, what, 3, -1e6, 1e6),
    "ns_steps": lambda value, what: int(within(as_integer(value, what), what, high=100)),
    "adjust_lr_fn": lambda value, what: one_of(value, what, None, "original", "match_rms_adamw"),
}


def check_note(name: Any, settings: Collection[str]) -> None:
    """A group may hold anything beside its settings, such as a name; but not what was meant to have an effect."""
    if name in OF_ALL_GROUPS:
        raise ParameterError(f"{name} is for all groups together: give it to the optimizer")
    near = difflib.get_close_matches({"learning_rate": "lr"}.get(name, str(name)), settings, 1, 0.75)
    if (near and name not in ("max_momentum", "base_momentum")) or name in CHECKS:  # PyTorch's OneCycleLR notes those
        advice = f"write {near[0]!r}" if near else f"it has {', '.join(settings)}"
        raise ParameterError(f"this optimizer has no setting {name!r}: {advice}")
