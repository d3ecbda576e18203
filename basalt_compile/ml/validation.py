"""Checking the tables, targets and options that estimators are given.

Predicting must work without scikit-learn, so features are checked here, with the phrases that its conformance checks
look for. The rest serves fitting, and leaves to scikit-learn what it checks well.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from basalt_compile.errors import BasaltError, ParameterError, ShapeError, import_extra
from basalt_compile.frontend.columns import as_array, as_numbers, is_missing, labels_of
from basalt_compile.graph.dtypes import Array
from basalt_compile.native import context


def from_utils(name: str) -> Any:
    """A function of `sklearn.utils`, or of a module in it."""
    module, _, function = f"sklearn.utils.{name}".rpartition(".")
    return getattr(import_extra(module, "sklearn"), function)


@contextlib.contextmanager
def as_parameter_errors() -> Iterator[None]:
    """Report what scikit-learn refuses as Basalt's error."""
    try:
        yield
    except BasaltError:
        raise
    except ValueError as error:
        raise ParameterError(str(error)) from error


def warn_unconverged(message: str) -> None:
    """Warn as scikit-learn does of a fit that is unfinished."""
    warnings.warn(message, import_extra("sklearn.exceptions", "sklearn").ConvergenceWarning, stacklevel=3)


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
        where = f"in row {row}, column {(labels_of(table) or range(x.shape[1]))[column]!r}"
        if np.isnan(x[row, column]):
            raise ParameterError(f"X has NaN {where}, which {model} cannot take: impute it, or use a random forest")
        raise ParameterError(f"X has infinity {where}, which {model} cannot take")
    return x


def _given_targets(y: Any, rows: int, model: str, *, several: bool) -> Array:
    if y is None:
        raise ParameterError(f"{model} needs targets: it requires y to be passed, but the target y is None")
    targets = as_numbers(y, "y") if np.ma.is_masked(y) else as_array(y, "y")
    targets = targets if several else from_utils("column_or_1d")(targets, warn=True)
    if targets.ndim not in (1, 2) or len(targets) != rows or not targets.size:
        raise ShapeError(f"y must have a target for each of the {rows} rows of X, but its shape is {targets.shape}")
    gaps = np.vectorize(is_missing)(targets) if targets.dtype == object else ~np.isfinite(as_numbers(targets, "y"))
    if gaps.any():
        row = np.argwhere(gaps)[0][0]
        raise ParameterError(f"y has a missing target (NaN, None or infinity) in row {row}: drop the rows without one")
    return targets


def as_values(y: Any, rows: int, model: str, *, several: bool = False) -> Array:
    """A regressor's targets. With `several`, a row may have more than one."""
    return from_utils("check_array")(_given_targets(y, rows, model, several=several), dtype=float, ensure_2d=False)


def as_labels(y: Any, rows: int, model: str) -> Array:
    """A classifier's targets: whole numbers, booleans or strings."""
    labels = _given_targets(y, rows, model, several=False)
    if labels.dtype == object and all(isinstance(label, numbers.Real | np.bool_) for label in labels):
        labels = np.array(labels.tolist())
    elif labels.dtype == object and not all(isinstance(label, str) for label in labels):
        raise ParameterError("Unknown label type: the labels in y must be all strings or all numbers")
    from_utils("multiclass.check_classification_targets")(labels)
    return labels


def as_weights(sample_weight: Any, x: Array) -> Array:
    """A weight for each row; 1 by default."""
    return from_utils("validation._check_sample_weight")(sample_weight, x, dtype=np.float64, ensure_non_negative=True)


def class_weights(class_weight: Any, classes: Array, codes: Array, weights: Array) -> Array:
    """A weight for each class, from None, 'balanced' or a dict. A class whose rows weigh nothing has none."""
    with np.errstate(divide="ignore"):
        found = from_utils("compute_class_weight")(
            class_weight, classes=classes, y=classes[codes], sample_weight=weights
        )
    return np.array([at_least(each, "a class's weight", 0) for each in np.where(np.bincount(codes, weights), found, 0)])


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
