import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import optim, saving
from tests.support import ROOT
from tests.training.runs import FIRST_IS_BEST, X, Y, run
from tests.training.test_fit import make_step


@pytest.fixture(scope="module")
def whole():
    return run()


@pytest.fixture(scope="module")
def killed(whole, tmp_path_factory):
    path = tmp_path_factory.mktemp("killed") / "run"
    assert subprocess.run([sys.executable, "-m", "tests.training.runs", path], cwd=ROOT).returncode == -signal.SIGKILL
    return path


@pytest.fixture
def _ctrl_c_works():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def test_a_run_that_is_killed_within_an_epoch_ends_with_the_same_bits(whole, killed, tmp_path):
    path = shutil.copy(killed, tmp_path)
    _, progress = saving.read(killed.read_bytes(), "")
    assert (len(progress["history"]), progress["epoch"]["batches"], progress["best"]["epoch"]) == (1, 3, 0)
    assert run(seed=1, checkpoint=path, resume=True) == whole
    assert run(seed=2, checkpoint=path, resume=True) == whole  # with nothing left to do
    assert run(checkpoint=shutil.copy(killed, tmp_path), resume=True, **FIRST_IS_BEST) == run(**FIRST_IS_BEST) != whole


@pytest.mark.usefixtures("_ctrl_c_works")
def test_so_does_one_that_is_interrupted_or_made_longer(whole, tmp_path):
    options = {"checkpoint": tmp_path / "run", "resume": True}
    assert run({1: signal.SIGINT}, **options)[0].interrupted
    run(epochs=2, **options)
    assert run({7: signal.SIGINT}, **options)[0].interrupted
    assert run(**options) == whole


@pytest.mark.usefixtures("_ctrl_c_works")
def test_batches_with_a_state_come_as_they_would_have(tmp_path):
    class Drawn:
        def __init__(self):
            self.state = {"passes": np.zeros(1, int), (1, 2): np.float32(3)}

        def __iter__(self):
            self.state["passes"] += 1
            rows = np.random.default_rng(self.state["passes"]).integers(len(X), size=(5, 4))
            return zip(X[rows], Y[rows] * self.state[1, 2], strict=True)

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    options = {"checkpoint": tmp_path / "run", "resume": True}
    assert run({4: signal.SIGINT}, Drawn(), **options)[0].interrupted
    assert run(data=Drawn(), **options) == run(data=Drawn())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"batch_size": 6},
            "23 shuffled rows in batches of 5, so it cannot go on with 23 shuffled rows in batches of 6",
        ),
        ({"scheduler": None}, r"schedulers \['OneCycleLR', 'Signalling'\], but this one has \[\]"),
        ({"scheduler": type("Own", (), {"step": int})()}, "Own needs the methods state_dict"),
    ],
)
def test_another_run_is_refused_and_the_file_stays(changes, cause, killed):
    before = killed.read_bytes()
    with pytest.raises(bc.ParameterError, match=cause):
        run(checkpoint=killed, resume=True, **changes)
    assert killed.read_bytes() == before


def test_a_loaded_step_resumes_but_another_step_and_a_plain_file_do_not(tmp_path, killed):
    def fit(step, epochs, path=tmp_path / "run", **options):
        options |= {"scheduler": optim.StepLR(step.optimizer, 1, 0.5), "checkpoint": path, "resume": True}
        return bc.fit(step, [(X[:, :2], Y)], epochs=epochs, **options)

    expected = fit(make_step(), 3, tmp_path / "whole")
    bc.seed(0)
    fit(make_step(), 1)
    assert fit(bc.load(tmp_path / "run"), 3) == expected
    with pytest.raises(bc.ParameterError, match="lacks the best epoch's weights"):
        fit(make_step(), 4, keep_best=True)
    with pytest.raises(bc.ParameterError, match="it has AdamW and AveragedModel where this one has SGD"):
        fit(make_step(), 1, killed)
    bc.save(tmp_path / "run", make_step())
    with pytest.raises(bc.ParameterError, match="without resume"):
        fit(make_step(), 1)
