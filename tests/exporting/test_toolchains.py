"""One export with every family of kernels, under each compiler and on each CPU."""

import platform
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn
from basalt_compile.native.toolchain import toolchain
from basalt_compile.targets import TARGETS
from tests.exporting import models
from tests.exporting.building import STRICT, attempt, build, self_test, succeed
from tests.support import needs_program, unavailable

BOARD = Path(__file__).parents[2] / "examples" / "cortex_m4"
CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]


def exported(folder, **options):
    return bc.export(models.every_kernel(), folder, name="zoo", max_dims={"batch": 9}, **options)


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    bc.seed(0)
    return exported(tmp_path_factory.mktemp("portable"))


@pytest.fixture
def folder(portable, tmp_path):
    return shutil.copytree(portable, tmp_path / "zoo")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_strict_c99_that_needs_only_libm_and_has_no_writable_global(folder, compiler):
    succeed(needs_program(compiler), "-O2", *STRICT, "-fno-stack-protector", "-c", "zoo.c", cwd=folder)
    symbols = [line.split()[-2:] for line in succeed(needs_program("nm"), "zoo.o", cwd=folder).splitlines()]
    maths = succeed(compiler, "-E", "-include", "math.h", "-x", "c", "-D_GNU_SOURCE", "-", cwd=folder)
    allowed = {"memcpy", "memmove", "memset", "memcmp", "bcmp", *re.findall(r"(\w+) *\(", maths)}
    assert {name for kind, name in symbols if kind == "U"} <= allowed
    assert {kind for kind, _ in symbols} <= set("UTtRr")
    public = {
        "predict",
        "train",
        "weights",
        "check_weights",
        "state_init",
        "state_seal",
        "state_check",
        "set_learning_rate",
    }
    assert {name for kind, name in symbols if kind in "TR"} == {f"zoo_{name}" for name in public}

    succeed(compiler, "-O2", *STRICT, "zoo.o", "zoo_test.c", "-lm", cwd=folder)
    printed = succeed(folder / "a.out", cwd=folder)
    assert len(set(re.findall(r"loss (\S+)", printed))) == 4
    assert printed.endswith("zoo: passed\n")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_sanitizers_find_nothing(folder, compiler):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    self_test(folder, "-O0", *STRICT, *flags, compiler=needs_program(compiler))


def test_loops_statistics_and_trees_are_as_clean(tmp_path):
    clang, functions = needs_program("clang"), models.loops_and_trees()
    names = {
        str(size) for f in functions.values() for x in f.graph.inputs for size in x.shape if not isinstance(size, int)
    }
    folder = bc.export(functions, tmp_path, name="more", max_dims=dict.fromkeys(names, 5))
    self_test(folder, "-O2", *STRICT)
    self_test(folder, "-O0", *STRICT, "-fsanitize=address,undefined", "-fno-sanitize-recover=all", compiler=clang)


@pytest.mark.parametrize(
    ("target", "threads", "compiler"), [("native", 3, "clang"), ("native", 1, "gcc"), ("portable", 1, "gcc")]
)
def test_chains_and_specialised_tiles_are_as_clean(tmp_path, target, threads, compiler):
    options = {"target": target, "threads": threads, "max_dims": {"batch": 3}}
    folder = bc.export(models.larger_than_cache(), tmp_path, name="large", **options)
    assert "slot * " in (folder / "large.c").read_text()
    flags = ["-march=native", "-pthread", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    self_test(folder, "-O1", *STRICT, *flags, compiler=needs_program(compiler))


def test_portable_code_uses_whatever_vectors_the_flags_allow(tmp_path):
    x, target = bc.input("x", ("batch", 160)), bc.input("target", ("batch", 32))
    result = bc.tanh(x @ models.weight(160, 64)) @ models.weight(64, 32)
    optimizer = bc.optim.SGD(bc.Graph([x], result).parameters(), lr=0.01)
    step = bc.compile([x, target], [bc.mse(result, target), result], optimizer=optimizer)
    folder = step.export(tmp_path, name="broad", max_dims={"batch": 9})
    self_test(folder, *STRICT, "-O0", "-DBASALT_PLAIN_C")
    self_test(folder, *STRICT, "-O3", "-march=native")
    if "#define __AVX2__ " in toolchain().macros:
        self_test(folder, *STRICT, "-O2", "-mavx2", "-mfma", compiler=needs_program("clang"))


def narrow_and_attending():
    """Integer products with and without Winograd's method, narrow weights, and attention with its gradients."""
    x, rng = bc.input("x", ("batch", 3, 12, 12)), np.random.default_rng(0)
    layers = [nn.Conv2d(3, 128, 3, padding=1), nn.ReLU(), nn.Conv2d(128, 128, 3, padding=1, groups=128), nn.ReLU()]
    layers += [
        nn.Conv2d(128, 130, 3, padding=1),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(130, 8, 1),
        nn.Flatten(),
        nn.Linear(288, 21),
    ]
    graph = bc.Graph([x], nn.Sequential(*layers)(x))
    q, mask = bc.input("q", ("batch", 2, 50, 9)), rng.random((50, 50)) < 0.8
    y = bc.attention(q, q[:, :1], q[:, 1:] * 2, mask=mask, causal=True)
    return {
        "codes": bc.compile(bc.quantize(graph, rng.standard_normal((8, 3, 12, 12), "f"))),
        "nibbles": bc.compile(bc.quantize(graph, weights="int4")),
        "attend": bc.compile([q], [y, bc.grad((y * y).sum(), q)]),
    }


@pytest.mark.parametrize(
    ("target", "compiler", "flags"),
    [
        ("native", "gcc", "-O1 -march=native -fsanitize=address,undefined -fno-sanitize-recover=all"),
        ("native", "clang", "-O2 -march=native"),
        ("native", "gcc", "-O0 -march=native -DBASALT_PLAIN_C"),
        ("neon", "aarch64-linux-gnu-gcc", "-O2 -static"),
        ("neondot", "aarch64-linux-gnu-gcc", "-O2 -static -march=armv8.2-a+dotprod"),
        ("portable", "arm-none-eabi-gcc", ""),
    ],
)
def test_integers_and_attention_on_each_cpu(tmp_path, target, compiler, flags):
    emulator = [needs_program("qemu-aarch64"), "-cpu", "max"] if "neon" in target else []
    needs_program(compiler)
    folder = bc.export(narrow_and_attending(), tmp_path, name="narrow", target=target, max_dims={"batch": 2})
    if target == "portable":
        done = on_cortex_m4(folder)
        assert "narrow: passed" in done.stdout + done.stderr
        return
    self_test(folder, *STRICT, *flags.split(), compiler=compiler, emulator=emulator)
    if emulator:
        instruction = "sdot" if target == "neondot" else "sadalp"
        assert instruction in succeed("aarch64-linux-gnu-objdump", "-d", "self_test", cwd=folder)


def test_c99_without_gnu_vectors(folder):
    self_test(folder, "-O0", *STRICT, "-DBASALT_PLAIN_C")


def test_aarch64_with_neon(tmp_path):
    compiler, emulator = needs_program("aarch64-linux-gnu-gcc"), needs_program("qemu-aarch64")
    folder = exported(tmp_path, target="neon", threads=2)
    self_test(folder, "-O2", *STRICT, "-static", "-pthread", compiler=compiler, emulator=[emulator])
    assert re.search(r"fmla\s+v\d+\.4s", succeed("aarch64-linux-gnu-objdump", "-d", "self_test", cwd=folder))


def on_cortex_m4(folder):
    compiler, emulator = needs_program("arm-none-eabi-gcc"), needs_program("qemu-system-arm")
    board = [*CORTEX_M4, "--specs=rdimon.specs", "-T", BOARD / "board.ld", BOARD / "start.c"]
    program = build(folder, "-O2", *STRICT, *board, compiler=compiler)
    options = ["-M", "mps2-an386", "-nodefaults", "-display", "none", "-semihosting"]
    return attempt(emulator, *options, "-kernel", program, cwd=folder)


def test_inference_and_training_on_a_bare_cortex_m4(folder):
    done = on_cortex_m4(folder)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "step 4, loss" in done.stdout + done.stderr
    assert "zoo: passed" in done.stdout + done.stderr
    address, kind = re.search(r"(\w+) (\w) zoo_weights", succeed("arm-none-eabi-nm", "self_test", cwd=folder)).groups()
    assert int(address, 16) < 0x20000000, f"the weights are in RAM, as a symbol of kind {kind}"


def test_mingw(folder):
    program = build(folder, "-O1", *STRICT, compiler=needs_program("x86_64-w64-mingw32-gcc"), program="zoo.exe")
    assert program.read_bytes().startswith(b"MZ")


@pytest.mark.parametrize("target", ["avx2", "avx512", "neon"])
def test_a_simd_target_needs_its_flags(tmp_path, target):
    if platform.machine() != "x86_64":
        unavailable("needs an x86-64 compiler")
    predict, train, _ = models.classifier()
    folder = bc.export({"predict": predict, "train": train}, tmp_path, name="net", target=target, max_dims={"batch": 8})
    done = attempt("cc", "-E", "net.c", cwd=folder)
    assert done.returncode
    assert f"net is for the {target} target" in done.stderr
    if target != "neon":
        program = build(folder, "-O2", *STRICT, *TARGETS[target].flags)
        if toolchain().runs(TARGETS[target]):
            assert succeed(program, cwd=folder).endswith("net: passed\n")


def test_fast_maths_is_refused(folder):
    assert "fast maths" in attempt("cc", "-ffast-math", "-E", "zoo.c", cwd=folder).stderr


def test_cmake_builds_the_library_and_links_it_into_cpp(tmp_path):
    cmake = needs_program("cmake")
    needs_program("c++")
    predict, _, _ = models.classifier()
    folder = predict.export(tmp_path / "a folder", name="m", target="native", threads=2, max_dims={"batch": 2})
    (tmp_path / "main.cpp").write_text(
        '#include "m.h"\n'
        "alignas(M_ALIGNMENT) static char workspace[M_WORKSPACE_BYTES];\n"
        "int main() { float x[6] = {}, y[3]; return m_run(nullptr, m_weights, nullptr, workspace, 1, x, y); }\n"
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(user CXX)\n"
        'add_subdirectory("a folder" m)\nadd_executable(user main.cpp)\ntarget_link_libraries(user m)\n'
    )
    for project in (tmp_path, folder):
        succeed(cmake, "-S", ".", "-B", "build", cwd=project)
        succeed(cmake, "--build", "build", cwd=project)
    succeed(tmp_path / "build" / "user", cwd=tmp_path)
    assert "100% tests passed" in succeed("ctest", cwd=folder / "build")
    assert (folder / "build" / "libm.so").exists()
