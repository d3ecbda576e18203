"""What tests in every area share."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from basalt_compile.kernels.movement.indexed import Scatter

ROOT = Path(__file__).parent.parent


def unavailable(reason):
    """Skip a test for want of something; but CI installs everything, so there it fails."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def needs_module(name):
    try:
        module = importlib.import_module(name)
    except ImportError:
        module = None
    # Any folder on the path imports as an empty package, as the `build` that `make demo` writes does.
    is_real = module is not None and (module.__spec__.origin or not (ROOT / name).is_dir())
    return module if is_real else unavailable(f"needs the Python package {name}")


def needs_program(name):
    return shutil.which(name) or unavailable(f"needs the program {name}")


def plans_of(function, kind=object):
    """The plan of each step of a compiled function, or of those of one kind."""
    steps = function._executable.program.run.steps
    return [step.kernel.plan for step in steps if isinstance(step.kernel.plan, kind)]


def writes_in_place(function, count):
    """Whether all that writes tensors of so many elements are scatters that leave the rest of them alone."""
    steps = function._executable.program.run.steps
    plans = [step.kernel.plan for step in steps if any(member.node.count == count for member in step.group.stored)]
    return bool(plans) and all(isinstance(plan, Scatter) and not plan.copies for plan in plans)


def run_python(*arguments, timeout=600, cwd=None, **environment):
    """Run Python in a new process that imports this checkout, and return what it printed."""
    variables = {**os.environ, "PYTHONPATH": str(ROOT), **{name: str(value) for name, value in environment.items()}}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, cwd=cwd, env=variables, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
