"""An export says what its columns, categories and classes are, and keeps users' text as text."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import basalt_compile as bc
from tests.exporting.building import STRICT, loaded, run_main, self_test
from tests.ml.pumps import NEW, TABLE, THREE

ODD = [
    "*/ x /*",
    "a\\",
    "a??/",
    'say "hi"\n#error',
    "Zürich",
    "北京",
    "A+",
    "A-",
    "`|<b>",
    "count",
    "at 1",
    "",
    "\u202e",
]
PROGRAM = r"""
#include <math.h>
#include <stdio.h>
#include "pump.h"

int main(void)
{
    static uint64_t workspace[PUMP_WORKSPACE_BYTES / 8 + 1];
    const char *classes[] = PUMP_RUN_CLASS_NAMES, *notes[] = PUMP_RUN_CODE_SITE_NOTE_NAMES;
    double row[PUMP_RUN_COLUMN_COUNT] = {0}, chances[PUMP_RUN_CLASS_COUNT];
    row[PUMP_RUN_COLUMN_TEMP] = (double)NAN;
    row[PUMP_RUN_COLUMN_SITE] = PUMP_RUN_CODE_SITE_OSLO;
    row[PUMP_RUN_COLUMN_MAKER] = -1;
    row[PUMP_RUN_COLUMN_RPM] = 1500;
    row[PUMP_RUN_COLUMN_SITE_NOTE] = PUMP_RUN_CODE_SITE_NOTE_ZURICH;
    if (pump_run(pump_weights, NULL, workspace, 1, row, chances)) return 1;
    for (int i = 0; i < PUMP_RUN_CODE_SITE_NOTE_COUNT; i++) printf("%s~", notes[i]);
    printf("%s~%.17g", classes[PUMP_RUN_CLASS_WORN], chances[PUMP_RUN_CLASS_WORN]);
    return 0;
}
"""


def noted(table):
    return table.assign(**{"site */ note": np.resize(np.array(ODD, object), len(table))})


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    encoder = (OneHotEncoder(handle_unknown="ignore"), ["site", "maker", "rpm", "site */ note"])
    model = make_pipeline(
        make_column_transformer((SimpleImputer(), ["temp"]), encoder), LogisticRegression(max_iter=999)
    )
    model.fit(noted(TABLE), np.array(["worn", "*/", "ok"])[THREE])
    function = bc.compile(bc.from_sklearn(model, method="predict_proba"))
    return model, function.export(tmp_path_factory.mktemp("pump"), name="pump", max_dims={"batch": len(NEW)})


def test_a_c_program_needs_only_the_header(exported):
    model, folder = exported
    self_test(folder, *STRICT)
    *notes, label, chance = run_main(folder, PROGRAM, "pump.c").split("~")
    row = pd.DataFrame([{"temp": np.nan, "site": "Oslo", "maker": "new", "rpm": 1500, "site */ note": "Zürich"}])
    assert (notes, label) == (sorted(ODD), "worn")
    assert float(chance) == pytest.approx(model.predict_proba(row)[0, 2], abs=1e-12)


def test_the_header_and_the_readme_explain_it(exported):
    header, readme = ((exported[1] / name).read_text("utf-8") for name in ("pump.h", "README.md"))
    for phrase in (
        "predict_proba of LogisticRegression",
        "missing value as NAN",
        "not listed as -1",
        '"北京"',
        "not read",
    ):
        assert phrase in header
        assert phrase in readme
    rows = [line for line in readme.splitlines() if "PUMP_RUN_CODE_SITE_NOTE" in line]
    assert len(rows) == len(ODD)
    assert all(re.fullmatch(r"\| \d+ \| `[^`|]+` \| `\w+` \|", row) for row in rows)
    assert "\u202e" not in header + readme


def test_its_python_module_takes_a_dataframe_by_name(exported):
    model, folder = exported
    run = loaded(folder, "pump")().run
    table = noted(NEW)
    np.testing.assert_allclose(run(table.iloc[:, ::-1].drop(columns="vib")), model.predict_proba(table), atol=1e-12)
    for cause, wrong in {"one column for each of .'temp'": table.iloc[:, 1:], "are text": table.assign(site=1)}.items():
        with pytest.raises(ValueError, match=cause):
            run(wrong)
