"""What `basalt export` says of flash, RAM and stack, against programs that are built and run."""

import re

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn
from basalt_compile.cli import main
from tests.exporting.building import succeed
from tests.support import needs_program

# Calls the export on a painted stack, and prints how much of the paint is gone.
PAINTER = """
#include <stdio.h>
#include <string.h>
#include <ucontext.h>
#include "net.h"
static uint64_t workspace[NET_WORKSPACE_BYTES / 8];
static float x[NET_RUN_IN_X_COUNT], y[NET_RUN_OUT_0_COUNT];
static char stack[1 << 18];
static int status;
static void call(void) { status = net_run(net_weights, NULL, workspace, x, y); }
int main(void)
{
    ucontext_t outer, inner;
    size_t untouched = 0;
    memset(stack, 0x5A, sizeof stack);
    getcontext(&inner);
    inner.uc_stack.ss_sp = stack, inner.uc_stack.ss_size = sizeof stack, inner.uc_link = &outer;
    makecontext(&inner, call, 0);
    swapcontext(&outer, &inner);
    while (stack[untouched] == 0x5A) untouched++;
    printf("%zu", sizeof stack - untouched);
    return status;
}
"""


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = bc.input("x", (10, 30))
    wide, narrow = bc.parameter(np.ones((30, 200)), "wide.weight"), bc.parameter(np.ones((200, 4)), "narrow.weight")
    bc.save("net.basalt", bc.Graph([x], nn.Tanh()(x @ wide) @ narrow))


@pytest.fixture
def export(capsys):
    def call(*options, status=0):
        assert main(["export", "net.basalt", "out", *map(str, options)]) == status
        printed = capsys.readouterr()
        return (printed.out + printed.err).replace(",", "")

    return call


def figures(printed):
    return {name: int(size) for name, size in re.findall(r"^(flash|RAM|stack) +(\d+)", printed, re.MULTILINE)}


@pytest.mark.parametrize("compiler", ["cc", "clang"])
def test_the_stack_is_a_close_bound_and_the_limits_are_exact(export, tmp_path, compiler):
    needs = figures(export("--cc", needs_program(compiler)))
    (tmp_path / "main.c").write_text(PAINTER)
    succeed(compiler, "-O2", "-Iout", "main.c", "out/net.c", "-lm", "-Wl,-z,now", cwd=tmp_path)
    used = int(succeed(tmp_path / "a.out", cwd=tmp_path))
    assert used <= needs["stack"] <= used + 400
    header = dict(re.findall(r"NET_(\w+)_BYTES (\d+)", (tmp_path / "out" / "net.h").read_text()))
    assert needs["RAM"] == int(header["WORKSPACE"]) + 4 * (300 + 40) + needs["stack"]
    assert 1000 < needs["flash"] - int(header["WEIGHTS"]) < (tmp_path / "a.out").stat().st_size
    if compiler == "cc":
        export("--ram", needs["RAM"], "--flash", needs["flash"])
        printed = export("--ram", needs["RAM"] - 1, "--flash", needs["flash"] - 1, status=1)
        assert printed.count("which is 1 more than") == 2


def test_a_model_that_does_not_fit_names_its_largest_tensors(export, tmp_path):
    printed = export("--ram", "1K", "--flash", "0.01 MiB", "--target", "wasm", "--name", "small", status=1)
    assert re.search(
        r"of RAM which is \d+ more than 1024 .*there: the result of wide \(float32\[10 200\]\) 8000", printed
    )
    assert re.search(r"of flash which is \d+ more than 10485 .*there: wide\.weight \S+.* 24000 bytes; narrow", printed)
    assert not (tmp_path / "out").exists()


def test_without_a_compiler_for_the_target_it_says_what_is_not_counted(export, monkeypatch):
    monkeypatch.setattr("basalt_compile.exporting.footprint._FLAGS", ("--no-such-flag",))
    printed = export("--ram", "1M")
    assert "the stack is extra" in printed
    assert "give one with --cc" in printed
    assert "--cc cannot build" in export("--cc", "no-such-compiler", status=1)


@pytest.mark.parametrize("size", ["", "-1", "64 kilos", "1,024", "1e3"])
def test_a_size_must_be_bytes(export, size):
    assert "number of bytes" in export("--ram", size, status=2)
