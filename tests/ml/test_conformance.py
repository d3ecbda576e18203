"""scikit-learn's own checks, and scores beside its estimators on its bundled data."""

import numpy as np
import pytest
from sklearn import datasets
from sklearn.model_selection import KFold, cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from basalt_compile import ml
from tests.ml.counterparts import only_in_ci, pair

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = {"classification": ("iris", "wine", "breast_cancer"), "regression": ("diabetes",)}
SAMPLED = {"check_sample_weight_equivalence_on_dense_data": "as in scikit-learn: weights change the random draws"}
EXPECTED_FAILURES = {name: SAMPLED for name in ml.Algorithm if name.startswith(("random_forest", "gradient_boosting"))}


def load(name):
    return getattr(datasets, f"load_{name}")(return_X_y=True)


@pytest.mark.parametrize(
    "algorithm", [pytest.param(name, marks=() if name == "ridge" else only_in_ci) for name in ml.Algorithm]
)
def test_check_estimator(algorithm):
    estimator, _ = pair(algorithm, **({"n_estimators": 5} if algorithm in EXPECTED_FAILURES else {}))
    results = check_estimator(estimator, expected_failed_checks=EXPECTED_FAILURES.get(algorithm), on_fail=None)
    assert len(results) > 30
    assert not [(each["check_name"], each["exception"]) for each in results if each["status"] == "failed"]


def score_cases():
    for algorithm in ml.Algorithm:
        grown = any(word in algorithm for word in ("tree", "forest", "boosting"))
        # scikit-learn grows the trees itself, so one data set shows that they are the same; see also test_estimators.
        for data in DATA.get(algorithm.task, ())[: 1 if grown else None]:
            quick = data in ("wine", "diabetes") and not grown and "mlp" not in algorithm
            yield pytest.param(algorithm, data, marks=() if quick else only_in_ci)


@pytest.mark.parametrize(("algorithm", "data"), list(score_cases()))
def test_cross_validated_score_over_five_seeds(algorithm, data):
    scores = []
    for seed in range(5):
        seeded = {"random_state": seed} if "random_state" in pair(algorithm)[0].get_params() else {}
        folds = KFold(3, shuffle=True, random_state=seed)
        models = pair(algorithm, **seeded)
        scores.append([cross_val_score(model, *load(data), cv=folds, error_score="raise").mean() for model in models])
    ours, theirs = np.mean(scores, 0)
    print(algorithm, data, ours, theirs)
    assert ours >= theirs - 0.01


@pytest.mark.parametrize(
    "data", ["wine", *(pytest.param(d, marks=only_in_ci) for d in ("iris", "breast_cancer", "digits"))]
)
def test_inertia_and_explained_variance(data):
    x, y = load(data)
    runs = [pair("kmeans", n_clusters=len(set(y)), n_init=10, random_state=seed) for seed in range(5)]
    ours, theirs = np.mean([[model.fit(x).inertia_ for model in models] for models in runs], 0)
    assert ours <= 1.01 * theirs
    ours, theirs = (model.fit(x).explained_variance_ for model in pair("pca", n_components=3))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
