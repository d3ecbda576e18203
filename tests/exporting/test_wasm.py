"""The wasm target, under a WASI runtime and from JavaScript."""

import json
import re

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile.targets import WASM
from tests.exporting import models
from tests.exporting.building import STRICT, attempt, build, succeed
from tests.exporting.test_toolchains import narrow_and_attending
from tests.support import needs_module, needs_program


def under_wasi(folder):
    """What the self-test prints. It has the linker's default stack, placed so that an overflow traps."""
    wasmtime, (compiler, *machine) = needs_module("wasmtime"), WASM.compiler
    flags = [*machine, *WASM.flags, "-O2", *STRICT, "-Wl,--stack-first"]
    program, wasi, store = (
        build(folder, *flags, compiler=needs_program(compiler)),
        wasmtime.WasiConfig(),
        wasmtime.Store(),
    )
    wasi.stdout_file = str(folder / "printed")
    wasi.preopen_dir(str(folder), ".")
    store.set_wasi(wasi)
    (linker := wasmtime.Linker(store.engine)).define_wasi()
    try:
        linker.instantiate(store, wasmtime.Module.from_file(store.engine, program)).exports(store)["_start"](store)
    except wasmtime.ExitTrap as ended:
        return f"{(folder / 'printed').read_text()}status {ended.code}"
    return (folder / "printed").read_text()


def narrow_numbers():
    """Each way of loading and storing fewer than 32 bits, and the rounding of what is not finite."""
    inputs = [bc.input(name, ("batch", 37), name) for name in ("int8", "uint8", "int16", "float16", "bfloat16")]
    outputs = [x.astype("float32") for x in inputs] + [bc.maximum(x, x[::-1]) for x in inputs]
    return {"narrow": bc.compile(inputs, [*outputs, bc.sqrt(outputs[0]).clip(2, 9)])}


@pytest.mark.parametrize("functions", [models.every_kernel, narrow_and_attending, narrow_numbers])
def test_the_self_test_passes_under_wasi(tmp_path, functions):
    needs_module("wasmtime")
    folder = bc.export(functions(), tmp_path, name="net", target="wasm", max_dims={"batch": 9})
    assert under_wasi(folder).endswith("net: passed\n")
    if functions is narrow_and_attending:
        assembly = succeed(*WASM.compiler, *WASM.flags, "-S", "net.c", "-o", "-", cwd=folder)
        assert "i32x4.dot_i16x8_s" in assembly
        assert "f32x4.mul" in assembly
        assert "-msimd128" in attempt(*WASM.compiler, "-E", "net.c", cwd=folder).stderr


@pytest.mark.parametrize("embedded", [0, 1 << 20])
def test_the_readmes_javascript_runs(tmp_path, monkeypatch, embedded):
    needs_module("wasmtime")
    monkeypatch.setattr("basalt_compile.exporting.bundle.MAX_EMBEDDED_BYTES", embedded)
    x = bc.input("x", ("batch", 3))
    y = x @ models.weight(3, 5)
    function = bc.compile([x], [y, y.argmax(1)])
    readme = (function.export(tmp_path, name="net", target="wasm", max_dims={"batch": 2}) / "README.md").read_text()
    command, script = re.search(r"```sh\n([^`]*)```\n\n```js\n(.*?)```", readme, re.DOTALL).groups()
    succeed("sh", "-c", command, cwd=tmp_path)
    read = "import fs from 'fs'; const content = fs.readFileSync('net.wasm');\n"
    read += "" if embedded else "const weightsContent = fs.readFileSync('net_weights.bin');\n"
    use = "in_x.set([1, 2, 3, 4, 5, -6]); run(2); console.log(JSON.stringify([[...out_0], [...out_1].map(Number)]));"
    (tmp_path / "main.mjs").write_text(read + script + use)
    found = json.loads(succeed(needs_program("node"), "main.mjs", cwd=tmp_path))
    for ours, expected in zip(found, function([[1, 2, 3], [4, 5, -6]]), strict=True):
        np.testing.assert_allclose(ours, expected.ravel(), atol=1e-5)


def test_it_has_one_thread(tmp_path):
    x = bc.input("x", (2,))
    with pytest.raises(bc.ParameterError, match="one thread"):
        bc.compile([x], -x).export(tmp_path, name="net", target="wasm", threads=2)
