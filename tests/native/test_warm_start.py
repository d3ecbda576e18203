"""A warm start skips the compiler's stages, but never gives the code of another graph or of another Basalt."""

import os
import pty
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn, program, sources
from basalt_compile.folders import cache_folder
from basalt_compile.frontend.specification import Specification
from basalt_compile.frontend.tensor import lift
from basalt_compile.graph.node import OPS
from basalt_compile.native import cache
from basalt_compile.native.manifests import Key
from basalt_compile.ops.elementwise import elementwise
from basalt_compile.targets import TARGETS
from basalt_compile.targets.microkernels import MICROKERNELS
from tests.support import ROOT, run_python


@pytest.fixture(autouse=True)
def generated(monkeypatch):
    """It gains an item whenever the stages run, as they always do under the verifier."""
    runs, generate = [], program.generate
    monkeypatch.setattr(program, "generate", lambda *given, **named: runs.append(1) or generate(*given, **named))
    with program.using(verify=False):
        yield runs


def key(inputs, outputs, flush=False, **overrides):
    options = replace(program.current_options(), **overrides)
    found = Key.of(Specification.of(bc.Graph(inputs, outputs)).computation, options, flush)
    return found and found.name


def test_a_warm_function_has_its_own_variables_checks_and_sizes(generated, rng):
    def trainer(seed):
        bc.seed(seed)
        x, labels = bc.input("x", ("batch", "time", 4)), bc.input("labels", ("batch",), "int64")
        frozen, cell = nn.Linear(4, 32), nn.GRU(32, 3)
        loss = bc.cross_entropy(cell(frozen(x))[0][:, 1], labels)
        return bc.compile([x, labels], loss, optimizer=bc.optim.SGD(cell.parameters(), 0.5))

    trainer(0)
    generated.clear()
    warm, x = trainer(1), rng.standard_normal((2, 5, 4), np.float32)
    losses = [warm(x, [0, 2]) for _ in range(3)]
    with pytest.raises(bc.BasaltError, match="label"):
        warm(x, [0, 3])
    with pytest.raises(bc.ShapeError):
        warm(x[:, :1], [0, 2])
    assert not generated
    with program.using(verify=True):
        cold = trainer(1)
    assert [cold(x, [0, 2]) for _ in range(3)] == losses
    assert warm.memory.workspace_bytes(batch=7, time=9) == cold._executable.program.run.schedule.memory.workspace_bytes(
        {"batch": 7, "time": 9}
    )
    assert warm.source == cold.source == warm.source_path.read_text()


def test_whatever_may_change_the_code_changes_the_key(monkeypatch):
    x, y, weights = bc.input("x", ("n", 4)), bc.input("y", ("n", 4)), np.ones((4, 100_000), np.float32)
    changed, (p, q) = weights.copy(), (bc.parameter(np.ones(4), "p") for _ in range(2))
    changed[2, 777] = 2
    alike = [bc.input("x", *rest) for rest in ([("m", 4)], [(3, 4)], [("n", 4), "float16"], [("n", 4), "bfloat16"])]
    keys = [
        *(key([x, y], z) for z in (x - y, y - x, x + y, x + 0.0, x + -0.0, x.sum(0), x.sum(1), [x, y], [y, x])),
        key([y, x], x - y),
        *(key([x], z) for z in (x @ bc.constant(weights), x @ bc.constant(changed), x * p * p, x * p * q)),
        *(key([x], x * each) for each in (p, bc.parameter(np.ones(4), "other"), bc.state(np.ones(4), "p"))),
        *(key([each], -each) for each in (x, y, *alike)),
        key([x], -x, flush=True),
        key([x], -x, target=replace(TARGETS["portable"], lanes=2)),
        key([x], -x, skipped=frozenset({"fuse"})),
        key([x], x * p, volatile=frozenset({p._node})),
    ]
    MICROKERNELS.append(MICROKERNELS[0])
    keys.append(key([x], -x))
    MICROKERNELS.pop()
    monkeypatch.setenv("CFLAGS", "-O1")
    keys.append(key([x], -x))
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert key([x], x * q) == key([x], x * p)


def test_the_stages_read_nothing_that_the_key_leaves_out():
    """That is the environment, the machine, and a variable's value."""
    outside = re.compile(
        r"\b(environ|getenv|ContextVar|usable_cpus|platform)\b|\[\"variable\"\]\.(read|frozen|version)"
    )
    stages = ("passes", "schedule", "kernels", "codegen", "targets")
    paths = [path for stage in stages for path in (ROOT / "basalt_compile" / stage).rglob("*.py")]
    assert [path for path in paths if outside.search(path.read_text(encoding="utf-8"))] == []


def test_sizes_that_depend_on_data_start_warm(generated):
    def positive():
        x = bc.input("x", ("n",))
        return bc.compile([x], x[x > 0][:, None] - x[x < 0])

    positive()
    generated.clear()
    assert positive()([1, -2, 3]).tolist() == [[3], [5]]
    assert not generated


def test_a_users_primitive_has_no_key():
    x, own = bc.input("x", ()), lift(elementwise("own", np.cbrt, c="cbrt{f}({0})", gradient=lambda g, y, x: g))
    del OPS["own"]
    assert key([x], own(x)) is None


def test_a_damaged_manifest_or_a_missing_library_is_made_again(generated, tmp_path, monkeypatch):
    bc.parameter(0.0)  # loads the runtime from the usual cache
    monkeypatch.setenv("BASALT_CACHE_DIR", str(tmp_path))
    x = bc.input("x", ())
    shutil.rmtree(bc.compile([x], x + 1).source_path.parent)
    assert bc.compile([x], x + 1)(3) == 4
    (manifest,) = cache_folder().glob(f"*/{cache.MANIFEST}")
    manifest.write_bytes(manifest.read_bytes()[:-9])
    assert [bc.compile([x], x + 1)(3) for _ in range(2)] == [4, 4]
    assert len(generated) == 3


def test_a_new_process_imports_no_compiler_until_basalt_itself_changes(tmp_path):
    for folder in ("basalt_compile", "templates", "runtime_c"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    script = """
import pathlib, sys, time
import basalt_compile as bc
assert "numpy" not in sys.modules
if sys.argv[1:]:
    pathlib.Path(sys.argv[1]).touch()
    time.sleep(1.1)
x = bc.input("x", ("n",))
print(bc.compile([x], x * 2)([3]), any(name in sys.modules for name in ("networkx", "jinja2", "rich")))
"""

    def run(*arguments, seed=0):
        return run_python("-c", script, *arguments, cwd=tmp_path, PYTHONHASHSEED=seed).split()

    time.sleep(1)
    run()
    assert run(seed=1) == ["[6.]", "False"]
    edited = tmp_path / "basalt_compile/errors.py"
    edited.write_text(f"{edited.read_text()}# {time.time()}\n")
    # A file that changes under a process leaves it unable to say which Basalt made its code.
    assert run(edited) == run() == ["[6.]", "True"]


@pytest.mark.parametrize("name", ["passes/simplify.py", "kernels/loop.c.j2", "basalt_math.h"])
def test_the_digest_covers_code_templates_and_headers(name, monkeypatch):
    read, before = Path.read_bytes, sources.digest()
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path).swapcase() if path.match(name) else read(path))
    assert sources.digest.__wrapped__() != before


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_packed_weights_are_in_memory_once_and_stay_whole(tmp_path):
    def weights():
        return np.random.default_rng(0).integers(-9, 9, (4096, 4096), np.int8).astype(np.float32)

    x, ones, expected = bc.input("x", (2, 4096)), np.ones((2, 4096), np.float32), weights().sum(0)
    graph = bc.Graph([x], x @ bc.constant(weights()))
    with program.using(skipped=frozenset({"freeze"})):
        earlier = bc.compile(graph)  # which reads the weights where they are now
    packed = bc.compile(graph)
    np.testing.assert_array_equal(earlier(ones)[0], expected)
    before = resident_bytes()
    del earlier
    np.testing.assert_array_equal(packed(ones)[0], expected)
    assert resident_bytes() - before < weights().nbytes / 2
    bc.save(tmp_path / "model.basalt", graph)
    np.testing.assert_array_equal(bc.compile(bc.load(tmp_path / "model.basalt"))(ones)[0], expected)


def test_a_long_compile_shows_progress_only_on_a_terminal():
    script = """
import time
import rich.progress
from basalt_compile import progress
progress.QUIET_SECONDS = 0.3
with progress.shown("short"):
    pass
with progress.shown("long"):
    progress.report("compiling C", 1, 4)
    time.sleep(1)
"""
    ours, theirs = pty.openpty()
    command, environment = [sys.executable, "-c", script], os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm"}
    subprocess.run(command, stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "Basalt: compiling C" in shown
    assert "short" not in shown
    assert not subprocess.run(command, capture_output=True, env=environment, check=True).stderr
