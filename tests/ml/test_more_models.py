"""Calibration, isolation forests, support vectors, and transformers of distributions, against scikit-learn."""

import numpy as np
import pytest
from sklearn import ensemble, linear_model, naive_bayes, svm
from sklearn import preprocessing as pre
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline, make_union

import basalt_compile as bc
from tests.ml.counterparts import only_in_ci
from tests.ml.pumps import NEW, TABLE, THREE, TWO, VALUES, assert_same, imported

pytestmark = pytest.mark.filterwarnings("ignore")
GAPS, NEW_GAPS = (each[["temp", "vib", "rpm"]].to_numpy() / [20, 2, 1000] - [2, 0, 0] for each in (TABLE, NEW))
X, ROWS = np.nan_to_num(GAPS), np.nan_to_num(np.vstack([GAPS, NEW_GAPS]))


def slow(*values):
    return pytest.param(*values, marks=only_in_ci)


@pytest.mark.parametrize("dtype", ["f8", slow("f4")])
def test_bins_and_quantiles_have_the_bits_of_scikit_learn(dtype):
    steps = make_union(
        pre.KBinsDiscretizer(encode="ordinal"),
        pre.KBinsDiscretizer([2, 9, 4], strategy="uniform", encode="onehot-dense", dtype=np.float32),
        pre.QuantileTransformer(n_quantiles=50),
    )
    assert_same(steps.fit(X.astype(dtype)), ROWS.astype(dtype), "transform", 0)


def test_powers_and_normal_quantiles():
    positive = make_column_transformer((pre.PowerTransformer("box-cox", standardize=False), [1, 2]))
    steps = make_union(pre.PowerTransformer(), pre.QuantileTransformer(output_distribution="normal"), positive)
    function = assert_same(steps.fit(GAPS), np.vstack([GAPS, NEW_GAPS]), "transform", 1e-11)
    with pytest.raises(bc.ParameterError, match="only positive"):
        function(-X)


@pytest.mark.parametrize(
    ("model", "method", "y"),
    [
        (naive_bayes.GaussianNB(), "isotonic", THREE),
        (svm.LinearSVC(), "sigmoid", TWO),
        slow(naive_bayes.GaussianNB(), "temperature", TWO),
        slow(linear_model.RidgeClassifier(), "temperature", THREE),
        slow(FrozenEstimator(ensemble.RandomForestClassifier(3).fit(X, TWO)), "isotonic", TWO),
    ],
)
def test_calibration(model, method, y):
    assert_same(CalibratedClassifierCV(model, method=method, cv=2).fit(X, y), ROWS, "predict_proba")


def test_the_folds_of_a_calibration_may_know_different_categories():
    columns = make_column_transformer((pre.OneHotEncoder(handle_unknown="ignore"), ["site"]))
    model = CalibratedClassifierCV(make_pipeline(columns, linear_model.LogisticRegression()), cv=2)
    table = TABLE.assign(site=["Aachen", *TABLE.site[1:-1], "Rome"])
    assert_same(model.fit(table, TWO), NEW, "predict_proba")


@pytest.mark.parametrize("options", [{"max_features": 2, "contamination": 0.1}, slow({"max_samples": 1}), slow({})])
def test_isolation_forests(options):
    model = ensemble.IsolationForest(n_estimators=9, random_state=0, **options).fit(GAPS)
    assert_same(model, NEW_GAPS, "decision_function")
    assert_same(model, NEW_GAPS, "predict")


@pytest.mark.parametrize(
    ("model", "y", "methods"),
    [
        (svm.SVC(probability=True), THREE, "predict predict_proba"),
        slow(svm.SVC(kernel="poly", coef0=1, probability=True), TWO, "predict decision_function predict_proba"),
        slow(svm.NuSVC(nu=0.1, break_ties=True), np.arange(300) % 5, "predict decision_function"),
        slow(svm.SVC(kernel="linear", decision_function_shape="ovo"), THREE, "decision_function"),
        slow(svm.SVR(kernel="sigmoid"), VALUES, "predict"),
        slow(svm.OneClassSVM(), None, "predict score_samples"),
    ],
)
def test_support_vectors(model, y, methods):
    for method in methods.split():
        assert_same(model.fit(X, y), ROWS, method)


def test_a_kernel_of_the_users_own_is_refused():
    with pytest.raises(bc.UnsupportedError, match="kernel 'precomputed'"):
        imported(svm.SVC(kernel="precomputed").fit(X @ X.T, TWO))
