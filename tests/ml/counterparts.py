"""Each of Basalt's estimators beside scikit-learn's of the same name."""

import os

import pytest
from sklearn.utils import all_estimators

from basalt_compile.ml.algorithms import ESTIMATORS

_CLASSES = dict(all_estimators())
only_in_ci = pytest.mark.skipif(not os.environ.get("CI"), reason="slow: set CI=1 to run it")


def pair(algorithm, **options):
    ours = ESTIMATORS[algorithm]
    return ours(**options), _CLASSES[ours.__name__](**options)
