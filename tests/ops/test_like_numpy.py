"""Functions that are composed from primitives, against NumPy's own: shapes, dtypes and values, with named sizes."""

import itertools

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile.graph import sizes, walk
from basalt_compile.ops import reference

EXPRESSIONS = """
x[1]; x[-1, 2]; x[..., -2]; x[None, :, None, 1]; x[:, ::-1, 1::2]; x[100:]; x[-100:100]; x[::10**30]; x[()]
x[[1, 0, -1]]; x[:, [0, 2], [1, 3]]; x[[0, 1], :, [1, 3]]; x[0, :, [1, 3]]; x[:, 0, [1, 3]]; x[[[0], [1]], [1, 2]]
x[:, [0], ..., [1]]; x[[0], None, [1]]; x[..., [1], 0]
x.reshape(-1); x.reshape(-1, 2, 6); x.reshape(x.shape[0], -1); x.T; x.transpose(1, -1, 0); x.swapaxes(0, 2)
m.moveaxis(x, 0, -1); m.expand_dims(x, (0, -1)); m.squeeze(x[:, :1], 1); m.flip(x); m.flip(x, (0, 2))
m.broadcast_to(x[:, :1], (2, *x.shape)); m.tile(x, 2); m.tile(x, (2, 1, 2, 1)); m.repeat(x, 3, 0); m.repeat(x, 2)
m.concatenate([x, x[:1]]); m.concatenate([x, x[..., :0], x], -1); m.stack([x, x], -1); m.stack([x, x], 1)
m.split(x, 2, -1)[1]; m.split(x, [1, -1])[1]; m.split(x, np.array([1, 3]), 2)[2]
m.pad(x, 1); m.pad(x, (1, 2), constant_values=3); m.pad(x, np.array([[0, 1], [2, 0], [0, 0]]))
m.pad(x, 5, 'edge'); m.pad(x, 7, 'reflect'); m.pad(x, (2, 7), 'symmetric'); m.pad(x, (7, 1), 'wrap')
m.tril(x, 1); m.triu(x, -1); m.arange(x.shape[0]); m.arange(7, x.shape[0], -2); m.full((2, 3), x.shape[0])
m.full(x.shape, x.sum()); m.full((2, 2), [1, 2], 'int8'); m.zeros_like(x); m.ones_like(x > 0)
x.sum(); x.sum((0, -1), keepdims=True); x.sum(()); x.prod(1); x.mean(0); x.var(1, ddof=1); x.std((0, 1))
x.max(); x.min(0); x.argmax(); x.argmin(1, keepdims=True); x.argmax(keepdims=True); (x > 0).sum(1); (x > 0).all(2)
x.astype('int8').sum(); (x > 0).astype('uint8').cumsum(1); x.cumsum(); m.sort(x, 0); m.argsort(x, 1)
m.take(x, [5, -1]); m.take(x, [[1], [0]], 2); m.take_along_axis(x, m.argsort(x, 1)[:1], 1)
x @ x[0].T; x[0, 0] @ x.swapaxes(1, 2); x @ x[0, 0]; x[0, 0] @ x[0, 0]; x[:, None] @ x.swapaxes(1, 2)
m.einsum('bij,bkj', x, x); m.einsum('...j,...j->...', x, x[0]); m.einsum('bii->bi', x[..., :3]); m.einsum('kji', x)
m.einsum('aij,bij,bkl->lka', x, x, x); m.einsum('i,j', x[0, 0], x[1, 1]); m.einsum('bij,bij->j', x[:, :1], x)
m.clip(x, -0.5, None); m.clip(x, 1, -1); m.clip(x, x[0], 1); m.where(x, 1, x); m.round(x * 4); x // 0.3; x % -0.7
m.logical_xor(x > 0, x); m.logical_not(x); m.isinf(1 / (x - x)); 2**x
"""


@pytest.mark.parametrize("first", [5, "n"])
@pytest.mark.parametrize("expression", [each for line in EXPRESSIONS.strip().splitlines() for each in line.split("; ")])
def test_expression(expression, first, rng):
    x, array = bc.input("x", (first, 3, 4)), rng.standard_normal((5, 3, 4), np.float32)
    (got,) = reference.evaluate([eval(expression, {"m": bc, "np": np, "x": x})._node], {x._node: array})
    with np.errstate(all="ignore"):
        wanted = np.asarray(eval(expression, {"m": np, "np": np, "x": array}))
    np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=1e-5, strict=True)


def test_slices_of_a_named_dimension_and_their_gradients():
    x, bounds = bc.input("x", ("n",)), [None, 0, 3, -1, -4]
    keys = [slice(*parts) for parts in itertools.product(bounds, bounds, [1, 3, -1, -2])]
    nodes = [y._node for key in keys for y in (x[key], bc.grad(x[key].sum(), x))]
    needs = [need for node in walk.ordered(nodes) if node.op.requires for need in node.op.requires(node)]
    for length in range(7):
        array = np.arange(length, dtype=np.float32)
        assert [need for need in needs if sizes.evaluate(need.left - need.right, {"n": length}) < 0] == []
        wanted = [y.tolist() for key in keys for y in (array[key], np.isin(array, array[key]))]
        assert [y.tolist() for y in reference.evaluate(nodes, {x._node: array})] == wanted


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float32", 2.5, "float32"),
        ("float16", 1e3, "float16"),
        ("int8", 3, "int8"),
        ("bool", 3, "int64"),
        ("uint8", sizes.named("n"), "int64"),
        ("int64", 0.5, "float32"),
        ("int64", "float16", "float16"),
        ("int8", "uint8", "int16"),
        ("float32", "float64", "float64"),
        ("float32", np.ones(2), "float32"),
        ("float64", np.ones(2), "float64"),
    ],
)
def test_promotion(left, right, result):
    other = bc.input("b", (2,), right) if isinstance(right, str) else right
    assert (bc.input("a", (2,), left) * other).dtype == result


@pytest.mark.parametrize(
    ("expression", "error", "words"),
    [
        ("x @ x", bc.ShapeError, r"inner sizes differ: x is \(n, 3, 4\)"),
        ("x + x[..., :3]", bc.ShapeError, "do not broadcast"),
        ("x[0].reshape(5, -1)", bc.ShapeError, "cannot become"),
        ("x.sum(3)", bc.ShapeError, "no axis 3"),
        ("x.sum((1, -2))", bc.ShapeError, "repeated"),
        ("x[:, :0].max(1)", bc.ShapeError, "empty axis"),
        ("x[0, 0, 0, 0]", bc.ShapeError, "at most 3 indices"),
        ("m.concatenate([x, x[0]])", bc.ShapeError, "may differ only"),
        ("m.mse(x[..., 0], x[..., :1])", bc.ShapeError, "reshape one"),
        ("m.grad(x, x)", bc.ShapeError, "sum or mean"),
        ("m.input('y', (-1, 3))", bc.ShapeError, "a name"),
        ("x[:, 3]", bc.ParameterError, "out of range"),
        ("x[x]", bc.ParameterError, "must be an integer"),
        ("m.where(x > 0)", bc.ParameterError, "takes 3 operands, not 1"),
        ("m.maximum(x, x, x)", bc.ParameterError, "takes 2 operands, not 3"),
        ("m.full(2, '1', 'float32')", bc.ParameterError, "real number"),
        ("x & x", bc.ParameterError, "astype"),
        ("x.astype('complex64')", bc.ParameterError, "use one of"),
        ("x.astype('uint8') + 256", bc.ParameterError, "cannot hold 256"),
        ("x.astype('uint64') + x.astype('int8')", bc.ParameterError, "astype"),
        ("m.cross_entropy(x, x[..., 0])", bc.ParameterError, "use int64"),
        ("m.einsum('ijk->l', x)", bc.ParameterError, "label"),
        ("m.arange(0.5, x.shape[0])", bc.UnsupportedError, "whole numbers"),
    ],
)
def test_a_mistake_is_named_as_the_graph_is_built(expression, error, words):
    with pytest.raises(error, match=words):
        eval(expression, {"m": bc, "x": bc.input("x", ("n", 3, 4))})
