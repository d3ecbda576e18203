"""Exports on an emulated Cortex-M: its assembly gives the host's answers, in a small stack and with no slow floats."""

import re

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import program
from basalt_compile.exporting import bundle
from basalt_compile.frontend.exporting import sources
from basalt_compile.ops import reference
from basalt_compile.targets import TARGETS
from benchmarks.microcontroller import CORES, on_board
from tests.exporting import models
from tests.exporting.building import succeed
from tests.exporting.test_toolchains import on_cortex_m4
from tests.kernels.test_integers import centred, codes, dequantize, quantize
from tests.support import needs_program

STACK_BYTES = 2048


@pytest.fixture(autouse=True)
def _tools():
    needs_program("arm-none-eabi-gcc")
    needs_program("qemu-system-arm")


def emulated(folder, flags):
    """The compiler's routines for floats that the export calls."""
    succeed("arm-none-eabi-gcc", "-O2", *flags.split(), "-c", "model.c", cwd=folder)
    return set(re.findall(r"__aeabi_([df]\w+|\w+2[df])\b", succeed("arm-none-eabi-nm", "model.o", cwd=folder)))


def test_each_shape_of_tile_is_exact(tmp_path, rng, monkeypatch):
    """Single rows, edges, runs that are not whole steps or are strided, several K-blocks, and unaligned rows."""
    x = bc.input("x", (7, 1001), "int8")
    parts = [x[:1, 1:993], x[:1, :8], x[:1], x[:5, :37], x[:, 3:700], x[:4, ::3], x[:, :40].T]
    outputs = [centred(part) @ centred(bc.constant(codes(rng, "int8", part.shape[1], 7))) for part in parts]
    image = centred(x.reshape(1, 13, 11, 49).transpose(0, 3, 1, 2))
    for shape, options in (((5, 49, 3, 3), {"padding": 1}), ((3, 1, 5, 2), {}), ((70, 3, 3, 3), {"dilation": 2})):
        outputs.append(bc.conv2d(image[:, : shape[1]], centred(bc.constant(codes(rng, "int8", *shape))), **options))
    bc.compile([x], outputs).export(tmp_path, name="model", target="cortex-m4")
    given = codes(rng, "int8", *x.shape)
    wanted = reference.evaluate([y._node for y in outputs], {x._node: given})
    monkeypatch.setitem(CORES, "m4", [*CORES["m4"], "-fstack-protector-all"])  # which must stay out of the assembly
    _, stack, found = on_board(tmp_path, [given], wanted)
    np.testing.assert_equal(found, wanted)
    assert stack <= STACK_BYTES


@pytest.mark.parametrize(("target", "core"), [("cortex-m4", "m4"), ("portable", "m0")])
def test_a_quantised_network_needs_no_floats(target, core, tmp_path, rng):
    def conv(x, channels, side, groups=1, **options):
        scales = rng.uniform(0.5, 1, (channels, 1, 1, 1)) / (50 * side * (x.shape[1] / groups) ** 0.5)
        weight = dequantize(bc.constant(codes(rng, "int8", channels, x.shape[1] // groups, side, side)), scales)
        y = bc.conv2d(x, weight, rng.normal(size=channels), groups=groups, **options)
        return dequantize(quantize(bc.clip(y, -2, 6), 0.0347, np.int8(-60)), 0.0347, np.int8(-60))

    image = bc.input("image", (1, 40, 24, 3), "int8")
    wide = conv(dequantize(image, 0.011).transpose(0, 3, 1, 2), 16, 3, padding=1)
    joined = dequantize(quantize(conv(wide, 16, 3, groups=16, padding=1) + wide, 0.07, np.int8(0)), 0.07)
    logits = quantize(conv(conv(joined, 9, 3, stride=2), 20, 1).mean((2, 3)), 0.033, np.int8(-50))
    outputs = [logits, quantize(dequantize(logits, 0.03).softmax(-1), 1 / 256, np.int8(-128))]
    bc.compile([image], outputs).export(tmp_path, name="model", target=target)
    given = codes(rng, "int8", *image.shape)
    with program.using(target=TARGETS["portable"]):
        wanted = bc.compile([image], outputs)(given)
    cost, stack, found = on_board(tmp_path, [given], wanted, core)
    np.testing.assert_equal(found, list(wanted))
    assert len(np.unique(found[0])) > 5
    assert emulated(tmp_path, "-mcpu=cortex-m0") == set()
    if target == "cortex-m4":
        assert stack <= STACK_BYTES
        assert cost.ram < 16 * 40 * 24, "that is one of its layers"


def test_floats_and_training_need_no_doubles_and_little_stack(tmp_path):
    q = bc.input("q", (1, 2, 9, 48))
    functions = {"train": models.every_kernel()["train"], "attend": bc.compile([q], bc.attention(q, q, q))}
    bc.export(functions, tmp_path, name="model", target="cortex-m4", max_dims={"batch": 2})
    done = on_cortex_m4(tmp_path)
    assert "model: passed" in done.stdout + done.stderr
    assert emulated(tmp_path, "-mcpu=cortex-m4 -mfloat-abi=hard -fstack-usage") <= {"l2f"}, "that is from an int64"
    frames = {name: int(size) for name, size in re.findall(r"(\S+)\t(\d+)", (tmp_path / "model.su").read_text())}
    assert max(frames.values()) <= STACK_BYTES - 400, frames


def test_it_has_one_thread(tmp_path):
    with pytest.raises(bc.ParameterError, match="one thread"):
        bc.compile([x := bc.input("x", (2,))], -x).export(tmp_path, name="model", target="cortex-m4", threads=2)


def test_memory_is_planned_for_the_largest_batch(rng):
    def workspace(batch, **maxima):
        x = y = bc.input("x", (batch, 4, 24, 24))
        for stride in (1, 1, 2, 2):
            y = bc.conv2d(y, bc.constant(rng.normal(size=(16, y.shape[1], 3, 3)), "f"), padding=1, stride=stride)
        return bundle.plan(sources({"run": bc.compile([x], y)}), "model", "cortex-m4", 1, maxima).workspace_bytes

    assert workspace("n", n=1) == workspace(1) < 16 * 24 * 24 * 4
