"""Checking the tables, targets and options that estimators are given.

Where scikit-learn's conformance checks look for a phrase in a message, the message has that phrase.
"""

from __future__ import annotations

import functools
import math
import numbers
import sys
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph.dtypes import Array
from basalt_compile.native import context


class NotNumericError(ParameterError, TypeError):
    """Data holds something other than numbers."""


def _sklearn_class(name: str, otherwise: type[Any]) -> Any:
    """A program can catch scikit-learn's exceptions only if it has imported them, so they are not imported here."""
    return getattr(sys.modules.get("sklearn.exceptions"), name, otherwise)


def warn(kind: str, message: str) -> None:
    """Warn under the category that scikit-learn calls `kind`."""
    warnings.warn(message, _sklearn_class(kind, UserWarning), stacklevel=3)


@functools.cache
def _not_fitted_class(base: type[Exception]) -> type[Exception]:
    return type("NotFittedError", (ParameterError, base), {"__reduce__": lambda error: (not_fitted, error.args)})


def not_fitted(message: str) -> Exception:
    """A ParameterError that is also scikit-learn's NotFittedError."""
    return _not_fitted_class(_sklearn_class("NotFittedError", AttributeError))(message)


def column_names(table: Any) -> Array | None:
    """The names of a DataFrame's columns, if they are all strings."""
    names = list(getattr(table, "columns", ()))
    return np.array(names, object) if names and all(isinstance(name, str) for name in names) else None


def _is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or bool(np.any(value != value))


def _column(names: Array | None, index: int) -> str:
    return f"column {index if names is None else repr(names[index])}"


def as_numbers(data: Any, what: str) -> Array:
    """Data as contiguous float64, with NaN for whatever is missing."""
    if hasattr(data, "toarray"):
        raise NotNumericError(f"{what} is a sparse matrix, which is not supported: make it dense with .toarray()")
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"the rows of {what} differ in length") from error
    if array.dtype.kind == "c":
        raise ParameterError(f"Complex data not supported: {what} must hold real numbers")
    if array.dtype.kind in "biuf":
        result = np.asarray(array, np.float64, order="C")
    elif array.dtype.kind in "mM":
        raise NotNumericError(f"{what} holds dates or durations: convert them to numbers")
    else:
        result = np.empty(array.shape)
        for place, value in np.ndenumerate(array.astype(object)):
            try:
                result[place] = math.nan if _is_missing(value) else float(value)
            except (TypeError, ValueError) as error:
                where = f" in {_column(column_names(data), place[1])}" if len(place) == 2 else ""
                raise NotNumericError(f"{what} must hold numbers, but has {value!r}{where} ({error})") from error
    return np.where(np.ma.getmaskarray(data), np.nan, result) if isinstance(data, np.ma.MaskedArray) else result


def as_features(table: Any, model: str, *, allow_nan: bool, fitting: bool = False) -> Array:
    """A table of features, with a row for each sample."""
    x = as_numbers(table, "X")
    if x.ndim != 2:
        raise ShapeError(
            f"X must have a row for each sample and a column for each feature, but its shape is {x.shape}. "
            "Reshape your data with X.reshape(1, -1) for one sample, or X.reshape(-1, 1) for one feature"
        )
    if fitting and not x.size:
        empty = "feature(s)" if len(x) else "sample(s)"
        raise ShapeError(f"X has 0 {empty} (shape={x.shape}) while a minimum of 1 is required by {model}")
    if (bad := np.isinf(x) if allow_nan else ~np.isfinite(x)).any():
        row, column = np.argwhere(bad)[0]
        where = f"in row {row}, {_column(column_names(table), column)}"
        if np.isnan(x[row, column]):
            raise ParameterError(f"X has NaN {where}, which {model} cannot take: impute it, or use a random forest")
        raise ParameterError(f"X has infinity {where}, which {model} cannot take")
    return x


def _given_targets(y: Any, rows: int, model: str, *, several: bool) -> Array:
    if y is None:
        raise ParameterError(f"{model} needs targets: it requires y to be passed, but the target y is None")
    if hasattr(y, "toarray") or np.ma.is_masked(y):
        y = as_numbers(y, "y")
    # NumPy would turn the NaN in a list of strings into the label 'nan'.
    mixed = isinstance(y, list | tuple) and any(isinstance(label, str) for label in y)
    targets = np.asarray(y, object if mixed else None)
    if targets.ndim == 2 and targets.shape[1] == 1 and not several:
        warn("DataConversionWarning", "A column-vector y was passed when a 1d array was expected: use y.ravel()")
        targets = targets[:, 0]
    if targets.ndim not in ((1, 2) if several else (1,)) or len(targets) != rows or (rows and not targets.size):
        raise ShapeError(f"y must have a target for each of the {rows} rows of X, but its shape is {targets.shape}")
    return targets


def _refuse_missing(missing: Array) -> None:
    if missing.any():
        row = np.argwhere(missing)[0][0]
        raise ParameterError(f"y has a missing target (NaN, None or infinity) in row {row}: drop the rows without one")


def as_values(y: Any, rows: int, model: str, *, several: bool = False) -> Array:
    """A regressor's targets. With `several`, a row may have more than one."""
    values = as_numbers(_given_targets(y, rows, model, several=several), "y")
    _refuse_missing(~np.isfinite(values))
    return values


def as_labels(y: Any, rows: int, model: str) -> Array:
    """A classifier's targets: whole numbers, booleans or strings."""
    labels = _given_targets(y, rows, model, several=False)
    if labels.dtype == object:
        _refuse_missing(np.array([_is_missing(label) for label in labels], bool))
        if all(isinstance(label, numbers.Real | np.bool_) for label in labels):
            labels = np.array(labels.tolist())
        elif not all(isinstance(label, str) for label in labels):
            raise ParameterError("Unknown label type: the labels in y must be all strings or all numbers")
    if labels.dtype.kind in "fc":
        _refuse_missing(~np.isfinite(as_numbers(labels, "y")))
        if (labels != np.round(labels)).any():
            raise ParameterError(f"Unknown label type: y is continuous, but {model} needs classes. Use a regressor")
    if labels.dtype.kind not in "biufOU":
        raise ParameterError(f"Unknown label type: the labels in y must be strings or numbers, not {labels.dtype}")
    return labels


def as_weights(sample_weight: Any, rows: int) -> Array:
    """A weight for each row; 1 by default."""
    weights = as_numbers(1 if sample_weight is None else sample_weight, "sample_weight")
    if weights.shape not in ((), (rows,)):
        raise ShapeError(f"sample_weight must have a number for each of {rows} rows, but its shape is {weights.shape}")
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise ParameterError("sample weights must be finite and not negative, and must not all be zero")
    return np.full(rows, weights)


def class_weights(class_weight: Any, classes: Array, codes: Array, weights: Array) -> Array:
    """A weight for each class, from None, 'balanced' or a dict."""
    if class_weight is None:
        return np.ones(len(classes))
    if not isinstance(class_weight, Mapping):
        one_of(class_weight, "class_weight, unless it is a dict,", ("balanced", None))
        totals = np.bincount(codes, weights, len(classes))
        return totals.sum() / len(classes) / np.where(totals > 0, totals, np.inf)
    labels = classes.tolist()
    if (unknown := set(class_weight) - set(labels)) and set(labels) - set(class_weight):
        raise ParameterError(f"class_weight has {unknown.pop()!r}, which is not one of the classes {labels}")
    return np.array([at_least(class_weight.get(label, 1), "a class's weight", 0) for label in labels])


def at_least(value: Any, name: str, lowest: float, *, strictly: bool = False) -> float:
    """An option that is a finite number."""
    if not isinstance(value, numbers.Real) or not lowest <= float(value) < math.inf or (strictly and value == lowest):
        raise ParameterError(
            f"{name} must be a number {'above' if strictly else 'of at least'} {lowest}, not {value!r}"
        )
    return float(value)


def count(value: Any, name: str) -> int:
    """An option that is a whole number from 1 up."""
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1:
        raise ParameterError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)


def one_of(value: Any, name: str, choices: Collection[Any]) -> Any:
    """An option that is one of a few."""
    if not isinstance(value, str | bool | np.bool_ | None) or value not in choices:
        raise ParameterError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def flag(value: Any, name: str) -> bool:
    """An option that is true or false."""
    return bool(one_of(value, name, (True, False)))


def generator(random_state: Any) -> np.random.Generator:
    """The generator for a `random_state`. None takes the context's next seed."""
    if random_state is None:
        return context.current().generator()
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise ParameterError(f"random_state must be None, a seed or a generator, not {random_state!r}") from error
