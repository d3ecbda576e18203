"""A fitted estimator as JSON and arrays, for `save` and `load`. Restoring one runs no code from the file.

The description has the estimator's `algorithm`, its `options` and its `fitted` attributes. A value is a JSON scalar or
list, or an object with one key that says what it is: `array`, `labels`, `tuple`, `dict` or `float`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from basalt_compile.errors import BasaltError, ParameterError, UnsupportedError
from basalt_compile.frontend.graph import Graph
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml.algorithms import ESTIMATORS, Algorithm
from basalt_compile.ml.base import Estimator, is_fitted_name


def _encode(value: Any, name: str, arrays: dict[str, Array]) -> Any:
    match value:
        case np.ndarray() if value.dtype.kind in "biuf":
            arrays[name] = np.asarray(value, order="C")
            return {"array": name}
        case np.ndarray() if value.ndim == 1 and all(isinstance(item, str) for item in value):
            return {"labels": ["object" if value.dtype == object else "str", value.tolist()]}
        case np.generic():
            return _encode(value.item(), name, arrays)
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | str() | int() | float():
            return value
        case list() | tuple():
            items = [_encode(item, f"{name}.{index}", arrays) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        case dict():
            return {"dict": _encode([list(pair) for pair in value.items()], name, arrays)}
    raise UnsupportedError(f"{name} is a {type(value).__name__}, which cannot be saved: set it to a plain value")


def _decode(value: Any, arrays: Mapping[str, Array]) -> Any:
    match value:
        case {"array": name}:
            return np.array(arrays[name])
        case {"labels": [kind, items]}:
            return np.array([str(item) for item in items], object if kind == "object" else str)
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(_decode(items, arrays))
        case {"dict": pairs}:
            return dict(_decode(pairs, arrays))
        case list():
            return [_decode(item, arrays) for item in value]
        case dict():
            raise ValueError(f"unknown value {value}")
    return value


def describe(estimator: Estimator) -> tuple[dict[str, Any], dict[str, Array], dict[str, Graph]]:
    """What to store. There are no graphs among it, since they follow from the attributes."""
    algorithm = next((name for name, kind in ESTIMATORS.items() if kind is type(estimator)), None)
    if algorithm is None:
        raise UnsupportedError(f"{type(estimator).__name__} is not one of Basalt's estimators: save its to_graph()")
    estimator._check_fitted()
    arrays: dict[str, Array] = {}
    names = sorted(option.name for option in dataclasses.fields(estimator))
    options = {name: _encode(getattr(estimator, name), name, arrays) for name in names}
    fitted = {name: _encode(value, name, arrays) for name, value in vars(estimator).items() if is_fitted_name(name)}
    return {"algorithm": algorithm.value, "options": options, "fitted": fitted}, arrays, {}


def restore(description: Mapping[str, Any], arrays: Mapping[str, Array], graphs: Mapping[str, Graph]) -> Estimator:
    """The estimator that `describe` described. Building its graph checks that the attributes fit together."""
    try:
        options = {name: _decode(value, arrays) for name, value in description["options"].items()}
        estimator = ESTIMATORS[Algorithm(description["algorithm"])](**options)
        for name, value in description["fitted"].items():
            if not is_fitted_name(name):
                raise ValueError(f"{name!r} is not a fitted attribute")
            setattr(estimator, name, _decode(value, arrays))
        estimator.to_graph("predict" if hasattr(estimator, "predict") else "transform")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = error if isinstance(error, BasaltError) else repr(error)
        raise ParameterError(f"the saved estimator is damaged: {cause}") from error
    return estimator
