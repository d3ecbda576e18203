import re
import tomllib

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn, optim
from basalt_compile.cli import comparing, main
from basalt_compile.native.toolchain import toolchain
from basalt_compile.targets import target_named
from tests.exporting.building import self_test
from tests.support import ROOT, needs_module, run_python

X, Y = np.arange(8, dtype=np.float32).reshape(2, 4), np.float32([[1], [2]])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = bc.input("x", ("batch", 4)), bc.input("y", ("batch", 1))
    product = x @ bc.parameter(np.ones((4, 3)), "weight")
    bc.save("My Net.basalt", bc.Graph([x], product))
    bc.save("two.basalt", bc.Graph([x, y], {"file": product * y, "best": x.argmax(1)}))
    np.save("x.npy", X)
    np.save("y.npy", Y)


@pytest.fixture
def basalt(capsys):
    def call(*arguments):
        status = main(arguments)
        printed = capsys.readouterr()
        assert (status, printed.err) == (0, "")
        return printed.out

    return call


def test_run(basalt):
    assert "[22. 22. 22.]" in basalt("run", "My Net.basalt", "x.npy")
    basalt("run", "My Net.basalt", "x.npy", "-o", "one.npy")
    assert np.load("one.npy").tolist() == [[6] * 3, [22] * 3]

    np.savez_compressed("named.npz", y=Y, x=np.asfortranarray(X.astype(">f8")))
    np.savez("unnamed.npz", X, Y)
    for inputs in (["x.npy", "y.npy"], ["y=y.npy", "x=x.npy"], ["named.npz"], ["unnamed.npz"]):
        basalt("run", "two.basalt", *inputs, "--output", "results.npz")
        with np.load("results.npz") as results:
            assert {name: results[name].tolist() for name in results} == {"file": [[6] * 3, [44] * 3], "best": [3, 3]}


def test_export(basalt, tmp_path):
    assert "my_net_run" in basalt("export", "My Net.basalt", "open", "--max-dim", "batch=6")
    assert "MY_NET_MAX_BATCH 6" in (tmp_path / "open" / "my_net.h").read_text()
    self_test(tmp_path / "open")
    basalt("export", "two.basalt", "fixed", "--dim", "batch=6", "--name", "pair", "--threads", "2", "--target", "avx2")
    header = (tmp_path / "fixed" / "pair.h").read_text()
    assert "avx2 target" in header
    assert (
        "int pair_run(pair_pool *pool, const void *weights, void *state, void *workspace, const float *in_x" in header
    )


def test_inspect_gives_the_figures_of_the_export(basalt, tmp_path):
    printed = basalt("inspect", "two.basalt", "--max-dim", "batch=100").replace(",", "")
    assert re.search(r"input +x +float32\[batch 4\]", printed)
    assert re.search(r"output +best +int64\[batch\]", printed)
    assert int(re.search(r"(\d+) +\d+ +total of", printed)[1]) >= 2 * 100 * 4 * 3
    basalt("export", "two.basalt", "out", "--max-dim", "batch=100")
    macros = dict(re.findall(r"TWO_(\w+)_BYTES (\d+)", (tmp_path / "out" / "two.h").read_text()))
    assert re.search(rf"flash +{macros['WEIGHTS']} ", printed)
    assert re.search(rf"RAM +{int(macros['WORKSPACE']) + 100 * (16 + 4 + 12 + 8)} ", printed)


def test_inspect_writes_a_report(basalt, tmp_path):
    assert "batch = 1" in basalt("inspect", "My Net.basalt", "--html", "report.html")
    assert "<html" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_report_is_of_the_target(basalt, tmp_path):
    for target in ("portable", "neon", "avx2"):
        basalt("inspect", "two.basalt", "x.npy", "y.npy", "--target", target, "--html", "report.html")
        top = (tmp_path / "report.html").read_text(encoding="utf-8").partition("<h2>")[0]
        assert target in top
        assert ("µs" in top) == toolchain().runs(target_named(target))


def test_real_inputs_serve_where_none_can_be_made_up(basalt, tmp_path, capsys):
    x = bc.input("x", ("batch", 1))
    bc.save("picky.basalt", bc.Graph([x], bc.constant([1.0, 2.0])[(x * x - 10**6).astype("int64")]))
    np.save("real.npy", np.full((3, 1), 1000))
    for command, *rest in (["export", "out", "--max-dim", "batch=2"], ["verify"], ["inspect", "--html", "r.html"]):
        assert main([command, "picky.basalt", *rest]) == 1
        assert "give real ones" in capsys.readouterr().err
        basalt(command, "picky.basalt", *rest, "real.npy")
    self_test(tmp_path / "out")


def test_verify_allows_for_rounding_but_sees_a_small_output_that_is_wrong(basalt, monkeypatch, capsys):
    x = bc.input("x", (4, 512))
    far = x + 30
    spread = (far * far).mean(1) - far.mean(1) ** 2
    outputs = {"cancelled": spread, "zero": (x - x.mean()).mean(), "small": x.sum(1) * 1e-9}
    bc.save("noisy.basalt", bc.Graph([x], outputs))
    assert "agrees" in basalt("verify", "noisy.basalt")
    true = comparing.by_reference
    monkeypatch.setattr(comparing, "by_reference", lambda *given: [[a, b, 2 * c] for a, b, c in true(*given)])
    assert main(["verify", "noisy.basalt"]) == 1
    assert "'small' differs" in capsys.readouterr().err


def test_verify_takes_an_onnx_model_that_draws_random_numbers(basalt):
    text = """<ir_version: 8, opset_import: ["": 17]>
        g (float[N, 4] x) => (float[N, 4] y) { noise = RandomUniformLike(x) y = Add(x, noise) }
    """
    needs_module("onnx").save(needs_module("onnx.parser").parse_model(text), "noise.onnx")
    assert "agrees with the NumPy reference" in basalt("verify", "noise.onnx")


def test_bench(basalt):
    printed = basalt("bench", "My Net.basalt", "x.npy", "--seconds", "0", "--threads", "1", "--profile")
    assert "over 3 calls with batch = 2, threads = 1" in printed
    assert "of peak" in printed
    assert "of peak" not in basalt("bench", "My Net.basalt", "--seconds", "0.01")


def test_bench_takes_a_size_that_depends_on_data(basalt):
    x = bc.input("x", ("batch", 4))
    bc.save("masked.basalt", bc.Graph([x], x[x > 4] * 2))
    printed = basalt("bench", "masked.basalt", "x.npy", "--seconds", "0", "--threads", "1", "--profile")
    assert "calls/s, over 3 calls with batch = 2" in printed
    assert f"selected = {(X > 4).sum()}" in printed


def test_a_saved_training_function(basalt, tmp_path):
    x, labels, net = bc.input("x", ("batch", 4)), bc.input("labels", ("batch",), "int64"), nn.Linear(4, 3)
    loss = bc.cross_entropy(net(bc.dropout(x, 0.5)), labels)
    bc.save("step.basalt", bc.compile([x, labels], loss, optimizer=optim.Adam(net.parameters(), 0.1)))
    assert "agrees with the NumPy reference" in basalt("verify", "step.basalt", "--target", "native")
    basalt("export", "step.basalt", "out", "--dim", "batch=3")
    assert "step 4, loss" in self_test(tmp_path / "out")


def test_a_saved_estimator(basalt):
    features, targets = np.random.default_rng(0).normal(size=(30, 4)), np.arange(30) % 2
    model = bc.ml.LogisticRegression().fit(features, targets)
    bc.save("model.basalt", model)
    basalt("run", "model.basalt", "x.npy", "--method", "predict_proba", "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), model.predict_proba(X), atol=1e-5)
    assert "agrees" in basalt("verify", "model.basalt")


def test_verify_fails_when_the_results_differ(basalt, monkeypatch, capsys):
    assert "batch = 2" in basalt("verify", "two.basalt", "x.npy", "y.npy")
    true = comparing.by_reference
    monkeypatch.setattr(comparing, "by_reference", lambda f, inputs, *rest: true(f, [X, Y * 1.01], *rest))
    assert main(["verify", "two.basalt", "x.npy", "y.npy"]) == 1
    assert "'file' differs from the NumPy reference by 9.9e-03" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("found", "expected", "difference"),
    [
        ([1, np.nan, np.inf], [2, np.nan, np.inf], 0.5),
        ([np.nan], [1.0], np.inf),
        ([np.inf], [-np.inf], np.inf),
        ([10**6], [10**6 + 1], np.inf),
        ([1.0], [[1.0]], np.inf),
        ([], [], 0),
    ],
)
def test_difference(found, expected, difference):
    assert comparing.difference(np.array(found), np.array(expected)) == difference


def test_onnx(basalt, tmp_path):
    onnx = needs_module("onnx")
    needs_module("onnxruntime")
    text = """<ir_version: 8, opset_import: ["": 17]>
        g (float[N, 4] x) => (float[N, 2] y) <float[4, 2] w = {1, 0, 0, 1, 1, 0, 0, 1}> { p = MatMul(x, w) y = Relu(p) }
    """
    onnx.save(needs_module("onnx.parser").parse_model(text), "net.onnx")
    assert "[10. 12.]" in basalt("run", "net.onnx", "x.npy")
    assert "agrees with ONNX Runtime, with N = 5" in basalt("verify", "net.onnx")
    basalt("export", "net.onnx", "out", "--dim", "N=3")
    assert "in_x: float32[3, 4]" in (tmp_path / "out" / "net.h").read_text()


def test_cache_and_doctor(basalt, tmp_path, monkeypatch):
    monkeypatch.setenv("BASALT_CACHE_DIR", str(tmp_path))
    assert ": 0 programs" in basalt("cache")
    assert "gives the right answer" in basalt("doctor")
    assert ": 0 programs" not in basalt("cache")
    assert ": 0 programs" in basalt("cache", "--clear")
    assert (tmp_path / "x.npy").exists()


def test_doctor_lists_the_extras_that_users_can_install(basalt):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    listed = ", ".join(re.findall(r"^(?:extras|not installed) +(.*)", basalt("doctor"), re.M)).split(", ")
    assert set(listed) - {"none"} == set(project["optional-dependencies"]) - {"test", "lint", "ci", "bench"}


def test_doctor_names_a_missing_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert main(["doctor"]) == 1
    assert "cannot run the C compiler 'no-such-compiler'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fly", "No such command"),
        ("run", "Missing argument"),
        ("run two.basalt --fast", "No such option"),
        ("run absent.basalt", "absent.basalt is not a file"),
        ("run x.npy", "not a Basalt model"),
        ("run two.basalt x.npy", "no value was given for 'y'"),
        ("run two.basalt y.npy x.npy", "the input 'x' is"),
        ("run two.basalt x.npy absent.npy", "absent.npy: No such file"),
        ("run two.basalt x.npy z=y.npy", "there is no input 'z'"),
        ("run two.basalt x=x.npy x=x.npy", "given twice"),
        ("run two.basalt x.npy cut.npy", "not a whole .npy"),
        ("run two.basalt x.npy objects.npy", "not a whole .npy"),
        ("run two.basalt x.npy two.basalt", "there is no input"),
        ("run two.basalt x.npy y.npy -o out.npy", "write an .npz"),
        ("run two.basalt x.npy y.npy -o out.xlsx", "must end in"),
        ("run two.basalt x.npy y.npy -o absent/out.npz", "No such file"),
        ("run two.basalt --method predict", "for a saved estimator"),
        ("export two.basalt out", "--max-dim batch=SIZE"),
        ("export two.basalt out --dim batch", "NAME=SIZE"),
        ("export two.basalt out --dim rows=2", "'rows'"),
        ("export two.basalt out --dim batch=2 --max-dim batch=2", "open dimensions are []"),
        ("export two.basalt out --dim batch=2 --target z80", "unknown target"),
        ("export two.basalt x.npy --dim batch=2", "cannot write"),
        ("verify two.basalt x.npy y.npy --max-dim batch=1", "above the export's maximum"),
        ("verify two.basalt --tolerance nan", "finite"),
        ("inspect two.basalt --html two.basalt", "is not a report"),
        ("bench two.basalt --threads -1", "threads must be"),
    ],
)
def test_a_mistake_gives_one_line(tmp_path, capsys, arguments, message):
    (tmp_path / "cut.npy").write_bytes((tmp_path / "y.npy").read_bytes()[:-1])
    np.save("objects.npy", np.array([{}]))
    assert main(arguments.split()) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("basalt: ")
    assert message in line


def test_help_and_version(basalt):
    assert all(command in basalt() for command in ("export", "run", "inspect", "bench", "verify", "cache", "doctor"))
    assert "--max-dim" in basalt("export", "--help")
    assert run_python("-m", "basalt_compile", "--version") == f"basalt {bc.__version__}\n"
