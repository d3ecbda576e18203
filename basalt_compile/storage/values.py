"""Python's plain values as JSON, with their types kept: what the `state_dict` of a scheduler holds."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.storage.nodes import numbered


def encoded(value: Any) -> tuple[str, list[Array]]:
    """The text, and the arrays that it refers to."""
    arrays: list[Array] = []

    def tagged(x: Any) -> Any:
        if isinstance(x, np.ndarray | np.generic) and x.dtype in dtypes.SUPPORTED.values():
            arrays.append(np.asarray(x))
            return {"array" if isinstance(x, np.ndarray) else "scalar": len(arrays) - 1}
        if isinstance(x, int | float | str | None):
            return x
        if isinstance(x, list | tuple):
            return [*map(tagged, x)] if isinstance(x, list) else {"tuple": [*map(tagged, x)]}
        if isinstance(x, Mapping):
            return {"dict": [[tagged(key), tagged(item)] for key, item in x.items()]}
        raise UnsupportedError(f"only numbers, strings, arrays, lists and dicts can be saved, not {type(x).__name__}")

    return json.dumps(tagged(value)), arrays


def decoded(text: str, arrays: list[Array]) -> Any:
    """What `encoded` was given. A text that it did not write may raise a ValueError or a TypeError."""

    def untagged(x: dict[str, Any]) -> Any:
        match x:
            case {"array": number}:
                return numbered(arrays, number)
            case {"scalar": number}:
                return numbered(arrays, number)[()]
            case {"tuple": items}:
                return tuple(items)
            case {"dict": pairs}:
                return dict(pairs)
        raise ValueError("a value has an unknown tag")

    return json.loads(text, object_hook=untagged)
