"""Whole models: their distance from LiteRT, their sizes, their state, and what the rest of Basalt does with them."""

import re

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import optim
from basalt_compile.cli import litert, main
from basalt_compile.importers.tflite import registry
from tests.exporting.building import run_main
from tests.exporting.test_arduino import printed_by_sketch
from tests.exporting.test_wasm import under_wasi
from tests.support import ROOT
from tests.tflite import cases
from tests.tflite.building import build, by_litert


@pytest.fixture(scope="module")
def network():
    return build(cases.network, "int8")[0]


@pytest.mark.parametrize("format", ["int8", "dynamic"])
def test_a_network_is_as_near_the_reference_kernels_as_the_default_ones_are(format):
    content, (feed,) = build(lambda m: cases.network(m, batch=32), format)
    (expected,), (default,) = (by_litert(content, [feed], kernels) for kernels in ("BUILTIN_REF", "AUTO"))
    found = bc.compile(bc.from_tflite(content))(feed.reshape(-1, *feed.shape[2:]))
    assert found.dtype == expected.dtype
    assert len(np.unique(expected)) > 30
    ours, theirs = (np.abs(y.reshape(expected.shape).astype(float) - expected).mean() for y in (found, default))
    assert ours <= 1.5 * theirs


def test_free_axes_are_named(network):
    assert str(bc.from_tflite(network).outputs[0].shape[0]) == "batch"
    assert bc.from_tflite(network, dims={"batch": 3}).outputs[0].shape == (3, 10)
    wide = build(lambda m: m.op("ABS", m.input(2, 3, free=(1,))))[0]
    assert bc.from_tflite(wide, dims={"batch": 1, "model/0_1": 7}).inputs[0].shape == (2, 7)
    with pytest.raises(bc.ParameterError, match="'batch'"):
        bc.from_tflite(wide, dims={"batch": 4})


def test_a_saved_copy_keeps_its_scales_and_its_state_resets(tmp_path):
    content, (feed,) = build(cases.streaming, "int8")
    original = bc.from_tflite(content)
    bc.save(tmp_path / "copy.basalt", original)
    copy = bc.load(tmp_path / "copy.basalt")
    assert copy.quantization(copy.inputs[0]) == (np.float32(5 / 255), -26)
    assert copy.quantization(copy.outputs[0]) == original.quantization(original.outputs[0]) is not None
    function = bc.compile(copy)
    first, second = function(feed[0]), function(feed[0])
    function.reset_state()
    assert np.array_equal(function(feed[0]), first)
    assert not np.array_equal(second, first)


def test_float_weights_train(network):
    content, (feed,) = build(lambda m: cases.dense(m, m.input(8, 12)), "float16")
    graph = bc.from_tflite(content, trainable=True)
    step = bc.compile(graph.inputs, (graph.outputs[0] ** 2).mean(), optimizer=optim.SGD(graph.parameters(), lr=0.3))
    losses = [step(feed[0]) for _ in range(20)]
    assert [parameter.shape for parameter in graph.parameters()] in ([(9, 12), (9,)], [(9,), (9, 12)])
    assert losses[-1] < losses[0] / 10
    with pytest.raises(bc.ParameterError, match="no floating-point weights"):
        bc.from_tflite(network, trainable=True)


def test_an_export_gives_its_scales(network, tmp_path):
    function = bc.compile(bc.from_tflite(network, dims={"batch": 1}))
    library = function.export(tmp_path / "net", name="net", arduino=True)
    macros = ", ".join(f"(double)NET_RUN_{x}_{y}" for x in ("IN_MODEL_0", "OUT_0") for y in ("SCALE", "ZERO_POINT"))
    text = f'#include <stdio.h>\n#include "src/net.h"\nint main(void) {{ printf("%.17g %g %.17g %g", {macros}); }}\n'
    assert list(map(float, run_main(library, text).split())) == [np.float32(5 / 255), -26, 1 / 256, -128]
    codes = function(np.full((1, 12, 12, 3), -26, np.int8))
    printed = printed_by_sketch(library, "net", "-Os").partition("out_0:")[2]
    np.testing.assert_allclose(np.array(printed.split(), float), (codes[0] + 128.0) / 256, atol=1.01 / 256)


def test_the_commands(network, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Net.TFLITE").write_bytes(network)
    (tmp_path / "float.tflite").write_bytes(build(cases.dense)[0])
    np.save("x.npy", np.zeros((2, 12, 12, 3), np.int8))
    for command, printed in {
        "inspect Net.TFLITE": "int8[batch, 10]",
        "run Net.TFLITE x.npy": "-1",
        "bench Net.TFLITE --seconds 0": "batch = 1",
        "verify Net.TFLITE": "agrees with LiteRT",
        "quantize float.tflite small.basalt": "Wrote small.basalt",
    }.items():
        assert main(command.split()) == 0
        assert printed in capsys.readouterr().out
    true = litert.reference
    monkeypatch.setattr(litert, "reference", lambda path, inputs, count: true(path, [~inputs[0]], count))
    assert main(["verify", "Net.TFLITE"]) == 1
    assert "differs from LiteRT" in capsys.readouterr().err


def test_the_manual_lists_the_operators():
    table = (ROOT / "docs" / "tflite.md").read_text(encoding="utf-8").partition("## Operators")[2].partition("**")[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(registry.table())


def test_a_self_test_for_wasm_expects_the_codes_that_it_has_without_fused_multiply_adds(tmp_path):
    def layers(m):
        return cases.convolution(m, m.input(1, 256, 256, 32), depthwise=True, inputs=32, outputs=32)

    graph = bc.from_tflite(build(layers, "int8")[0])
    totals = bc.compile(graph.inputs, graph.outputs[0].astype("int32").sum((0, 1, 3)).reshape(4, -1).sum(1))
    assert under_wasi(totals.export(tmp_path, name="net", target="wasm")).endswith("net: passed\n")
