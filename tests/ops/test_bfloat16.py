import pickle

import numpy as np
import pytest
import safetensors.numpy
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import basalt_compile as bc
from basalt_compile import nn, optim
from basalt_compile.cli.verifying import _built
from tests.support import needs_module

EVERY = np.arange(2**16, dtype=np.uint16)
pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")


def assert_same_bits(found, wanted):
    numbers = ~np.isnan(wanted)
    assert_array_equal(np.isnan(found), ~numbers)
    assert found.dtype == wanted.dtype
    assert found[numbers].tobytes() == wanted[numbers].tobytes()


def test_casts_round_to_the_nearest_even_and_keep_nan():
    narrow, single, double = (bc.input(dtype, (dtype,), dtype) for dtype in ("bfloat16", "float32", "float64"))
    casts = [narrow.astype("float32"), narrow.astype("float16"), single.astype(bfloat16), double.astype(bfloat16)]
    function = bc.compile([narrow, single, double], casts)
    singles = (EVERY.astype(np.uint32)[:, None] << 16 | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001])).view(np.float32)
    # Just off a tie, a double must not be rounded to the tie first.
    ties, below = singles[:0x7F80, 3].astype(np.float64), EVERY[:0x7F80]
    doubles = np.concatenate([ties * (1 - 2**-40), ties, ties * (1 + 2**-40), [np.nan, -1e300, -1e-300]])
    nearest = np.concatenate([below, below + below % 2, below + 1, np.uint16([0x7FC0, 0xFF80, 0x8000])])

    wide, half, from_single, from_double = function(EVERY.view(bfloat16), singles.ravel(), doubles)
    assert_same_bits(wide, singles[:, 0])
    assert_same_bits(half, singles[:, 0].astype(np.float16))
    assert_same_bits(from_single, singles.ravel().astype(bfloat16))
    assert_same_bits(from_double, nearest.view(bfloat16))


def test_it_promotes_as_a_float():
    x = bc.input("x", (2,), "bfloat16")
    others = {"float16": "float32", "float32": "float32", "int64": "bfloat16", "bool": "bfloat16"}
    assert {name: (x + bc.input("y", (2,), name)).dtype.name for name in others} == others
    assert (x * bfloat16(2)).dtype == (x / 3).dtype == x.sum().dtype == bc.exp(x).dtype == bfloat16


def test_operations_are_those_of_float32_rounded(rng):
    def results(x):
        windows = bc.conv2d(x.reshape(1, 1, 4, 6), x[:2, :2].reshape(1, 1, 2, 2))
        moved = [
            bc.top_k(x, 2)[0],
            bc.sort(x),
            x[[2, 0]],
            bc.pad(x, 1),
            bc.where(x > 0, x, -np.inf),
            bc.floor(x),
            x.argmax(1),
        ]
        return [x * x, x @ x.T, x.mean(0), bc.cumsum(x, 1), bc.softmax(x), bc.isnan(x), windows, *moved]

    x, values = bc.input("x", (4, 6), "bfloat16"), rng.normal(size=(4, 6)).astype(bfloat16)
    narrow = results(x)
    wanted = [y.astype(like.dtype) for y, like in zip(results(x.astype("float32")), narrow, strict=True)]
    assert {y.dtype.name for y in narrow} == {"bfloat16", "bool", "int64"}
    found = bc.compile([x], narrow + wanted)(values)
    for ours, theirs in zip(found[: len(narrow)], found[len(narrow) :], strict=True):
        assert_allclose(ours.astype(float), theirs.astype(float), 2**-7)


def test_a_parameter_trains():
    weight = bc.parameter([1.0, -2.0], "w", "bfloat16")
    step = bc.compile([], (weight * weight).sum(), optimizer=optim.SGD([weight], lr=0.25))
    assert step() == 5
    assert_array_equal(weight.numpy(), np.array([0.5, -1], bfloat16), strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_weights_are_saved_narrow_and_exported(dtype, rng, tmp_path):
    x, values = bc.input("x", (3, 128), dtype), rng.normal(size=(3, 128)).astype(dtype)
    weight = bc.parameter(rng.normal(size=(128, 128)), "w", dtype)
    function = bc.compile([x], x @ weight + bc.constant(rng.normal(size=128), dtype=dtype))
    bc.save(tmp_path / "model.basalt", function)
    assert (tmp_path / "model.basalt").stat().st_size < 2.2 * 128 * 128
    wanted = function(values)
    assert_same_bits(bc.load(tmp_path / "model.basalt")(values), wanted)
    assert_same_bits(pickle.loads(pickle.dumps(function))(values), wanted)

    function.export(tmp_path / "c", name="model")
    found = _built(tmp_path / "c").run(values)
    assert found.dtype == dtype
    assert_allclose(found.astype(float), wanted.astype(float), 2**-6, 2**-4)


def test_checkpoints_load(tmp_path):
    layer = nn.Linear(2, 1, bias=False)
    safetensors.numpy.save_file({"weight": np.array([[1, -2]], bfloat16)}, tmp_path / "model.safetensors")
    layer.load_state_dict(tmp_path / "model.safetensors", layout="torch")
    assert layer.weight.numpy().tolist() == [[1], [-2]]
    layer.load_state_dict({"weight": needs_module("torch").tensor([[3, 0.5]]).bfloat16()}, layout="torch")
    assert layer.weight.numpy().tolist() == [[3], [0.5]]
