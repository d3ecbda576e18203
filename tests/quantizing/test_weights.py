import copy

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn
from basalt_compile.quantizing import formats
from tests.quantizing.building import column, distance, meaning, mlp, nodes

LIMITS = {"int8": (0.015, 0.3), "int4": (0.15, 0.18), "float16": (1e-3, 0.52), "bfloat16": (5e-3, 0.52)}


@pytest.mark.parametrize("weights", LIMITS)
def test_each_format_is_near_and_small_and_saved_narrow(weights, rng, tmp_path):
    graph, _ = mlp(96, 64, 32)
    x, (error, share) = rng.standard_normal((5, 96), np.float32), LIMITS[weights]
    expected, small = meaning(graph, x), bc.quantize(graph, weights=weights)
    assert column(small, "format") == {"0.weight": weights, "2.weight": weights}
    assert small.report.bytes < share * small.report.bytes_before
    bc.save(tmp_path / "small.basalt", small)
    assert (tmp_path / "small.basalt").stat().st_size < small.report.bytes + 5000
    x[4, 7] = np.nan
    result = bc.compile(bc.load(tmp_path / "small.basalt"))(x)
    assert 0 < distance(result[:4], expected[:4]) < error
    assert np.isnan(result[4]).all()
    np.testing.assert_array_equal(meaning(graph, x[:4]), expected[:4])


@pytest.mark.parametrize("weights", LIMITS)
def test_the_reported_error_is_the_weights(weights, rng):
    weight, x = rng.standard_normal((64, 6), np.float32) * 100, bc.input("x", (64, 64))
    weight[:, 2] = 0
    small = bc.quantize(bc.Graph([x], x @ bc.constant(weight)), weights=weights)
    assert small.report.rows[0].weight_error == pytest.approx(distance(meaning(small, np.eye(64)), weight), rel=0.01)


def test_the_search_beats_scaling_by_the_largest_weight(rng):
    weight = rng.standard_normal((200, 32), np.float32)
    step = np.abs(weight).max(1, keepdims=True) / 7
    assert formats.int4(weight, (0,), "w").error < 0.87 * distance(np.rint(weight / step) * step, weight)


PRODUCTS = {
    "transposed": ((30, 64), (5, 64), lambda x, w: x @ w.T),
    "reshaped": ((30, 64), (5, 8, 8), lambda x, w: x @ w.reshape(5, 64).T),
    "sliced": ((30, 64), (64, 10), lambda x, w: x @ w[:, :5] + x @ w[:, 5:]),
    "computed": ((30, 64), (64, 5), lambda x, w: x @ (w / (w * w).sum(0).sqrt())),
    "on the left": ((64, 3), (5, 64), lambda x, w: w @ x),
    "left of a stack": ((2, 64, 3), (5, 64), lambda x, w: w @ x),
    "a stack": ((2, 3, 64), (2, 64, 5), lambda x, w: x @ w),
    "a stack on the left": ((2, 64, 3), (2, 5, 64), lambda x, w: w @ x),
    "a stack of one": ((2, 3, 64), (1, 64, 5), lambda x, w: x @ w),
    "a vector": ((30, 64), (64,), lambda x, w: x @ w),
    "two axes deep": ((30, 8, 8), (8, 2, 8, 3), lambda x, w: bc.einsum("bhd,hidj->bij", x, w)),
    "grouped": ((1, 16, 4, 4), (6, 8, 2, 2), lambda x, w: bc.conv2d(x, w, groups=2)),
    "upsampling": ((1, 32, 3, 3), (32, 3, 2, 2), lambda x, w: bc.conv_transpose2d(x, w, stride=2)),
    "in float16": ((30, 64), (5, 64), lambda x, w: x.astype("float16") @ bc.constant(w.numpy(), "float16").T),
}


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("case", PRODUCTS)
def test_a_weight_is_found_however_it_is_read(case, weights, rng):
    given, shape, product = PRODUCTS[case]
    x, data = bc.input("x", given), rng.standard_normal(given, np.float32)
    graph = bc.Graph([x], product(x, bc.parameter(rng.standard_normal(shape))))
    small = bc.quantize(graph, weights=weights)
    assert {row.format for row in small.report.rows} == {weights}
    assert small.parameters() == []
    assert distance(meaning(small, data), meaning(graph, data)) < LIMITS[weights][0]


@pytest.mark.parametrize("weights", LIMITS)
def test_a_tied_embedding_is_held_once(weights):
    ids, embedding = bc.input("ids", ("seq",), "int64"), nn.Embedding(50, 64)
    graph = bc.Graph([ids], embedding(ids).tanh() @ embedding.weight.T + embedding.weight.sum(1))
    small = bc.quantize(graph, weights=weights)
    assert column(small, "kind") == {"weight": "embedding and product"}
    assert [x.dtype.name for x in nodes(small, "constant") if x.count > 50] == [weights.replace("4", "8")]
    assert small.parameters() == []
    assert distance(meaning(small, [3, 49]), meaning(graph, [3, 49])) < 0.015


def test_a_weight_that_is_read_both_ways_is_held_once(rng):
    x, w, data = bc.input("x", (2, 32)), bc.parameter(rng.standard_normal((32, 32))), rng.standard_normal((2, 32))
    graph = bc.Graph([x], (x @ w).relu() @ w.T)
    small = bc.quantize(graph)
    assert small.report.bytes < 32 * 32 + 20
    assert distance(meaning(small, data), meaning(graph, data)) < 0.02


def test_what_a_format_cannot_hold_is_kept_and_the_table_says_why(rng):
    x, ids, weight = bc.input("x", (2, 40)), bc.input("ids", (2,), "int64"), rng.standard_normal((40, 40))
    outputs = [x @ bc.constant(weight * size) for size in (1, 1e5, 1e-9, np.inf)]
    outputs += [x @ bc.constant(weight, "float64"), x @ bc.state(weight)]
    outputs += [x * bc.constant(np.sin(weight))[ids], x + bc.constant(np.triu(np.full((40, 40), -1e9), 1))[ids]]
    small = bc.quantize(bc.Graph([x, ids], outputs), weights="float16")
    beyond = "beyond the range of float16"
    reasons = ["", beyond, beyond, "not finite", "computed in float64", "a table of factors", "a mask"]
    assert [row.note.removeprefix("kept: ") for row in small.report.rows] == reasons
    assert "kept: not finite" in str(small.report)
    assert column(bc.quantize(bc.Graph([x], outputs[0]), weights="int4"), "format") == {"weight0": "int8"}


def test_layers_are_excluded_by_module_weight_or_name():
    graph, net = mlp(8, 8, 8)
    for exclude in (net[2], [net[2].weight], "2", ["2.weight"], ["[12].w*"]):
        small = bc.quantize(graph, exclude=exclude)
        assert column(small, "format") == {"0.weight": "int8", "2.weight": "float32"}
        assert any(tensor is net[2].weight for tensor in small.parameters())
        assert len(nodes(small, "round_rows")) == 1
    with pytest.raises(bc.ParameterError, match=r"'head', which matches none of the graph's weights: 0\.weight, 2\."):
        bc.quantize(graph, exclude=["head"])
    with pytest.raises(bc.ParameterError, match="exclude takes names, modules and weights, not int"):
        bc.quantize(graph, exclude=2)


def test_changing_the_original_leaves_the_result_alone():
    graph, net = mlp(8, 8, 8)
    small, x = bc.quantize(graph), np.ones((1, 8))
    before = meaning(small, x)
    net[2].bias.assign(np.ones(8))
    np.testing.assert_array_equal(meaning(small, x), before)
    np.testing.assert_array_equal(meaning(copy.deepcopy(small), x), before)


def test_a_dense_weight_that_is_kept_still_has_the_fans_of_one():
    x = bc.input("x", ("batch", 1))
    (weight,) = bc.quantize(bc.Graph(x, nn.Linear(1, 2000, bias=False)(x))).parameters()
    assert nn.init.kaiming_normal_(weight, nonlinearity="linear").numpy().std() == pytest.approx(1, rel=0.1)


def test_bad_arguments_are_refused():
    graph, net = mlp(8, 8, 8)
    with pytest.raises(bc.ParameterError, match="quantize takes a Graph, not Sequential"):
        bc.quantize(net)
    with pytest.raises(bc.ParameterError, match=r"weights must be one of 'int8', .* not 'int3'"):
        bc.quantize(graph, weights="int3")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_model_in_16_bits_keeps_its_dtypes(dtype, rng):
    ids, table = bc.input("ids", ("seq",), "int64"), bc.constant(rng.standard_normal((20, 32)), dtype)
    graph = bc.Graph([ids], table[ids] @ table.T)
    small = bc.quantize(graph)
    assert [(row.format, row.bytes_before) for row in small.report.rows] == [("int8", 20 * 32 * 2)]
    assert small.outputs[0].dtype == graph.outputs[0].dtype
    assert distance(meaning(small, [1, 2]), meaning(graph, [1, 2]).astype("f")) < 0.015
