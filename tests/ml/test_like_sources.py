"""Imported models against their libraries, over the dtypes of a table, values on thresholds, and ties."""

import runpy
import subprocess

import numpy as np
import pandas as pd
import pytest
from sklearn import compose, ensemble, feature_selection, impute, linear_model, neighbors
from sklearn import preprocessing as pre
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union

import basalt_compile as bc
from basalt_compile import ml
from basalt_compile.ops import reference
from tests.support import needs_module

pytestmark = pytest.mark.filterwarnings("ignore")
_random = np.random.default_rng(1)
X = np.column_stack([np.abs(_random.normal(size=(200, 3)) * 7).round(1) + 0.1, _random.choice([1, 2, 5.3], 200)])
X[::9, 1] = 99.9
Y = (X[:, 0] + X[:, 1] + _random.normal(size=200) > 11).astype(int)
FRAME = pd.DataFrame(X, columns=["a", "b c", "d", "e"])
ARRAYS = [X, X.astype("f4"), X.astype("f2"), np.ceil(X).astype("i8"), np.ceil(X).astype("i2")]
FRAMES = [FRAME.astype(dict(zip(FRAME, kinds.split(), strict=True))) for kinds in ("f4 f4 i8 f8", "f4 f4 i2 f4")]
QUIET = {"n_estimators": 5, "verbose": -1, "n_jobs": 1}


def imported(model, method="predict", **options):
    return bc.compile(bc.from_sklearn(model, method=method, **options))


def every_exact_step():
    scaled = compose.ColumnTransformer(
        [("scaled", pre.StandardScaler(), [0, 1])], remainder="passthrough", transformer_weights={"scaled": 0.3}
    )
    codes = pre.OrdinalEncoder(dtype="f4", handle_unknown="use_encoded_value", unknown_value=-1)
    return make_union(
        *(pre.StandardScaler(), pre.RobustScaler(), pre.MinMaxScaler((0.1, 0.7), clip=True), pre.MaxAbsScaler()),
        *(pre.Binarizer(threshold=5.3), pre.Binarizer(threshold=np.float64(5.3)), pre.Normalizer("max")),
        *(
            pre.PolynomialFeatures(3),
            pre.FunctionTransformer(np.sqrt),
            impute.MissingIndicator(missing_values=99.9, features="all"),
        ),
        make_pipeline(impute.SimpleImputer(missing_values=99.9), pre.StandardScaler()),
        impute.SimpleImputer(missing_values=100, strategy="most_frequent"),
        make_pipeline(pre.OneHotEncoder(handle_unknown="ignore", dtype="f4"), pre.StandardScaler(with_mean=False)),
        make_pipeline(codes, pre.StandardScaler()),
        make_pipeline(scaled, pre.MinMaxScaler()),
        make_pipeline(feature_selection.SelectKBest(k=2), pre.StandardScaler()),
    )


@pytest.mark.parametrize(("fit", "calls"), [(X, ARRAYS[:2]), (ARRAYS[1], ARRAYS), (FRAMES[0], FRAMES)])
def test_each_step_has_the_bits_of_its_library_for_the_table_of_the_call(fit, calls):
    steps = every_exact_step().fit(fit, Y)
    function = imported(steps, "transform")
    for table in calls:
        parts = [step.transform(table) for _, step in steps.transformer_list]
        wanted = np.hstack([part.toarray() if hasattr(part, "toarray") else part for part in parts], dtype=float)
        np.testing.assert_array_equal(function(table), wanted)


def test_thresholds_on_scaled_values_hold_in_every_way_of_calling(tmp_path):
    """XGBoost's thresholds are values of its training rows."""
    needs_module("treelite")
    single, booster = ARRAYS[1], needs_module("xgboost").XGBRegressor(n_estimators=10, n_jobs=1)
    model = make_pipeline(pre.StandardScaler(), booster).fit(single, Y)
    wanted, wide = model.predict(single), single.astype(float)
    assert not np.allclose(model.predict(wide), wanted, atol=1e-3)
    bc.save(tmp_path / "model.basalt", imported(model))
    function, out = bc.load(tmp_path / "model.basalt"), np.empty(len(X))
    profiled = bc.compile(function.graph, profile=True)
    results = function(single), function(features=single, out=out), profiled(single), ml.predict(model, single)
    for result in (*results, imported(model, dtype="float32")(wide)):
        np.testing.assert_allclose(result, wanted, atol=1e-6)
    np.testing.assert_allclose(function(wide), model.predict(wide), atol=1e-6)
    assert "forest" in str(profiled.profile())


def test_an_export_has_one_dtype_and_its_wrapper_refuses_another_that_matters(tmp_path):
    single, imputer = ARRAYS[1], impute.SimpleImputer(missing_values=99.9).fit(ARRAYS[1])

    def exported(dtype):
        folder = imported(imputer, "transform", dtype=dtype).export(tmp_path / dtype, name="m", max_dims={"batch": 200})
        subprocess.run(["cc", "-shared", "-fPIC", "m.c", "-lm", "-o", "libm.so"], cwd=folder, check=True)
        return runpy.run_path(str(folder / "m.py"))["Model"]().run

    np.testing.assert_array_equal(exported("float32")(single), imputer.transform(single))
    wide = exported("float64")
    np.testing.assert_array_equal(wide(X), imputer.transform(X))
    with pytest.raises(Exception, match="dtype='float32'"):
        wide(single)


def named_models():
    needs_module("treelite")
    xgboost, lightgbm = needs_module("xgboost"), needs_module("lightgbm")
    yield make_pipeline("passthrough", linear_model.Ridge()).fit(FRAME, Y)
    yield GridSearchCV(make_pipeline(make_union("passthrough", pre.Binarizer()), linear_model.Ridge()), {}).fit(
        FRAME, Y
    )
    yield ml.Ridge().fit(FRAME, Y)
    yield xgboost.train({"nthread": 1}, xgboost.DMatrix(FRAME, Y), 2)
    yield lightgbm.LGBMRegressor(**QUIET).fit(FRAME, Y).booster_


def test_a_call_takes_columns_by_name():
    for model in named_models():
        function = imported(model)
        np.testing.assert_array_equal(function(FRAME), function(pd.DataFrame(X)))
        np.testing.assert_array_equal(function(FRAME.iloc[:, ::-1].assign(note="new")), function(X))
        faults = {"'a'. are missing, and .'z'. are new": FRAME.rename(columns={"a": "z"})}
        for cause, table in (faults | {"several columns named 'a'": FRAME[["a", *FRAME]]}).items():
            with pytest.raises(bc.ParameterError, match=cause):
                function(table)


def test_categories_beyond_float64_stay_apart():
    ids = 2**53 + np.array([[0, 1], [1, 2], [2, 3], [3, 3]])
    encoder = pre.OneHotEncoder(sparse_output=False, handle_unknown="ignore").fit(ids)
    np.testing.assert_array_equal(imported(encoder, "transform")(ids + 1), encoder.transform(ids + 1))
    columns = compose.make_column_transformer((pre.OrdinalEncoder(), [0]))
    model = make_pipeline(columns, linear_model.LinearRegression()).fit(ids, [0, 1, 2, 3])
    np.testing.assert_allclose(ml.predict(model, ids), [0, 1, 2, 3], atol=1e-9)
    with pytest.raises(bc.UnsupportedError, match="dtype='int64'"):
        bc.from_sklearn(model)
    function = imported(model, dtype="int64")
    np.testing.assert_allclose(function(pd.DataFrame(ids).astype({1: float})), [0, 1, 2, 3], atol=1e-9)
    with pytest.raises(bc.ParameterError, match="some columns are floats"):
        function(pd.DataFrame(ids).astype({0: float}))


@pytest.mark.parametrize("ordered", [False, True])
def test_lightgbm_takes_a_new_category_of_a_frame_as_missing(ordered):
    def frame(grades):
        return pd.DataFrame({"size": np.zeros(len(grades)), "grade": pd.Categorical(grades, ordered=ordered)})

    grades, regressor = np.arange(300) % 6, needs_module("lightgbm").LGBMRegressor
    model = regressor(**QUIET).fit(frame(grades), grades)
    function, new = imported(model), frame([9, 5, -1, 2.5, np.nan, 3])
    for table in (new, new.to_numpy(float)):
        np.testing.assert_allclose(function(table), model.predict(table), atol=1e-12)
    np.testing.assert_allclose(ml.predict(model, new), model.predict(new), atol=1e-12)
    with pytest.raises(bc.ParameterError, match="dtype category"):
        ml.predict(regressor(**QUIET).fit(frame(grades).astype(float), grades), new)


@pytest.mark.parametrize(
    "options",
    [{"zero_as_missing": True}, {"use_missing": False, "reg_sqrt": True}, {"objective": "tweedie"}],
    ids=str,
)
def test_lightgbm_with_zeros_and_gaps(options):
    lightgbm, random = needs_module("lightgbm"), np.random.default_rng(2)
    x = random.choice([0, np.nan, -2, -1, 1e-36, 1, 2], (400, 3))
    data = lightgbm.Dataset(x, np.where(np.abs(x) > 0.5, x + 2, 9).sum(1), params=options)
    booster = lightgbm.train({"verbose": -1, "num_threads": 1, **options}, data, 5)
    np.testing.assert_allclose(imported(booster)(x), booster.predict(x), atol=1e-12)


def test_lightgbm_rounds_an_array_of_integers_but_not_a_frame():
    stamps = pd.DataFrame(1_700_000_000 + np.arange(300)[:, None])
    model = needs_module("lightgbm").LGBMRegressor(**QUIET).fit(stamps, np.arange(300))
    function = imported(model)
    assert not np.allclose(model.predict(stamps), model.predict(stamps.to_numpy()))
    for table in (stamps, stamps.to_numpy()):
        np.testing.assert_allclose(function(table), model.predict(table), atol=1e-9)


def test_the_libraries_own_exceptions_do_not_leak():
    xgboost = needs_module("xgboost")
    causes = {
        "unfitted": xgboost.Booster(),
        "gblinear": xgboost.XGBRegressor(booster="gblinear", n_estimators=2).fit(X, Y),
        "refit=True": GridSearchCV(linear_model.Ridge(), {}, refit=False).fit(X, Y),
    }
    for cause, model in causes.items():
        with pytest.raises(bc.BasaltError, match=cause):
            bc.from_sklearn(model)


@pytest.mark.parametrize(
    ("columns", "step", "options"),
    [
        (4, 0.1, {"n_neighbors": 8, "weights": "distance"}),
        (3, 1.0, {"n_neighbors": 1, "metric": "chebyshev"}),
        (3, 0.1, {"algorithm": "ball_tree", "metric": "l1"}),
        (3, 1.0, {"algorithm": "ball_tree", "n_neighbors": 2}),
        (3, 1.0, {"p": 3, "n_neighbors": 4}),
        (40, 1.0, {}),
    ],
    ids=str,
)
def test_neighbours_at_one_distance_are_chosen_as_in_scikit_learn(columns, step, options, tmp_path):
    random = np.random.default_rng(3)
    points, rows = (random.integers(0, 4, (count, columns)) * step for count in (250, 300))
    model = neighbors.KNeighborsRegressor(**options).fit(points, random.normal(size=250))
    bc.save(tmp_path / "model.basalt", bc.from_sklearn(model))
    graph = bc.load(tmp_path / "model.basalt")
    np.testing.assert_allclose(bc.compile(graph)(rows), model.predict(rows), atol=1e-12)
    (meant,) = reference.evaluate(graph._output_nodes, {graph._input_nodes[0]: rows[:20]})
    np.testing.assert_allclose(meant, model.predict(rows[:20]), atol=1e-12)


@pytest.mark.parametrize(("trees", "classes", "dtype"), [(10, 2, "f4"), (20, 2, "f4"), (6, 2, "i8"), (6, 3, "f8")])
def test_a_tied_onnx_forest_gives_the_first_class(trees, classes, dtype):
    random, skl2onnx = np.random.default_rng(4), needs_module("skl2onnx")
    x, y = (random.normal(size=(600, 5)) * 100).astype(dtype), random.integers(0, classes, 200)
    model = ensemble.RandomForestClassifier(trees, random_state=0).fit(x[:200], y)
    proto = skl2onnx.to_onnx(model, x[:1], options={"zipmap": False}, target_opset={"": 18, "ai.onnx.ml": 3})
    np.testing.assert_array_equal(bc.compile(bc.from_onnx(proto))(x)[0], model.predict(x))
