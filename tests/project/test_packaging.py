import pytest

from tests.support import ROOT, needs_module, needs_program, run_python

TRAINING = """
import numpy as np
import basalt_compile as bc
from basalt_compile import nn, optim

x, y, net = bc.input("x", ("n", 3)), bc.input("y", ("n", 1)), nn.Linear(3, 1)
step = bc.compile([x, y], bc.mse(net(x), y), optimizer=optim.SGD(net.parameters(), 0.2))
rows = np.random.default_rng(0).normal(size=(32, 3))
print([step(rows, rows.sum(1, keepdims=True)) for _ in range(100)][-1], bc.__file__)
"""


def wheel(folder):
    run_python("-m", "build", "--outdir", folder, ROOT)  # by way of the source distribution
    return next(folder.glob("*.whl"))


def repository(folder):
    needs_program("git")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, repository])
def test_an_installation_outside_the_checkout_trains(source, tmp_path):
    needs_module("build")
    home = tmp_path / "installed"
    run_python("-m", "pip", "install", "--quiet", "--no-deps", "--target", home, source(tmp_path))
    loss, path = run_python("-c", TRAINING, cwd=tmp_path, PYTHONPATH=home).split(maxsplit=1)
    assert float(loss) < 1e-6
    assert path.startswith(str(home))
    assert "export" in run_python(home / "bin" / "basalt", "--help", cwd=tmp_path, PYTHONPATH=home)


def test_a_folder_of_the_checkout_is_not_taken_for_a_package(monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    with pytest.raises(pytest.skip.Exception, match="needs the Python package templates"):
        needs_module("templates")
