"""Exports whose sizes depend on data."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import cli
from tests.exporting.building import STRICT, loaded, run_main, self_test

MAIN = """#include "net.h"
#include <stdio.h>

static uint64_t workspace[NET_WORKSPACE_BYTES / 8];
static float rows[NET_RUN_OUT_ROWS_COUNT];
static int64_t steps[NET_RUN_OUT_STEPS_COUNT];

int main(void)
{
    for (int length = 6; length < 8; length++) {
        const float x[] = {1, (float)length, -1, 0, 2, 0};
        int64_t selected_size, length_size;
        const int status = net_run(net_weights, NULL, workspace, 3, x, rows, steps, &selected_size, &length_size);
        printf("%d %d %d\\n", status, (int)selected_size, (int)length_size);
    }
    return 0;
}
"""


@pytest.fixture
def function():
    x = bc.input("x", ("n", 2))
    rows = x[x[:, 0] > 0]
    return bc.compile([x], {"rows": rows * 2, "steps": bc.arange(abs(rows).sum().astype("int64"))})


def test_an_export_reports_sizes_and_refuses_those_above_their_maxima(function, tmp_path):
    with pytest.raises(bc.ParameterError, match=r"max_dims=\{'n': 64, 'length': 64\}"):
        function.export(tmp_path, name="net")
    folder = function.export(tmp_path, name="net", max_dims={"n": 8, "length": 9})
    assert "#define NET_MAX_SELECTED 8" in (folder / "net.h").read_text()
    self_test(folder, *STRICT)
    assert run_main(folder, MAIN, "net.c") == "0 2 9\n-2 2 10\n"
    exported = loaded(folder, "net")()
    for x in ([[1, 2], [-1, 5], [3, 0]], [[-1, 1]]):
        np.testing.assert_equal(exported.run(x), function(x))


def test_the_command_takes_their_maxima(function, tmp_path, capsys):
    bc.save(path := str(tmp_path / "net.basalt"), function)
    assert cli.main(["export", path, str(tmp_path / "out")]) == 1
    assert "--max-dim n=SIZE --max-dim length=SIZE" in capsys.readouterr().err
    assert cli.main(["inspect", path, "--max-dim", "n=4", "--max-dim", "length=9"]) == 0
    assert "n = 4, length = 9, selected = 4" in capsys.readouterr().out
    assert cli.main(["verify", path]) == 0
