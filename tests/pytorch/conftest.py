import warnings

import pytest


@pytest.fixture(autouse=True)
def _seeded_and_quiet():
    import torch

    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        yield
