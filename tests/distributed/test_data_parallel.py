import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, needs_module, needs_program, run_python

JOBS = Path(__file__).with_name("jobs.py")
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,vader",  # shared memory alone
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}


def on_two_ranks(*arguments):
    needs_module("mpi4py")
    launcher = [needs_program("mpirun"), "--oversubscribe", "--bind-to", "none", "--timeout", "300", "-n", "2"]
    environment = {**os.environ, **OPEN_MPI, "PYTHONPATH": str(ROOT), "BASALT_NUM_THREADS": "1"}
    done = subprocess.run([*launcher, sys.executable, *arguments], capture_output=True, text=True, env=environment)
    assert "time limit" not in done.stdout + done.stderr, "the job hung"
    return done


def test_two_ranks_match_one_share_state_and_recover_together(tmp_path):
    done = on_two_ranks(JOBS, "succeeds", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("largest difference") == 2


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ("fails_at_start", "no data here"),
        ("raises", "ZeroDivisionError"),
        ("exits", "rank 1 has exited"),
        ("is_killed", "signal 9"),
        ("has_fewer_batches", "with step.join()"),
    ],
)
def test_a_rank_that_fails_ends_the_job(job, cause):
    done = on_two_ranks(JOBS, job)
    assert done.returncode != 0
    assert cause in done.stderr


REPORTS_A_WEIGHT = """
import basalt_compile as bc
from basalt_compile import distributed, optim

x, scale = bc.input("x", ("batch",)), bc.parameter(3.0)
step = distributed.data_parallel([x], [(x * scale).mean(), scale], optimizer=optim.SGD([scale], 0.5))
print(" ".join(map(str, [*step([1, 3]), scale.numpy()])))
"""


def test_a_weight_among_the_outputs_gives_its_value_before_the_step():
    done = on_two_ranks("-c", REPORTS_A_WEIGHT)
    assert done.stdout.count("6.0 3.0 2.0") == 2, done.stdout + done.stderr


def test_the_mpi_example():
    done = on_two_ranks(ROOT / "examples" / "data_parallel.py")
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) > 0.9


def test_the_dask_example():
    needs_module("distributed")
    assert "equal to one call on all rows: True" in run_python(ROOT / "examples" / "dask_scoring.py")
