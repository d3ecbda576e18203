import numpy as np
import pytest

from benchmarks import frameworks
from benchmarks.workloads import AWKWARD
from tests.support import needs_module


@pytest.mark.parametrize("name", [name for name, workload in AWKWARD.items() if workload.model and not workload.int8])
def test_each_workload_gives_pytorchs_answers(name):
    needs_module("torch")
    workload = AWKWARD[name]
    ours, theirs = frameworks.basalt(workload, 2, named=True), frameworks.pytorch(workload, 1)
    for batch in workload.batches(3):
        expected = theirs(*batch)
        np.testing.assert_allclose(ours(*batch), expected, rtol=0, atol=1e-4 * np.abs(expected).max())
