"""The C interface, as a user's program meets it."""

import re

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn
from tests.exporting import models
from tests.exporting.building import STRICT, attempt, build, loaded, run_main, self_test, succeed
from tests.support import run_python

STATUSES = r"""
#include "net.h"
#include <math.h>
#include <stdio.h>
#include <string.h>
static uint64_t state[NET_STATE_BYTES / 8], before[NET_STATE_BYTES / 8], workspace[NET_WORKSPACE_BYTES / 8 + 1];
static float x[NET_TRAIN_IN_X_COUNT], y[NET_PREDICT_OUT_0_COUNT], loss;
static int64_t labels[NET_MAX_BATCH];
#define SHOW(label, value) printf("%s %d\n", label, value)
int main(void)
{
    SHOW("unset_state", net_train(net_weights, state, workspace, 1, x, labels, &loss));
    SHOW("init", net_state_init(net_weights, state));
    memcpy(before, state, sizeof state);
    SHOW("largest", net_predict(net_weights, state, workspace, NET_MAX_BATCH, x, y));
    SHOW("empty", net_predict(net_weights, state, workspace, 0, NULL, NULL));
    SHOW("too_large", net_predict(net_weights, state, workspace, NET_MAX_BATCH + 1, x, y));
    SHOW("negative", net_predict(net_weights, state, workspace, -1, x, y));
    SHOW("wraps_to_one", net_predict(net_weights, state, workspace, ((int64_t)1 << 32) + 1, x, y));
    SHOW("no_weights", net_predict(NULL, state, workspace, 1, x, y));
    SHOW("other_weights", net_predict(workspace, state, workspace, 1, x, y));
    SHOW("no_state", net_predict(net_weights, NULL, workspace, 1, x, y));
    SHOW("no_workspace", net_predict(net_weights, state, NULL, 1, x, y));
    SHOW("misaligned", net_predict(net_weights, state, (char *)workspace + 1, 1, x, y));
    SHOW("no_input", net_predict(net_weights, state, workspace, 1, NULL, y));
    SHOW("no_output", net_train(net_weights, state, workspace, 1, x, labels, NULL));
    SHOW("negative_rate", net_set_learning_rate(state, -1));
    SHOW("infinite_rate", net_set_learning_rate(state, INFINITY));
    labels[1] = 3;
    SHOW("bad_label", net_train(net_weights, state, workspace, 2, x, labels, &loss));
    x[0] = NAN;
    SHOW("bad_loss", net_train(net_weights, state, workspace, 1, x, labels, &loss));
    SHOW("changed", memcmp(before, state, sizeof state) != 0);
    return 0;
}
"""


def test_a_bad_call_returns_its_status_and_changes_nothing(tmp_path):
    predict, train, _ = models.classifier()
    bc.export({"predict": predict, "train": train}, tmp_path, name="net", max_dims={"batch": 7})
    found = dict(line.split() for line in run_main(tmp_path, STATUSES, "net.c").splitlines())
    expected = dict.fromkeys(found, "-1") | dict.fromkeys(["init", "largest", "empty", "changed"], "0")
    expected |= dict.fromkeys(["too_large", "negative", "wraps_to_one"], "-2") | {"bad_loss": "-5"}
    assert len(found) == 19
    assert found == expected


def test_two_exports_link_into_one_program(tmp_path):
    x = bc.input("x", ())
    bc.compile([x], x + 1).export(tmp_path, name="plus")
    bc.compile([x], 2 * x).export(tmp_path, name="twice")
    text = r"""
    #include "plus.h"
    #include "twice.h"
    #include <stdio.h>
    int main(void)
    {
        float x = 3, a, b;
        if (plus_run(plus_weights, NULL, NULL, &x, &a) || twice_run(twice_weights, NULL, NULL, &x, &b)) return 1;
        return printf("%g %g %d", (double)a, (double)b, plus_run(twice_weights, NULL, NULL, &x, &a)) < 0;
    }
    """
    assert run_main(tmp_path, text, "plus.c", "twice.c") == "4 6 -1"


def test_literals_come_back_bit_for_bit(tmp_path):
    singles = np.array([np.inf, -np.inf, np.nan, -0.0, np.finfo(np.float32).min], np.float32)
    arrays = [singles, np.array([np.pi, 1e-20]), np.array([np.iinfo(np.int64).min, 7]), np.array([np.inf, 6e-8], "f2")]
    values = [*arrays, *(np.asarray(number) for array in arrays for number in array)]
    folder = bc.compile([], [bc.constant(value, dtype=value.dtype) for value in values]).export(tmp_path, name="known")
    self_test(folder, *STRICT)
    assert [result.tobytes() for result in loaded(folder, "known")().run()] == [value.tobytes() for value in values]


def test_odd_graphs(tmp_path):
    x, unused, empty = bc.input("x", ("n",)), bc.input("unused", ("m", 2), "uint8"), bc.input("empty", (2, 0))
    counter = bc.state(np.zeros(()), "counter")
    functions = {
        "odd": bc.compile([x, unused, empty], [x, x, x[2:] - x[:-2], empty @ np.zeros((0, 3), np.float32), empty]),
        "tick": bc.compile([], [], updates={counter: counter + 1}),
        "read": bc.compile([], counter),
    }
    folder = bc.export(functions, tmp_path, name="odd", max_dims={"n": 4, "m": 1})
    self_test(folder, *STRICT)
    model, inputs = loaded(folder, "odd")(), ([1, 2, 4, 8], np.zeros((0, 2), np.uint8), np.zeros((2, 0)))
    for found, expected in zip(model.odd(*inputs), functions["odd"](*inputs), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert (model.tick(), model.tick(), model.read()) == ((), (), 2)


def test_the_self_test_finds_inputs_that_a_model_accepts(tmp_path):
    x, index = bc.input("x", ("n", 3)), bc.input("index", (4,), "int64")
    function = bc.compile([x, index], bc.log(x).reshape(-1, 21) + models.weight(1, 1)[index].sum())
    folder = function.export(tmp_path, name="fussy", max_dims={"n": 30})
    self_test(folder, *STRICT)
    assert "NAN," not in (folder / "fussy_test.c").read_text()


def test_the_self_test_fails_when_an_embedded_weight_is_altered(tmp_path):
    x = bc.input("x", (3, 2))
    folder = bc.compile([x], x * bc.parameter([1.5, 2.5])).export(tmp_path, name="net")
    source, word = (folder / "net.c").read_text(), np.float32([1.5, 2.5]).view("<u8")[0]
    assert source.count(f"{word:#018x}") == 1
    (folder / "net.c").write_text(source.replace(f"{word:#018x}", f"{word + 0x1000:#018x}"))  # 1.5005
    done = attempt(build(folder), cwd=folder)
    assert done.returncode == 1
    assert "net_check_weights returned -1" in done.stdout
    assert "net_run: out_0[" in done.stdout


def test_large_weights_are_a_checked_file(tmp_path, rng):
    x, layer = bc.input("x", ("batch", 600)), nn.Linear(600, 500)
    function = bc.compile([x], layer(x))
    folder = bc.export({"one": function, "two": function}, tmp_path, name="big", max_dims={"batch": 3})
    path = folder / "big_weights.bin"
    whole = path.read_bytes()
    assert len(whole) < 1.05 * function.memory.parameter_bytes, "only the packed weights are kept, and only once"
    assert (folder / "big.c").stat().st_size < len(whole) / 10, "the weights are not in the C as well"
    self_test(folder, "-O1", *STRICT)
    model, data = loaded(folder, "big"), rng.normal(size=(3, 600))
    np.testing.assert_allclose(model().two(data), function(data), atol=1e-5)

    newer = whole[:8] + b"\2" + whole[9:]
    for damaged in (whole[:-1] + bytes([whole[-1] ^ 1]), whole[:-64], whole + b"\0", newer, b""):
        path.write_bytes(damaged)
        done = attempt(folder / "self_test", cwd=folder)
        assert (done.returncode, done.stdout.splitlines()[0]) == (1, "big_check_weights returned -1, not 0")
        with pytest.raises(ValueError, match="damaged, or from another export"):
            model()
    path.unlink()
    assert "cannot open big_weights.bin" in attempt(folder / "self_test", cwd=folder).stdout


def test_a_pool_gives_the_same_bits_as_one_thread(tmp_path, rng):
    x, net = bc.input("x", ("batch", 200)), nn.Sequential(nn.Linear(200, 150), nn.Tanh(), nn.Linear(150, 50))
    folder = bc.compile([x], net(x)).export(tmp_path, name="pooled", threads=3, max_dims={"batch": 300})
    self_test(folder, *STRICT, "-pthread")
    data, tasks = rng.normal(size=(300, 200)), "import os; print(len(os.listdir('/proc/self/task')));"
    model = loaded(folder, "pooled", "-pthread")()
    shared = model.run(data)
    model.close()
    model.close()
    np.testing.assert_array_equal(model.run(data), shared)
    counts = run_python("-c", f"import pooled; {tasks} m = pooled.Model(); {tasks}", cwd=folder).split()
    assert int(counts[1]) - int(counts[0]) == 2


def test_the_output_is_the_same_in_every_process(tmp_path):
    code = (
        "import sys, basalt_compile as bc; from tests.exporting import models; p, t, _ = models.classifier('head');"
        "bc.export({'predict': p, 'train': t}, sys.argv[1], name='net', max_dims={'batch': 4})"
    )
    for seed in "12":
        run_python("-c", code, tmp_path / seed, PYTHONHASHSEED=seed, BASALT_NUM_THREADS=seed)
    first, second = ({path.name: path.read_bytes() for path in (tmp_path / seed).iterdir()} for seed in "12")
    assert first == second
    assert set(first) == {"net.h", "net.c", "net_test.c", "net.py", "CMakeLists.txt", "README.md"}
    assert all(b"Free to use" in content.splitlines()[0] for content in first.values())


def test_the_readme_builds_the_export_and_python_needs_only_numpy(tmp_path):
    predict, _, _ = models.classifier()
    folder = predict.export(tmp_path, name="net", max_dims={"batch": 4})
    for command in re.findall(r"```sh\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL):
        succeed("sh", "-c", command, cwd=folder)
    code = "import net, sys; print(*net.Model().run(x=[[1, 2, 3, 4, 5, 6]])[0]); print(*sys.modules)"
    values, modules = run_python("-c", code, cwd=folder).splitlines()
    np.testing.assert_allclose(np.array(values.split(), float), predict([[1, 2, 3, 4, 5, 6]])[0], atol=1e-5)
    assert not {"basalt_compile", "cffi"} & set(modules.split())


def test_python_checks_its_arguments_and_its_library(tmp_path):
    predict, train, _ = models.classifier()
    functions = {"predict": predict, "train": train}
    folder = bc.export(functions, tmp_path, name="net", max_dims={"batch": 4})
    model, x = loaded(folder, "net")(), np.ones((2, 6))
    for arguments, message in [
        ((np.ones((5, 6)), [0] * 5), "'batch' is 5, above the export's maximum of 4"),
        ((np.ones((2, 7)), [0, 0]), r"'x' must be \(2, 6\)"),
        ((x, [0]), r"'labels' must be \(2,\)"),
        ((x[0], [0]), "must have 2 axes"),
        ((x, [0.5, 1]), "would change a value"),
        ((x, ["a", "b"]), "real numbers"),
        ((x, [0, 3]), "out of range"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.train(*arguments)
    with pytest.raises(TypeError, match="give each once"):
        model.train(x, x=x)
    bc.export(functions, tmp_path, name="net", max_dims={"batch": 40})
    code = "import net\ntry: net.Model()\nexcept net.Error as error: print(error)"
    assert "build the library again" in run_python("-c", code, cwd=folder)
