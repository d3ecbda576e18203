"""Tables with text and pandas categories, against their libraries, on unknown, missing and rare values."""

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, impute, linear_model
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline, make_union

import basalt_compile as bc
from basalt_compile import ml
from tests.ml.pumps import NEW, TABLE, THREE, TWO, VALUES, assert_same, imported
from tests.support import needs_module

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS = ["site", "maker", "rpm", "loud"]
QUIET = {"n_estimators": 8, "verbose": -1, "n_jobs": 1, "min_data_per_group": 5, "min_child_samples": 5}


def every_encoder():
    unknown = {"handle_unknown": "use_encoded_value", "unknown_value": -1}
    return make_union(
        pre.OneHotEncoder(handle_unknown="ignore", drop="if_binary"),
        pre.OneHotEncoder(handle_unknown="ignore", min_frequency=20, drop="first"),
        pre.OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=3),
        pre.OrdinalEncoder(**unknown),
        pre.OrdinalEncoder(min_frequency=20, encoded_missing_value=-2, **unknown),
        pre.TargetEncoder(),
    )


@pytest.mark.parametrize("dtype", ["str", "category", object])
def test_encoders(dtype):
    table, new = (each.astype({"site": dtype, "maker": dtype})[WORDS] for each in (TABLE, NEW))
    assert_same(every_encoder().fit(table, THREE), new, "transform", 0)


@pytest.mark.parametrize("marker", [np.nan, None, pd.NA, "Oslo"], ids=str)
def test_none_and_nan_are_told_apart_as_scikit_learn_does(marker):
    gaps = [None] if marker is None or isinstance(marker, str) else [None, np.nan]
    table = np.array([*gaps, "Oslo", "Oslo", "Lyon", "Lyon", "Lyon"], object)[:, None]
    filling = impute.SimpleImputer(missing_values=marker, strategy="constant", fill_value="gap", add_indicator=True)
    steps = make_pipeline(filling, pre.OneHotEncoder(handle_unknown="ignore")).fit(table)
    assert_same(steps, np.array([*gaps, "gap", "Oslo", "Rome", "Lyon"], object)[:, None], "transform", 0)


def test_a_whole_pipeline_by_names_by_codes_and_after_saving(tmp_path):
    filled = make_pipeline(impute.SimpleImputer(strategy="most_frequent"), pre.OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer(
        (impute.SimpleImputer(), ["temp"]), (filled, ["site", "rpm"]), (impute.MissingIndicator(), ["maker"])
    )
    model = make_pipeline(columns, linear_model.LogisticRegression()).fit(TABLE.assign(day=pd.Timestamp(0)), TWO)
    bc.save(tmp_path / "model.basalt", imported(model, "predict_proba"))
    function, wanted = bc.load(tmp_path / "model.basalt"), model.predict_proba(NEW)
    sites = {site: code for code, site in enumerate(sorted(TABLE.site.dropna().unique()))} | {"Rome": -1}
    codes = NEW.assign(site=NEW.site.map(sites), maker=np.where(NEW.maker.isna(), np.nan, 7), day=0).to_numpy(float)
    rows = NEW.assign(day="any").to_numpy().tolist()
    for table in (NEW, NEW[["rpm", "maker", "site", "temp"]], codes, rows):
        np.testing.assert_allclose(function(table), wanted, atol=1e-12)
    assert function(NEW[:0]).shape == (0, 2)
    for cause, table in {"categories are text": NEW.assign(site=1), "'temp' must hold": NEW.assign(temp="hot")}.items():
        with pytest.raises(bc.ParameterError, match=cause):
            function(table)


def test_an_encoder_that_refuses_unknown_categories_does_so_here():
    function = imported(pre.OrdinalEncoder().fit(TABLE[["site"]].dropna()), "transform")
    with pytest.raises(bc.ParameterError, match="'site' has the unknown category 'Rome' in row 1"):
        function(pd.DataFrame({"site": ["Oslo", "Rome"]}))
    for code in (-1, 0.5, 99, np.inf, np.nan):
        with pytest.raises(bc.ParameterError, match="unknown category"):
            function(np.array([[code]]))


def test_what_has_no_codes_is_refused():
    digits = pd.DataFrame({"a": ["1", "2"]})
    causes = {
        "a category to one step and a number to another": make_union(pre.OneHotEncoder(), pre.StandardScaler()),
        "only text and numbers": make_pipeline(pre.OneHotEncoder()),
    }
    for (cause, model), table in zip(causes.items(), (digits, pd.DataFrame({"a": pd.cut([1, 5], 2)})), strict=True):
        with pytest.raises(bc.UnsupportedError, match=cause):
            bc.from_sklearn(model.fit(table), method="transform")


def categorical(table):
    return table.astype({"site": "category", "maker": "category", "rpm": int}).astype({"rpm": "category"})


def test_histogram_boosting():
    model = ensemble.HistGradientBoostingClassifier(max_iter=8, min_samples_leaf=5).fit(categorical(TABLE), THREE)
    assert_same(model, categorical(NEW), "predict_proba")


@pytest.mark.parametrize("ordered", [False, True])
def test_lightgbm(ordered):
    table, new = (categorical(each).drop(columns="loud") for each in (TABLE, NEW))
    table["site"] = table.site.cat.reorder_categories(table.site.cat.categories[::-1], ordered=ordered)
    model = needs_module("lightgbm").LGBMRegressor(**QUIET).fit(table, VALUES)
    function = assert_same(model.booster_, new, "predict")
    np.testing.assert_array_equal(function(NEW), function(new))
    codes = table.apply(lambda column: column.cat.codes.replace(-1, np.nan) if column.dtype == "category" else column)
    np.testing.assert_allclose(function(codes.to_numpy()), model.predict(table), atol=1e-12)


def test_lightgbm_needs_an_example_where_it_has_not_kept_which_column_is_ordered():
    table = pd.DataFrame({"loud": TABLE.loud, "size": pd.Categorical(np.array(["S", "L"])[TWO], ["S", "L"], True)})
    model = needs_module("lightgbm").LGBMRegressor(**QUIET).fit(table, VALUES)
    with pytest.raises(bc.UnsupportedError, match="example=table"):
        bc.from_sklearn(model)
    np.testing.assert_allclose(ml.predict(model, table), model.predict(table), atol=1e-12)


@pytest.mark.parametrize("options", [{"max_cat_to_onehot": 1, "early_stopping_rounds": 1}, {"booster": "dart"}])
def test_xgboost(options):
    needs_module("treelite")
    table = categorical(TABLE)
    model = needs_module("xgboost").XGBClassifier(n_estimators=8, n_jobs=1, enable_categorical=True, **options)
    model.fit(table, THREE, eval_set=[(table, THREE[::-1])], verbose=False)
    function = assert_same(model, categorical(TABLE[TABLE.site != "Lyon"]), "predict_proba", 1e-6)
    with pytest.raises(bc.ParameterError, match="unknown category 'Rome'"):
        function(NEW)


def test_xgboost_needs_an_example_for_the_text_that_it_cuts_short():
    needs_module("treelite")
    table = categorical(TABLE.replace({"site": {"Porto": "Zürich"}}))
    model = needs_module("xgboost").XGBRegressor(n_estimators=5, n_jobs=1, enable_categorical=True).fit(table, VALUES)
    with pytest.raises(bc.UnsupportedError, match="not ASCII"):
        bc.from_sklearn(model)
    np.testing.assert_allclose(ml.predict(model, table), model.predict(table), atol=1e-6)


def test_xgboost_after_sparse_columns():
    needs_module("treelite")
    booster = needs_module("xgboost").XGBRegressor(n_estimators=8, n_jobs=1)
    encoder = (pre.OneHotEncoder(handle_unknown="ignore"), ["site", "maker"])
    columns = make_column_transformer(encoder, remainder="passthrough", sparse_threshold=1)
    assert_same(make_pipeline(columns, booster).fit(TABLE, VALUES), NEW, "predict", 1e-6)
    stored = make_pipeline(columns, impute.SimpleImputer(strategy="constant"), booster).fit(TABLE, VALUES)
    with pytest.raises(bc.UnsupportedError, match="zeros that a step stores"):
        bc.from_sklearn(stored)
