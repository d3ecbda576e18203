"""A self-test compares results that depend on the model, on inputs that the model is meant for."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn
from basalt_compile.exporting import trials
from basalt_compile.frontend.specification import Specification
from basalt_compile.frontend.tensor import lift
from basalt_compile.ops import effects
from tests.exporting.building import STRICT, attempt, build, self_test
from tests.support import needs_module


def made_up(graph, **dims):
    computation = Specification.of(graph).explicit
    return trials.arrays(next(trials.made_up(computation, dims)), computation.inputs, dims)


def test_indices_span_their_own_tables_and_a_mask_stays_one():
    ids, mask = bc.input("ids", ("n", 2), "int32"), bc.input("mask", ("n", 1), "int64")
    labels, codes = bc.input("labels", ("n",), "int64"), bc.input("codes", ("n",))
    rows = nn.Embedding(30_000, 7)(ids[:, 0]) + nn.Embedding(3, 7)(ids[:, 1] - 100)
    logits = rows * mask + nn.Embedding(4, 7)(codes.astype("int64"))
    ids, mask, labels, codes = made_up(bc.Graph([ids, mask, labels, codes], bc.cross_entropy(logits, labels)), n=200)
    assert 0 <= ids[:, 0].min() < 3000 < 27_000 < ids[:, 0].max() < 30_000
    assert [set(x.ravel()) for x in (ids[:, 1], mask, labels, codes)] == [
        {100, 101, 102},
        {0, 1},
        set(range(7)),
        set(range(4)),
    ]


@pytest.mark.parametrize("unknown", ["error", "ignore"])
def test_each_column_gets_its_own_categories(unknown, rng):
    needs_module("sklearn")
    from sklearn import compose, impute, pipeline, preprocessing

    x = np.c_[rng.choice([900.0, 1500.5], 50), rng.normal(size=50), rng.choice([-7.0, 3.0, 8.0], 50)]
    encoder = preprocessing.OneHotEncoder(handle_unknown=unknown, sparse_output=False)
    columns = compose.make_column_transformer((encoder, [2, 0]), remainder="passthrough")
    model = pipeline.make_pipeline(impute.SimpleImputer(strategy="most_frequent"), columns).fit(x)
    (rows,) = made_up(bc.from_sklearn(model, method="transform"), batch=50)
    assert [set(rows[:, 0]), len(set(rows[:, 1])) > 20, set(rows[:, 2])] == [{900, 1500.5}, True, {-7, 3, 8}]


def guarded(x, holds):
    return lift(effects.guard)(x, holds.all(), "it is out of range")


def awkward(name):
    x, weight, total = bc.input("x", ("n",)), bc.parameter(np.float32([1.25]), "w"), bc.state(np.zeros(1), "total")
    if name == "no outputs":
        return bc.compile([x], [], updates={total: total + x.sum() * weight})
    outputs = {
        "categories": lambda: guarded(x, (x[:, None] == bc.constant([7.0, 9.5])).any(1)) * weight,
        "empty at first": lambda: x[20:] * weight,
        "above one": lambda: bc.arccosh(x) * weight,
        "tiny": lambda: x * weight * 1e-9,
    }
    return bc.compile([x], outputs[name]())


@pytest.mark.parametrize("name", ["categories", "empty at first", "above one", "tiny", "no outputs"])
def test_a_wrong_weight_fails_the_self_test(tmp_path, name):
    self_test(awkward(name).export(tmp_path, name="net", max_dims={"n": 32}), *STRICT)
    source = (tmp_path / "net.c").read_text()
    assert "3fa00000u" in source  # 1.25
    (tmp_path / "net.c").write_text(source.replace("3fa00000u", "3fb00000u"))
    assert "in call 1, not" in attempt(build(tmp_path), cwd=tmp_path).stdout


def test_a_model_that_no_made_up_input_suits_needs_real_ones(tmp_path):
    x = bc.input("x", ("n",))
    functions = {"picky": bc.compile([x], guarded(x, x * x > 1e7) * 2), "nan": bc.compile([x], bc.log(x - 1000))}
    options, real = {"name": "net", "max_dims": {"n": 8}}, np.arange(5000, 1_005_000)
    for inputs, message in [
        (None, "'picky' .* made-up inputs .*it is out of range.*inputs="),
        ({"picky": real}, "'nan' .*no finite result"),
        ({"picky": np.ones(3)}, "the given inputs .*it is out of range"),
        ({"picky": real[:0]}, "would compare nothing"),
        ({"pick": real}, "among the functions' names"),
        ({"picky": {"y": real}}, "no input 'y'"),
    ]:
        with pytest.raises(bc.ParameterError, match=message):
            bc.export(functions, tmp_path, inputs=inputs, **options)
    assert not list(tmp_path.iterdir())
    self_test(bc.export(functions, tmp_path, inputs={"picky": (real,), "nan": {"x": real[:3]}}, **options), *STRICT)
    assert (tmp_path / "net_test.c").stat().st_size < 20_000
