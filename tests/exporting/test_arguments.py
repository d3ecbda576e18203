"""Names, sizes and folders."""

import itertools

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile.exporting import limits
from basalt_compile.graph import sizes
from tests.exporting.building import STRICT, loaded, run_main, self_test, succeed
from tests.support import needs_program

AWKWARD = ["a:0", "a/0", "a_0", "int", "7", "expf", "a*/b", "输入", "weights", "self", 'q"\\\n??/', "n_size", "0"]


@pytest.fixture
def double():
    x = bc.input("x", ("batch",))
    return bc.compile([x], 2 * x)


def test_no_name_becomes_code(tmp_path):
    inputs = [bc.input(name, (name, "in n")) for name in AWKWARD]
    total = sum(x.sum() * bc.parameter([3.0**index], x.name)[0] for index, x in enumerate(inputs))
    function = bc.compile(inputs, dict.fromkeys(AWKWARD, total))
    folder = function.export(tmp_path, name="int", max_dims=dict.fromkeys([*AWKWARD, "in n"], 2))
    self_test(folder, *STRICT)
    feeds = {name: np.ones((index % 3, 1)) for index, name in reversed(list(enumerate(AWKWARD)))}
    expected = sum(index % 3 * 3**index for index in range(len(AWKWARD)))
    assert loaded(folder, "int")().run(**feeds) == dict.fromkeys(AWKWARD, expected)


@pytest.mark.parametrize(
    ("name", "functions", "message"),
    [
        ("my model", ["run"], "ASCII letters"),
        ("../up", ["run"], "ASCII letters"),
        ("7up", ["run"], "ASCII letters"),
        ("net\n", ["run"], "ASCII letters"),
        ("_net", ["run"], "ASCII letters"),
        ("net", ["größe"], "ASCII letters"),
        ("net", [7], "ASCII letters"),
        ("class", ["run"], "keyword"),
        ("math", ["run"], "would hide"),
        ("numpy", ["run"], "would hide"),
        ("net", ["save_state"], "net.py needs"),
        ("net", ["weights"], "net_weights is already"),
        ("net", ["run", "Run"], "NET_RUN_WORKSPACE_BYTES is already"),
        ("vec", ["add"], "vec_add is already"),
        ("batch", ["size"], "batch_size is already"),
        ("basalt_base", ["run"], "BASALT_BASE_H is already"),
        ("static", ["cast"], "static_cast is already"),
    ],
)
def test_unusable_names_are_refused(tmp_path, double, name, functions, message):
    with pytest.raises(bc.ParameterError, match=message):
        bc.export(dict.fromkeys(functions, double), tmp_path / "out", name=name, max_dims={"batch": 2})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_dims": None}, r"max_dims=\{'batch': 64\}"),
        ({"max_dims": {"batch": 2, "bacth": 2}}, "'bacth'"),
        ({"max_dims": {"batch": 0}}, "from 1"),
        ({"max_dims": {"batch": 2.5}}, "batch"),
        ({"max_dims": {"batch": 2**46}}, "lower the maxima"),
        ({"max_dims": 64}, "must map"),
        ({"target": "sse"}, "unknown target"),
        ({"threads": 0}, "from 1 to 256"),
    ],
)
def test_bad_options_are_refused(tmp_path, double, options, message):
    with pytest.raises(bc.BasaltError, match=message):
        double.export(tmp_path, name="net", **{"max_dims": {"batch": 2}, **options})


def test_only_compiled_functions_export(tmp_path, double):
    for functions in ({}, double, {"run": double.graph}):
        with pytest.raises(bc.ParameterError, match="export takes"):
            bc.export(functions, tmp_path, name="net")


def test_a_users_files_are_never_replaced(tmp_path, double):
    (tmp_path / "README.md").write_text("Mine")
    with pytest.raises(bc.ParameterError, match=r"would replace .*README\.md"):
        double.export(tmp_path, name="net", max_dims={"batch": 2})
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("README.md", "Mine")]
    with pytest.raises(bc.ParameterError, match="cannot write"):
        double.export(tmp_path / "README.md", name="net", max_dims={"batch": 2})

    (tmp_path / "README.md").rename(tmp_path / "notes.md")
    x = bc.input("x", (300_000,))
    bc.compile([x], x * bc.parameter(np.arange(300_000.0))).export(tmp_path, name="net")
    assert (tmp_path / "net_weights.bin").exists()
    double.export(tmp_path, name="net", max_dims={"batch": 3})
    assert "NET_MAX_BATCH 3" in (tmp_path / "net.h").read_text()
    assert not (tmp_path / "net_weights.bin").exists()
    assert (tmp_path / "notes.md").read_text() == "Mine"


def test_the_largest_size_need_not_be_at_the_maxima():
    a, b = sizes.named("a"), sizes.named("b")
    maxima = {"a": 23, "b": 16}
    for size in (a * b, -b % 8 * a, sizes.minimum(a, 9), a // b, a * (23 - a), a % b, sizes.maximum(5 - a, 0) * b, -a):
        values = [sizes.evaluate(size, {"a": i, "b": j}) for i, j in itertools.product(range(24), range(17))]
        assert limits.largest(size, maxima) == max(values), size
    assert 9 <= limits.largest(sizes.minimum(a, 9), {"a": 10**9}) < 10**6


def test_the_workspace_serves_every_size_up_to_the_maximum(tmp_path):
    x = bc.input("x", ("n", 4))
    rest = bc.parameter(np.arange(400.0).reshape(100, 4))[x.shape[0] :]
    function = bc.compile([x], bc.sort(rest * x.sum(), 0).sum())
    needed = [function.memory.workspace_bytes(n=n) for n in range(101)]
    assert needed[0] > needed[100]
    header = (function.export(tmp_path, name="net", max_dims={"n": 100}) / "net.h").read_text()
    assert f"NET_WORKSPACE_BYTES {max(needed)} " in header


def test_the_workspace_holds_one_packed_copy_however_many_rows_there_may_be(tmp_path):
    x, w = bc.input("x", ("n", "high", "wide", 256)), bc.input("w", (256, 512))
    bc.compile([x, w], x @ w).export(tmp_path, name="net", max_dims={"n": 16, "high": 128, "wide": 128})
    assert f"NET_WORKSPACE_BYTES {256 * 512 * 4} " in (tmp_path / "net.h").read_text()


def test_maxima_that_the_model_cannot_accept_are_refused(tmp_path):
    x = bc.input("x", ("n",))
    with pytest.raises(bc.ShapeError, match=r"max_dims leaves no sizes.* n = 7"):
        bc.compile([x], x.reshape(-1, 8) * 2).export(tmp_path, name="net", max_dims={"n": 7})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_exports_share_a_folder_and_keep_each_others_files(tmp_path, double):
    double.export(tmp_path, name="encoder", max_dims={"batch": 2})
    first = contents(tmp_path)
    for name in ("decoder", "encoder", "decoder"):
        double.export(tmp_path, name=name, max_dims={"batch": 2})
    with pytest.raises(bc.ParameterError, match=r"encoder_test\.c, of the export 'encoder'"):
        double.export(tmp_path, name="encoder_test", max_dims={"batch": 2})
    assert first.items() < contents(tmp_path).items()
    assert "decoder.c" in (tmp_path / "decoder_README.md").read_text()
    succeed(needs_program("cmake"), "-S", ".", "-B", "build", cwd=tmp_path)
    succeed("cmake", "--build", "build", "--target", "encoder", "decoder_test", cwd=tmp_path)
    assert succeed(tmp_path / "build" / "decoder_test", cwd=tmp_path) == "decoder: passed\n"


def test_a_generated_file_that_was_edited_is_kept(tmp_path, double):
    cmake = double.export(tmp_path, name="net", max_dims={"batch": 2}) / "CMakeLists.txt"
    cmake.write_bytes(cmake.read_bytes().replace(b"\n", b"\r\n"))  # as a checkout on Windows does
    double.export(tmp_path, name="net", max_dims={"batch": 2})
    cmake.write_text(cmake.read_text() + "add_executable(mine main.c)\n")
    before = contents(tmp_path)
    with pytest.raises(bc.ParameterError, match="has been edited"):
        double.export(tmp_path, name="net", max_dims={"batch": 3})
    assert contents(tmp_path) == before


MISUSE = """
#include "net.h"
static uint64_t workspace[NET_WORKSPACE_BYTES / 8 + 1];
int main(void)
{
    float x[8] = {1, 2, 3, 4};
    uint8_t keep[4] = {1, 0, 1, 1};
    if (net_run(net_weights, NULL, workspace, 4, x, keep, x + 4) || x[4] != 4 || x[5] != 0) return 1;
    if (net_run(net_weights, NULL, workspace, 4, x, keep, x + 3) != NET_STATUS_INVALID_PARAMETER) return 2;
    if (net_run(net_weights, NULL, workspace, 4, x + 3, keep, x) != NET_STATUS_INVALID_PARAMETER) return 3;
    if (net_run(net_weights, NULL, workspace, 0, x, keep, x)) return 4;
    keep[3] = 255;
    return net_run(net_weights, NULL, workspace, 4, x, keep, x + 4) != NET_STATUS_INVALID_PARAMETER;
}
"""


def test_c_refuses_an_output_over_an_input_and_a_bool_above_one(tmp_path):
    x, keep = bc.input("x", ("n",)), bc.input("keep", ("n",), "bool")
    run_main(bc.compile([x, keep], x[::-1] * keep).export(tmp_path, name="net", max_dims={"n": 4}), MISUSE, "net.c")
