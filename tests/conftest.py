import os
from pathlib import Path

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import program

# With this naming a file, a run adds the tests that pass to it, and leaves out those that are there already.
PASSED = os.environ.get("BASALT_TEST_PASSED")


def pytest_collection_modifyitems(config, items):
    if PASSED and Path(PASSED).exists():
        passed = set(Path(PASSED).read_text(encoding="utf-8").splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter, config):
    if PASSED and not hasattr(config, "workerinput"):
        with open(PASSED, "a", encoding="utf-8") as file:
            file.writelines(f"{report.nodeid}\n" for report in terminalreporter.getreports("passed"))


@pytest.fixture(autouse=True)
def _seeded_and_verified():
    bc.seed(0)
    with program.using(verify=True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
