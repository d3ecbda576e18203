import numpy as np
import pandas as pd
import pytest
from sklearn import cluster, compose, decomposition, ensemble, impute, linear_model, neighbors, neural_network, tree
from sklearn import feature_selection as selection
from sklearn import preprocessing as pre
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import basalt_compile as bc
from basalt_compile import ml
from basalt_compile.graph import walk
from tests.support import needs_module

pytestmark = pytest.mark.filterwarnings("ignore")
_random = np.random.default_rng(0)
X = np.column_stack([_random.normal(size=(400, 3)), _random.choice([0, 2, 3, 7, 40], 400)])
VALUES = X[:, 0] + X[:, 1] * X[:, 2] + np.isin(X[:, 3], [2, 7])
TWO, THREE = (VALUES > 0.5) * 6 + 1, np.digitize(VALUES, [0, 1])
GAPS = np.where(_random.random(X.shape) < 0.1, np.nan, X)


def probes(graph, x):
    """Rows whose values lie on the thresholds of the graph's trees, and on either side of them in both precisions."""
    rows = [x]
    for node in walk.ordered(graph._output_nodes):
        if node.name == "trees.tree_thresholds":
            edges = node.attrs["data"].array
            edges = np.concatenate([sign * edges[np.abs(edges) < 1e30] for sign in (1, -1)])
            for values in (edges, np.nextafter(edges, -np.inf), np.nextafter(edges.astype(float), np.inf)):
                for column in range(x.shape[1]):
                    rows.append(x[np.arange(len(values)) % len(x)].copy())
                    rows[-1][:, column] = values
    return np.concatenate(rows)


def assert_same(model, x, method, *, edges=True, tolerance=1e-9):
    graph = bc.from_sklearn(model, method=method)
    rows = probes(graph, x) if edges else x
    expected = getattr(model, method)(rows)
    expected = expected.toarray() if hasattr(expected, "toarray") else expected
    result = bc.compile(graph)(rows)
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        (linear_model.LogisticRegression(), X, TWO),
        (linear_model.SGDClassifier("log_loss", alpha=1, random_state=0), X, THREE),
        (neural_network.MLPClassifier((5, 4), "tanh", max_iter=5), X, THREE),
        (neighbors.KNeighborsClassifier(), X, THREE),
        (ensemble.RandomForestClassifier(4), GAPS, THREE),
        (ensemble.GradientBoostingClassifier(n_estimators=5, loss="exponential"), X, TWO),
        (ensemble.HistGradientBoostingClassifier(max_iter=5), GAPS, TWO),
        (ensemble.HistGradientBoostingClassifier(max_iter=5, categorical_features=[3]), GAPS, THREE),
    ],
    ids=lambda value: type(value).__name__,
)
def test_classifiers(model, x, y):
    for method in ("predict", "predict_proba"):
        assert_same(model.fit(x, y), x, method)


@pytest.mark.parametrize(
    ("model", "x", "y", "method"),
    [
        (linear_model.Lasso(0.01), X, X[:, :2], "predict"),
        (linear_model.PoissonRegressor(), X, np.abs(VALUES), "predict"),
        (neural_network.MLPRegressor(hidden_layer_sizes=4, max_iter=5), X, VALUES, "predict"),
        (ensemble.ExtraTreesRegressor(2), GAPS, X[:, :2], "predict"),
        (ensemble.HistGradientBoostingRegressor("poisson", max_iter=5), GAPS, np.abs(VALUES), "predict"),
        (cluster.KMeans(3), X, None, "predict"),
        (decomposition.PCA(2, whiten=True), X, None, "transform"),
        (make_pipeline(pre.PolynomialFeatures(3), pre.MaxAbsScaler(), pre.Normalizer()), X, None, "transform"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_regressors_and_transformers(model, x, y, method):
    assert_same(model.fit(x, y), x, method)


def test_a_whole_pipeline_with_named_columns_and_string_labels():
    frame, labels = pd.DataFrame(GAPS, columns=list("abcd")).assign(e=np.nan), np.array(["x", "y", "z"])[THREE]
    columns = compose.make_column_transformer(
        (make_pipeline(impute.SimpleImputer(add_indicator=True), pre.StandardScaler()), ["b", "e", "a"]),
        (pre.OneHotEncoder(drop="first", handle_unknown="ignore"), ["d"]),
        (make_pipeline(pre.RobustScaler(), pre.MinMaxScaler(clip=True)), slice(0, 2)),
        remainder="passthrough",
    )
    model = make_pipeline(columns, "passthrough", ensemble.RandomForestClassifier(5)).fit(frame, labels)
    frame.loc[:20, "d"] = 99
    np.testing.assert_array_equal(
        bc.compile(bc.from_sklearn(columns, method="transform"))(frame), columns.transform(frame)
    )
    np.testing.assert_array_equal(ml.predict(model, frame), model.predict(frame))
    np.testing.assert_array_equal(ml.predict(model, frame.iloc[:, ::-1]), model.predict(frame))


def test_trees_round_to_float32_before_they_compare():
    assert ml.predict(tree.DecisionTreeClassifier().fit([[1], [2]], [0, 1]), [[1.5 + 1e-9]]) == [0]
    close = [[16 + 2**-19], [16 + 2**-18]]
    assert list(ml.predict(tree.DecisionTreeClassifier().fit(close, [0, 1]), close)) == [0, 1]


def test_forests_average_probabilities_and_keep_their_labels():
    model = ensemble.RandomForestClassifier(3, bootstrap=False).fit([[0], [0]], [0, 1])
    for each, chance in zip(model.estimators_, (0.4, 0.4, 0.9), strict=True):
        each.tree_.value[0, 0] = [1 - chance, chance]
    assert ml.predict(model, [[0]]) == [1]
    assert ml.predict(ensemble.RandomForestClassifier(3).fit([[0]], [7]), [[5]]) == [7]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda: bc.from_sklearn(make_pipeline(pre.SplineTransformer(), linear_model.Ridge()).fit(X, VALUES)),
            "step 'splinetransformer': SplineTransformer",
        ),
        (lambda: bc.from_sklearn(pre.OneHotEncoder().fit([[b"red"]]), method="transform"), "b'red'"),
        (lambda: bc.from_sklearn(linear_model.Ridge()), "not fitted"),
        (lambda: bc.from_sklearn(linear_model.Ridge().fit(X, VALUES), method="predict_proba"), "no method"),
        (lambda: ml.predict(linear_model.Ridge().fit(X, VALUES), GAPS), "NaN"),
        (lambda: ml.predict(linear_model.Ridge().fit(X, VALUES), X[:, :2]), r"\(batch, 4\)"),
        (lambda: bc.compile(bc.from_sklearn(pre.OneHotEncoder().fit([[1]]), method="transform"))([[2]]), "unknown"),
    ],
)
def test_errors_name_the_cause(call, cause):
    with pytest.raises(bc.BasaltError, match=cause):
        call()


@pytest.mark.parametrize("y", [TWO // 7, THREE], ids=["two", "three"])
def test_xgboost_classifiers(y):
    needs_module("treelite")
    model = needs_module("xgboost").XGBClassifier(n_estimators=60, max_depth=3, early_stopping_rounds=2, n_jobs=1)
    model.fit(GAPS[:200], y[:200], eval_set=[(GAPS[200:], y[200:])], verbose=False)
    for method in ("predict", "predict_proba"):
        assert_same(model, GAPS, method, tolerance=1e-6)


@pytest.mark.parametrize(
    "options",
    [{"missing": 2}, {"objective": "count:poisson"}, {"num_parallel_tree": 3}, {"booster": "dart", "rate_drop": 0.5}],
)
def test_xgboost_regressors(options):
    needs_module("treelite")
    model = needs_module("xgboost").XGBRegressor(n_estimators=5, max_depth=3, n_jobs=1, **options)
    assert_same(model.fit(GAPS, np.abs(VALUES)), GAPS, "predict", tolerance=1e-6)


@pytest.mark.parametrize(
    "wrapped",
    [lambda model: model, make_pipeline, lambda model: GridSearchCV(model, {"max_depth": [3]}, cv=2)],
    ids=["bare", "in a pipeline", "in a search"],
)
def test_xgboost_after_a_sparse_step_takes_zeros_as_missing(wrapped):
    needs_module("treelite")
    last, codes = wrapped(needs_module("xgboost").XGBRegressor(n_estimators=3, n_jobs=1)), X[:, 3:]
    for sparse in (True, False):
        model = make_pipeline(pre.OneHotEncoder(sparse_output=sparse), last).fit(codes, VALUES)
        np.testing.assert_allclose(ml.predict(model, codes), model.predict(codes), atol=1e-6)


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (X, TWO, {}),
        (GAPS, THREE, {}),
        (GAPS, THREE, {"objective": "multiclassova"}),
        (GAPS, TWO, {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}),
    ],
)
def test_lightgbm_classifiers(x, y, options):
    needs_module("treelite")
    model = needs_module("lightgbm").LGBMClassifier(
        n_estimators=5, min_data_per_group=5, verbose=-1, n_jobs=1, **options
    )
    model.fit(x, y, categorical_feature=[3])
    for method in ("predict", "predict_proba"):
        assert_same(model, GAPS, method)


def test_lightgbm_boosters_and_what_is_refused():
    needs_module("treelite")
    regressor = needs_module("lightgbm").LGBMRegressor
    assert_same(regressor(n_estimators=5, verbose=-1, n_jobs=1).fit(X, VALUES).booster_, GAPS, "predict")
    for option in ("pred_early_stop", "linear_tree"):
        with pytest.raises(bc.UnsupportedError, match=option):
            bc.from_sklearn(regressor(n_estimators=2, verbose=-1, n_jobs=1, **{option: True}).fit(X, VALUES))


@pytest.mark.parametrize("name", ["SelectFpr", "SelectFdr", "SelectFwe", "GenericUnivariateSelect"])
def test_univariate_selectors(name):
    assert_same(getattr(selection, name)().fit(X, TWO), X, "transform")


def test_a_pipeline_that_ends_in_passthrough_keeps_its_name():
    model = make_pipeline(pre.StandardScaler(), "passthrough").fit(X)
    assert_same(model, X, "transform")
    with pytest.raises(bc.ParameterError, match="Pipeline has no method 'predict'"):
        bc.from_sklearn(model)


@pytest.mark.parametrize(
    "model",
    [
        tree.DecisionTreeClassifier(),
        neighbors.KNeighborsClassifier(),
        linear_model.RidgeClassifier(),
        neural_network.MLPClassifier(2, max_iter=1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_several_labels_for_a_row_are_refused(model):
    with pytest.raises(bc.UnsupportedError, match="several labels"):
        bc.from_sklearn(model.fit(X, (X[:, :2] > 0).astype(int)))
