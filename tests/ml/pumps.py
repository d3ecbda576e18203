"""A made-up table with text, gaps and rare values, and other rows with values that the first has not."""

import numpy as np
import pandas as pd

import basalt_compile as bc


def _table(rows, seed, sites, makers, speeds):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "temp": np.where(random.random(rows) < 0.05, np.nan, random.normal(40, 9, rows).round(1)),
            "site": pd.Series(random.choice(np.array(sites, object), rows), dtype="str"),
            "vib": random.lognormal(0, 1, rows).round(2) + 0.01,
            "maker": pd.Series(random.choice(np.array(makers, object), rows), dtype="str"),
            "rpm": random.choice(speeds, rows),
            "loud": random.random(rows) < 0.3,
        }
    )


_SITES, _MAKERS = [*["Lyon", "Oslo", "Porto"] * 8, "Bern", "Graz", np.nan], ["01", "001", "None", np.nan]
TABLE = _table(300, 0, _SITES, _MAKERS, [900.0, 1500.0, 3000.0] * 9 + [50.0])
NEW = _table(200, 1, [*_SITES[-6:], "Rome"], [*_MAKERS, "1"], [900.0, 1500.0, 50.0, 7.0])
VALUES = (
    TABLE.temp.fillna(60) / 9 + np.log(TABLE.vib) + 2 * (TABLE.site == "Oslo") - 2 * TABLE.site.isna()
    + (TABLE.maker == "01") + (TABLE.rpm == 1500)
).to_numpy()  # fmt: skip
TWO, THREE = np.digitize(VALUES, [5.5]), np.digitize(VALUES, [5, 6.5])


def imported(model, method="predict"):
    return bc.compile(bc.from_sklearn(model, method=method))


def assert_same(model, table, method, tolerance=1e-9):
    function, wanted = imported(model, method), getattr(model, method)(table)
    wanted = wanted.toarray() if hasattr(wanted, "toarray") else wanted
    assert function(table).shape == wanted.shape
    np.testing.assert_allclose(function(table), wanted.astype(float), rtol=0, atol=tolerance)
    return function
