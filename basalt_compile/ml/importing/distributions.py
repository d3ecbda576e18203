"""scikit-learn's transformers that reshape the distribution of each feature: bins, powers and quantiles."""

from __future__ import annotations

import math
import statistics
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.ml import predictions
from basalt_compile.ml.importing import lookups
from basalt_compile.ml.importing.registry import transform, transforms
from basalt_compile.ml.importing.table import Table, columns, floating, has, kind_of, rounded
from basalt_compile.ml.predictions import fitted
from basalt_compile.ops.given import Kind

EPSILON = float(np.finfo(np.float64).eps)
MARGIN = 1e-7  # QuantileTransformer's: a value this near an end is at the end, and a share stays this far from 0 and 1


def _not_infinite(x: Tensor, model: Any) -> Tensor:
    message = f"the features have infinity, which {type(model).__name__} cannot take"
    return predictions.guard(x, ~fn.any(fn.isinf(x)), message)


@transforms("KBinsDiscretizer")
def _bins(model: Any, table: Table) -> Table:
    kind = fn.where(has(floating(table.kind), Kind.FLOAT32), kind_of("float32"), kind_of("float64"))
    kind = kind if model.dtype is None else kind_of(model.dtype)
    x = predictions.finite(rounded(table.real, kind), model)
    bins = lookups.rank(x, [edges[1:-1] for edges in model.bin_edges_]).astype("float64")
    if model.encode != "ordinal":
        spread = columns(bins, np.repeat(np.arange(len(model.n_bins_)), model.n_bins_))
        bins = (spread == fitted(np.concatenate([np.arange(n) for n in model.n_bins_]), "bins")).astype("float64")
    return replace(table.holding(bins, kind), sparse=model.encode == "onehot")


def _powered(logarithms: Tensor, powers: Tensor) -> Tensor:
    """(xᵖ - 1) / p, which tends to log x as p goes to 0."""
    return fn.where(fn.abs(powers) < EPSILON, logarithms, fn.expm1(powers * logarithms) / powers)


@transforms("PowerTransformer")
def _power(model: Any, table: Table) -> Table:
    x, powers = _not_infinite(table.real, model), fitted(model.lambdas_, "powers")
    if model.method == "box-cox":
        x = predictions.guard(x, ~fn.any(x <= 0), "the Box-Cox transformation takes only positive numbers")
        table = table.computed(_powered(fn.log(x), powers))
    else:
        size = _powered(rounded(fn.log1p(fn.abs(x)), table.kind), fn.where(x >= 0, powers, 2 - powers))
        table = table.computed(fn.where(x >= 0, size, -size))
    return transform(model._scaler, table) if model.standardize else table


def _normal_quantile(shares: Tensor) -> Tensor:
    """√2 erf⁻¹(2p - 1): Winitzki's approximation, which is within 0.2%, and then three steps of Halley's method."""
    wanted, a = 2 * shares - 1, 0.147
    logarithm = fn.log1p(-wanted * wanted)
    middle = 2 / (math.pi * a) + logarithm / 2
    root = fn.sign(wanted) * fn.sqrt(fn.maximum(fn.sqrt(middle * middle - logarithm / a) - middle, 0))
    for _ in range(3):
        step = (fn.erf(root) - wanted) * fn.exp(root * root) * (math.sqrt(math.pi) / 2)
        root = root - step / (1 + root * step)
    return root * math.sqrt(2)


@transforms("QuantileTransformer")
def _quantiles(model: Any, table: Table) -> Table:
    if table.sparse:
        raise UnsupportedError(
            "a QuantileTransformer of a sparse matrix cannot be imported: make the step before dense"
        )
    x, knots, references = _not_infinite(table.real, model), model.quantiles_.T, model.references_
    # Where quantiles repeat, a value takes the middle of their shares.
    upward = lookups.interpolate(x, list(knots), [references] * len(knots))
    downward = lookups.interpolate(-x, list(-knots[:, ::-1]), [-references[::-1]] * len(knots))
    shares = rounded(0.5 * (upward - downward), table.kind)
    lowest, highest = fitted(knots[:, 0], "lowest"), fitted(knots[:, -1], "highest")
    if model.output_distribution == "uniform":
        return table.computed(fn.where(x == lowest, 0, fn.where(x == highest, 1, shares)))
    margin, least = table.number(MARGIN), MARGIN - EPSILON
    at_start = (rounded(x - margin, table.kind) < lowest) | (shares < least)
    at_end = (rounded(x + margin, table.kind) > highest) | (shares > 1 - least)
    first, last = map(statistics.NormalDist().inv_cdf, (least, 1 - least))
    return table.computed(fn.where(at_start, first, fn.where(at_end, last, _normal_quantile(shares))))
