"""Which of a model's weights the option `trainable` asks for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array


def as_choice(trainable: Any) -> bool | list[str]:
    """The option as all, none, or a list of names."""
    if trainable is None or isinstance(trainable, bool | np.bool_):
        return bool(trainable)
    names = list(trainable) if isinstance(trainable, Iterable) and not isinstance(trainable, str) else [trainable]
    for name in names:
        if not isinstance(name, str):
            raise ParameterError(f"trainable takes True, False or the names of weights, not {type(name).__name__}")
    return names


def is_mask(array: Array) -> bool:
    """Whether floats hold what no learned weight does: an infinity, NaN, or the end of their range."""
    return not (np.abs(array) < dtypes.float_limits(array.dtype).max).all()
