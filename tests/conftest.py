import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import program


@pytest.fixture(autouse=True)
def _seeded_and_verified():
    bc.seed(0)
    with program.using(verify=True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
