"""Generated programs, the runtime and the pool, as standalone programs under ASan, UBSan and TSan."""

import os
import platform
import subprocess

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import program
from basalt_compile.frontend import feeds
from basalt_compile.graph import dtypes
from basalt_compile.kernels.attention import Backward
from basalt_compile.kernels.product.plans import ByPanels, ByRows
from basalt_compile.native.toolchain import toolchain
from basalt_compile.ops import leaves
from basalt_compile.targets import TARGETS
from tests.differential.drawing import draw_scripts
from tests.differential.networks import draw_networks, eager_to_chain
from tests.differential.scripts import Build
from tests.ops.cases import SCALAR_CASES, VECTOR_CASES
from tests.support import ROOT, needs_program, plans_of

MEMORY = "address,undefined,float-cast-overflow"
pytestmark = pytest.mark.skipif(not os.environ.get("CI"), reason="slow, and needs gcc's sanitizers: set CI=1")


def first_value(node):
    if leaves.is_variable(node):
        return node.attrs["variable"].read()
    return node.attrs["data"].array if node.op is leaves.CONSTANT else np.zeros(node.shape, node.dtype)


def describe(function, arrays, calls):
    """The text of model.h, the bytes that the harness reads, and each output with the bytes set aside for it."""
    executable = function._executable
    built = executable.program
    computation, prepare = built.run.schedule.computation, built.prepare
    dims = feeds.read_dimensions(computation.inputs, [array.shape for array in arrays])
    written = {variable for variable, _ in computation.updates}
    sources = program.variables_of(prepare.schedule.computation) if prepare else []
    stored = {node: first_value(node) for node in built.module.stored}
    outputs, extent = function(*arrays), executable.extent(dims)  # the call shows how much room found sizes need
    rooms = [array.nbytes for array in extent.new_outputs()]
    sizes = [*(array.nbytes for array in arrays), *rooms]
    limits = [*extent.room.maxima.values(), extent.room.workspace, *rooms] if extent.room else [0]
    rows = [f"{{{value.nbytes}, {int(node in written)}, {int(node in sources)}}}" for node, value in stored.items()]
    header = f"""
enum {{ SLOTS = {len(stored)}, INPUTS = {len(arrays)}, ARRAYS = {len(sizes)}, CALLS = {calls} }};
#define PREPARE {"basalt_prepare" if prepare else "NULL"}
#define PREPARE_BYTES {prepare.schedule.memory.workspace_bytes({}) if prepare else 0}
#define WORKSPACE_BYTES {extent.workspace_bytes}
static const struct {{ size_t bytes; int written, source; }} stored[] = {{{", ".join(rows)}}};
static const size_t array_bytes[] = {{{", ".join(map(str, sizes))}}};
static const int64_t limits[] = {{{", ".join(map(str, limits))}}};
static const int64_t dims[] = {{{", ".join(str(dims[name]) for name in built.run.dimensions)}}};
"""
    return header, b"".join(array.tobytes() for array in (*stored.values(), *arrays)), zip(outputs, rooms, strict=True)


def assert_runs_clean(function, arrays, sanitizer, folder, calls):
    header, data, outputs = describe(function, arrays, calls)
    (folder / "model.h").write_text(header)
    (folder / "program.c").write_text(function.source, encoding="utf-8")
    flags = [*toolchain().command[1:], "-O1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    sources = ["-I.", f"-I{ROOT / 'runtime_c'}", ROOT / "tests/native/harness.c", "program.c"]
    subprocess.run([needs_program("gcc"), *flags, *sources, "-lm", "-o", "harness"], cwd=folder, check=True)
    # The sanitizers' fixed address ranges clash with the widest address randomisation of recent kernels.
    command = [needs_program("setarch"), platform.machine(), "-R", folder / "harness"]
    done = subprocess.run(command, input=data, capture_output=True, timeout=900, check=False)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    place = 0
    for wanted, room in outputs:
        got, wide = np.frombuffer(done.stdout, wanted.dtype, wanted.size, place), dtypes.computing(wanted.dtype)
        np.testing.assert_array_equal(got.astype(wide), wanted.ravel().astype(wide))  # NumPy sees no NaN in bfloat16
        place += room


def compiled_together(scripts, target, call):
    """One function for all the scripts, and the arrays of a call."""
    builds = [Build(script, prefix=f"g{number}") for number, script in enumerate(scripts)]
    fed = {leaf: data(call) for build in builds for kind, leaf, data in build.leaves if kind == "feed"}
    updates = {state: value for build in builds for state, value in build.updates.items()}
    with program.using(target=target):
        function = bc.compile(list(fed), [y for build in builds for y in build.outputs], updates=updates)
    return function, list(fed.values())


@pytest.mark.parametrize("part", range(4))
def test_every_case_and_random_graphs(part, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", needs_program("gcc"))
    scripts = [case.script() for case in (VECTOR_CASES + SCALAR_CASES)[part::4]] + draw_scripts(part, 10)
    assert_runs_clean(*compiled_together(scripts, list(TARGETS.values())[part], part % 2), MEMORY, tmp_path, calls=6)


@pytest.mark.parametrize(("sanitizer", "target"), [(MEMORY, "avx512"), ("thread", "avx2")])
def test_chains(sanitizer, target, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", needs_program("gcc"))
    function, arrays = compiled_together(draw_networks(0, 6), eager_to_chain(monkeypatch, target, 65536), 0)
    chains = function._executable.program.run.schedule.chains.values()
    assert any(link.span.low < 0 for chain in chains for link in chain.links), "no slice needs its neighbour's rows"
    assert_runs_clean(function, arrays, sanitizer, tmp_path, calls=6)


@pytest.mark.parametrize("rows", [5, 7, 143])
def test_specialised_tiles_read_no_row_past_the_last(rows, tmp_path, monkeypatch, rng):
    monkeypatch.setenv("CC", needs_program("gcc"))
    x, y = bc.input("x", ("n", 600)), bc.input("y", (515, 512))
    products = [x @ bc.parameter(rng.standard_normal((600, columns))) for columns in (20, 128)]
    with program.using(target=TARGETS["avx2"]):
        function = bc.compile([x, y], [*products, y[:, 7:].T @ y])
    assert plans_of(function, ByRows)[0].left_copy
    assert any(plan.tiles[-1].tile.strides.rows == 600 for plan in plans_of(function, ByPanels))
    arrays = [rng.standard_normal(shape, "f") for shape in ((rows, 600), (515, 512))]
    assert_runs_clean(function, arrays, MEMORY, tmp_path, calls=2)


@pytest.mark.parametrize("batch", [1, 5, 170])
def test_updates_by_rows_and_copied_panels_stay_within_their_operands(batch, tmp_path, monkeypatch, rng):
    monkeypatch.setenv("CC", needs_program("gcc"))
    x = bc.input("x", ("n", 131))
    first, second = (bc.parameter(rng.standard_normal(shape) / 20) for shape in ((131, 1104), (1104, 21)))
    y = bc.tanh(x @ first) @ second
    with program.using(target=TARGETS["avx2"]):
        function = bc.compile([x], [y.mean(), y], optimizer=bc.optim.Adam([first, second]))
    assert plans_of(function, ByRows)
    assert any(plan.rows_to_copy for plan in plans_of(function, ByPanels))
    assert_runs_clean(function, [rng.standard_normal((batch, 131), "f")], MEMORY, tmp_path, calls=2)


def test_the_carried_totals_stay_within_a_task_s_sums(tmp_path, monkeypatch, rng):
    monkeypatch.setenv("CC", needs_program("gcc"))
    x = bc.input("x", ("n", 128))
    with program.using(target=TARGETS["avx2"]):
        function = bc.compile([x], [x[:, :123].T @ bc.relu(x), x.T @ x[:, :70], x[:, :2].T @ x])
    assert all(plan.depth.carry_period for plan in plans_of(function, ByRows))
    assert_runs_clean(function, [rng.standard_normal((33_000, 128), "f")], MEMORY, tmp_path, calls=1)


@pytest.mark.parametrize("length", [17, 50])
def test_attention_reads_only_its_operands(length, tmp_path, monkeypatch, rng):
    monkeypatch.setenv("CC", needs_program("gcc"))
    q = bc.input("q", (2, "n", 25))
    attended = bc.attention(q, q, q, causal=True)
    function = bc.compile([q], [attended, bc.grad((attended * q).sum(), q)])
    assert plans_of(function, Backward)
    assert_runs_clean(function, [rng.standard_normal((2, length, 25), "f")], MEMORY, tmp_path, calls=2)


@pytest.mark.parametrize("sanitizer", [MEMORY, "thread"])
@pytest.mark.parametrize("training", [True, False])
def test_a_network(training, sanitizer, tmp_path, monkeypatch, rng):
    monkeypatch.setenv("CC", needs_program("gcc"))
    x, labels = bc.input("x", ("n", 3, 12, 12)), bc.input("labels", ("n",), "int64")
    weights = [bc.parameter(rng.standard_normal(shape) / 20) for shape in ((17, 3, 3, 3), (612, 70), (70, 10))]
    hidden = bc.max_pool2d(bc.relu(bc.conv2d(x, weights[0], padding=1)), 2).reshape("n", -1) @ weights[1]
    logits = bc.dropout(bc.layer_norm(hidden, None, None), 0.1) @ weights[2]
    optimizer = bc.optim.AdamW(weights, 0.01) if training else None
    function = bc.compile([x, labels], [bc.cross_entropy(logits, labels), logits], optimizer=optimizer)
    arrays = [rng.standard_normal((37, 3, 12, 12), "f"), rng.integers(0, 10, 37)]
    assert_runs_clean(function, arrays, sanitizer, tmp_path, calls=30)
