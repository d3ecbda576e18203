import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, model_selection, pipeline, preprocessing

import basalt_compile as bc
from basalt_compile import ml
from basalt_compile.ml import persistence
from tests.ml.counterparts import pair
from tests.support import run_python

IRIS = datasets.load_iris(as_frame=True)
FRAME, NAMES = IRIS.data, IRIS.target_names[IRIS.target]
X, Y = FRAME.to_numpy(), IRIS.target.to_numpy()
VALUES = X[:, 0] * X[:, 2]


@pytest.mark.parametrize("algorithm", ml.Algorithm)
def test_fits_saves_pickles_and_is_its_graph(algorithm, tmp_path):
    model = ml.fit(algorithm.value, FRAME, {"classification": NAMES, "regression": VALUES}.get(algorithm.task))
    method = "transform" if algorithm == "pca" else "predict"
    result, compiled = getattr(model, method)(FRAME), bc.compile(model.to_graph(method))(X)
    np.testing.assert_array_equal(model.classes_[compiled] if algorithm.task == "classification" else compiled, result)
    if algorithm.task in ("classification", "regression"):
        assert model.score(FRAME, NAMES if algorithm.task == "classification" else VALUES) > 0.9
    bc.save(tmp_path / "model.basalt", model)
    for copy in (bc.load(tmp_path / "model.basalt"), pickle.loads(pickle.dumps(model))):
        assert copy.get_params() == model.get_params()
        assert list(copy.feature_names_in_) == list(FRAME)
        np.testing.assert_array_equal(getattr(copy, method)(FRAME), result)


@pytest.mark.parametrize(
    ("algorithm", "options", "method", "tolerance"),
    [
        ("ridge", {"alpha": 3, "fit_intercept": False}, "predict", 1e-9),
        (
            "logistic_regression",
            {"C": 5, "class_weight": {0: 3}, "tol": 1e-10, "max_iter": 9999},
            "predict_proba",
            1e-4,
        ),
        ("linear_svm", {"class_weight": {1: 2}, "tol": 1e-10}, "decision_function", 1e-4),
        ("gaussian_nb", {"priors": [0.2, 0.3, 0.5]}, "predict_proba", 1e-9),
        ("knn_classifier", {"weights": "distance", "p": 1}, "predict_proba", 1e-9),
        ("knn_regressor", {"weights": "distance", "p": 3}, "predict", 1e-9),
        ("pca", {"n_components": 0.95, "whiten": True}, "transform", 1e-9),
        ("random_forest_classifier", {"random_state": 1, "class_weight": "balanced"}, "predict_proba", 0),
        ("gradient_boosting_regressor", {"random_state": 1, "loss": "huber"}, "predict", 0),
    ],
)
def test_options_mean_what_scikit_learns_do(algorithm, options, method, tolerance, rng):
    x = X + rng.normal(0, 0.01, X.shape)
    ours, theirs = (getattr(model.fit(x[::2], Y[::2]), method)(x) for model in pair(algorithm, **options))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("rows", [3, 150])
def test_least_squares_takes_the_shortest_solution(rows):
    x = np.column_stack([X, 2 * X[:, 0], np.full(150, 0.1)])[:rows]
    expected = np.linalg.lstsq(x - x.mean(0), VALUES[:rows] - VALUES[:rows].mean(), rcond=1e-10)[0]
    np.testing.assert_allclose(ml.LinearRegression().fit(x, VALUES[:rows]).coef_, expected, atol=1e-8)


def test_least_squares_on_nearly_dependent_columns_of_any_size():
    x = np.vander(np.linspace(100, 200, 300), 8)[:, :-1]
    y = ((x[:, -1] - 150) / 50) ** 7
    np.testing.assert_allclose(ml.LinearRegression().fit(x, y).predict(x), y, atol=1e-7)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("algorithm", ["logistic_regression", "linear_svm", "mlp_classifier"])
def test_defaults_converge_on_unscaled_data(algorithm):
    x, y = datasets.load_breast_cancer(return_X_y=True)
    x = x * np.logspace(-3, 4, 30)
    assert ml.fit(algorithm, x, y).score(x, y) > 0.95


@pytest.mark.parametrize(
    ("metric", "scorer"),
    [("accuracy", "accuracy"), ("macro_f1", "f1_macro"), ("r2", "r2"), ("rmse", "neg_root_mean_squared_error")],
)
def test_cross_validate_has_scikit_learns_folds_and_metrics(metric, scorer):
    algorithm, y = ("ridge", VALUES) if metric in ("r2", "rmse") else ("gaussian_nb", NAMES)
    folds = model_selection.KFold(4, shuffle=True, random_state=42)
    expected = model_selection.cross_val_score(pair(algorithm)[1], X, y, cv=folds, scoring=scorer).mean()
    assert ml.cross_validate(algorithm, FRAME, y, 4, metric) == pytest.approx(expected)


def test_inside_a_pipeline_and_a_grid_search_which_then_imports():
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), ml.PCA(3), ml.LogisticRegression())
    search = model_selection.GridSearchCV(steps.set_output(transform="pandas"), {"logisticregression__C": [1e-4, 10]})
    assert search.fit(FRAME, NAMES).best_params_ == {"logisticregression__C": 10}
    np.testing.assert_array_equal(ml.predict(search, FRAME), search.predict(FRAME))


def test_without_scikit_learn(tmp_path):
    bc.save(tmp_path / "tree.basalt", ml.fit("decision_tree_classifier", X, NAMES))
    bc.save(tmp_path / "kmeans.basalt", ml.fit("kmeans", X, n_clusters=3))
    script = """
import sys
sys.modules.update(sklearn=None, scipy=None, pandas=None)
import basalt_compile as bc
tree, row = bc.load("tree.basalt"), [[5, 3, 1, 0]]
bc.save("again.basalt", bc.load("kmeans.basalt"))
print(tree.predict(row), bc.load("again.basalt").transform(row).shape)
for call in (lambda: bc.ml.fit("ridge", row, [0]), lambda: tree.fit(row, [0]), lambda: tree.score(row, [0])):
    try:
        call()
    except bc.UnsupportedError as error:
        print(error)
"""
    output = run_python("-c", script, cwd=tmp_path)
    assert "['setosa'] (1, 3)" in output
    assert output.count("'sklearn' extra") == 3


def test_a_model_outlives_its_context_and_a_failed_refit():
    with bc.Basalt(1):
        model = ml.fit("ridge", X, VALUES)
        expected = model.predict(X)
    with pytest.raises(bc.ParameterError, match="missing target"):
        model.fit(X[:, :2], VALUES * np.nan)
    np.testing.assert_array_equal(model.predict(X), expected)
    assert ml.fit("ridge", X, -VALUES)._function("predict").source == model._function("predict").source


def test_a_damaged_description_is_refused():
    description, arrays, _ = persistence.describe(ml.fit("ridge", X, VALUES))
    for fitted in ({"__class__": 1}, {"coef_": "text"}, {"n_features_in_": 5}):
        with pytest.raises(bc.ParameterError, match="damaged"):
            persistence.restore(description | {"fitted": description["fitted"] | fitted}, arrays, {})


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ml.fit("ridge", X), "needs targets"),
        (lambda: ml.fit("gaussian_nb", X[:3], ["a", np.nan, "b"]), "missing target .* row 1"),
        (lambda: ml.fit("gaussian_nb", X[:3], pd.array(["a", "b", None], "string")), "missing target .* row 2"),
        (lambda: ml.fit("ridge", X, VALUES[1:]), "each of the 150 rows"),
        (lambda: ml.fit("gaussian_nb", X, VALUES), "continuous"),
        (lambda: ml.fit("ridge", FRAME.assign(age=np.nan), VALUES), "NaN in row 0, column 'age'"),
        (lambda: ml.fit("ridge", FRAME.assign(kind=NAMES), VALUES), "'setosa' in column 'kind'"),
        (lambda: ml.fit("ridge", X, VALUES).predict(X[:, :3]), "3 features, but Ridge is expecting 4"),
        (lambda: ml.fit("ridge", FRAME, VALUES).predict(FRAME.iloc[:, ::-1]), "same order"),
        (lambda: ml.fit("ridge", FRAME, VALUES).predict(FRAME.iloc[:, 1:]), "sepal length .* are missing"),
        (lambda: ml.fit("ridge", X, VALUES, alpah=1), "Invalid parameter 'alpah'"),
        (lambda: ml.fit("lasso", X, VALUES), "no algorithm 'lasso'"),
        (lambda: ml.Ridge().predict(X), "not fitted"),
        (lambda: ml.predict(ml.fit("pca", X), X), "transform"),
        (lambda: ml.cross_validate("ridge", X, VALUES, 1, "r2"), "folds must be"),
        (lambda: ml.cross_validate("ridge", X, VALUES, 151, "rmse"), "folds must be"),
        (lambda: ml.cross_validate("ridge", X, VALUES, 2.5, "r2"), "folds must be"),
        (lambda: ml.cross_validate("ridge", X, VALUES, 3, "accuracy"), "metric for regression"),
        (lambda: ml.cross_validate("kmeans", X, Y, 3, "accuracy"), "unsupervised"),
    ],
)
def test_errors_name_the_cause(call, cause):
    with pytest.raises((bc.ParameterError, bc.ShapeError), match=cause):
        call()


def test_predictions_follow_an_attribute_that_is_assigned():
    rows, targets = np.array([[0.0], [1], [3]]), np.array([0.0, 2, 6])
    neighbors, line = ml.KNeighborsRegressor(1).fit(rows, targets), ml.LinearRegression().fit(rows, targets)
    for model in (neighbors, line):
        assert model.predict([[3]]) == pytest.approx([6])
    neighbors.n_neighbors = 2
    line.intercept_ -= 2
    for model in (neighbors, line):
        assert model.predict([[3]]) == pytest.approx([4])
