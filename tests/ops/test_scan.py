"""Loops, against the same steps written out one after another."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import autodiff, program
from basalt_compile.frontend.tensor import derived
from basalt_compile.ops import activations, assembly, effects, indexing, leaves, reductions, reference, slicing, views
from basalt_compile.ops.contraction import matmul
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.scan import scan
from basalt_compile.ops.transcendental import sin, tanh
from basalt_compile.passes import OPTIONAL


def unrolled(body, initial, sequences, *, length=None, reverse=False):
    steps = range(sequences[0].shape[0] if length is None else length)
    carries, outputs = initial, {}
    for step in reversed(steps) if reverse else steps:
        carries, outputs[step] = body(carries, [slicing.getitem(x, step) for x in sequences])
    return carries, [assembly.stack(column) for column in zip(*(outputs[step] for step in steps), strict=True)]


def compiled(inputs, outputs, **options):
    return bc.compile([derived(x) for x in inputs], [derived(y) for y in outputs], **options)


def flat(results):
    return [*results[0], *results[1]]


def tied_weights(loop, xs, h, w):
    def body(carries, items):
        mixed = tanh(matmul(carries[0], w) + items[0])
        return [matmul(mixed, views.transpose(w)) * 0.5], [mixed * h]

    return flat(loop(body, [h], [xs]))


def swapped_carries(loop, xs, h, w):
    return flat(
        loop(lambda c, x: ([c[1], c[0] * x[0], h], [c[0], x[0], h, c[2]]), [h, h + 1, h * 2], [xs], reverse=True)
    )


def nested(loop, xs, h, w):
    def outer(carries, items):
        def inner(rows, cells):
            return [sin(matmul(rows[0], w) + cells[0] * cells[1])], [rows[0] * reductions.sum(items[0])]

        (row,), (rows,) = loop(inner, [slicing.getitem(h, 0)], [items[0], carries[0]], reverse=True)
        return [tanh(rows + row)], [row]

    return flat(loop(outer, [h], [xs]))


def late_dependence(loop, xs, h, w):
    zeros = views.zeros_like(h)
    return [loop(lambda c, x: ([c[1], c[2], sin(x[0]) + c[0]], []), [zeros] * 3, [xs])[0][0]]


def mixed_dtypes(loop, xs, h, w):
    def body(carries, items):
        value, count, flag = carries
        value = activations.softmax(value + items[0]) * cast(count, value.dtype)
        return [value, count + 1, ~flag], [cast(count, "int8"), flag, reductions.max(value, 1), views.transpose(value)]

    return flat(loop(body, [h, leaves.constant(1, "int32"), leaves.constant(True)], [xs]))


def no_sequence(loop, xs, h, w):
    return flat(loop(lambda c, x: ([tanh(matmul(c[0], w) + slicing.getitem(w, 0))], c), [h], [], length=3))


def no_carry(loop, xs, h, w):
    return flat(loop(lambda c, x: ([], [matmul(x[0], w * w) * matmul(h, w)]), [], [views.flip(xs, 0)]))


def second_order(loop, xs, h, w):
    (last,), _ = loop(lambda c, x: ([tanh(matmul(c[0], w) + x[0])], []), [h], [xs])
    return autodiff.grad(reductions.sum(last * last), [w, xs])


CASES = [tied_weights, swapped_carries, nested, late_dependence, mixed_dtypes, no_sequence, no_carry, second_order]


def with_gradients(case, loop, shapes, dtype):
    inputs = [leaves.placeholder(name, shape, dtype) for name, shape in zip(("xs", "h", "w"), shapes, strict=True)]
    outputs = case(loop, *inputs)
    loss = sum(reductions.sum(sin(y * (index + 1))) for index, y in enumerate(outputs) if y.dtype.kind == "f")
    return inputs, [*outputs, *autodiff.grad(loss, inputs)]


def check(case, rng, dtype="float64", tolerance=1e-9):
    function = compiled(*with_gradients(case, scan, [("seq", "batch", 5), ("batch", 5), (5, 5)], dtype))
    for length, batch in [(1, 1), (4, 3), (5, 2)]:
        arrays = [rng.normal(size=shape).astype(dtype) / 2 for shape in [(length, batch, 5), (batch, 5), (5, 5)]]
        inputs, outputs = with_gradients(case, unrolled, [array.shape for array in arrays], "float64")
        expected = reference.evaluate(outputs, dict(zip(inputs, arrays, strict=True)))
        for got, wanted in zip(function(*arrays), expected, strict=True):
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, rng):
    check(case, rng)


@pytest.mark.parametrize("case", CASES)
def test_the_reference_runs_loops(case, rng):
    arrays = [rng.normal(size=shape) / 2 for shape in [(4, 3, 5), (3, 5), (5, 5)]]
    graphs = (with_gradients(case, loop, [array.shape for array in arrays], "float64") for loop in (scan, unrolled))
    results = (reference.evaluate(outputs, dict(zip(inputs, arrays, strict=True))) for inputs, outputs in graphs)
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-9, strict=True)


def test_in_vectors_with_every_optional_pass_skipped(rng):
    with program.using(skipped=frozenset(OPTIONAL)):
        check(tied_weights, rng, "float32", 1e-4)


@pytest.mark.parametrize("length", ["seq", 0])
def test_no_steps_leave_the_carries_as_they_were(length):
    inputs, outputs = with_gradients(tied_weights, scan, [(length, "batch", 2), ("batch", 2), (2, 2)], "float32")
    function, h = compiled(inputs, outputs), np.float32([[1, 2]])
    last, stacked, for_xs, for_h, for_w = function(np.zeros((0, 1, 2)), h, np.ones((2, 2)))
    np.testing.assert_array_equal(last, h)
    assert stacked.shape == for_xs.shape == (0, 1, 2)
    np.testing.assert_allclose(for_h, np.cos(h), rtol=1e-6)
    np.testing.assert_array_equal(for_w, np.zeros((2, 2)))
    assert function(np.zeros((0, 0, 2)), h[:0], np.ones((2, 2)))[0].shape == (0, 2)


def test_a_guard_in_a_nested_body_fails_the_call_before_state_is_written():
    total, calls = bc.state(np.float32(0)), bc.state(0)
    indices, table = leaves.placeholder("indices", ("rows", "columns"), "int64"), leaves.constant([1.0, 10.0, 100.0])

    def row(carries, items):
        return scan(lambda c, x: ([c[0] + indexing.take(table, x[0])], []), carries, items)

    (last,), _ = scan(row, [total._node], [indices])
    function = compiled([indices], [last], updates={total: derived(last), calls: calls + 1})
    assert function([[0, 1], [2, 2]]) == 211
    with pytest.raises(bc.ParameterError, match="out of range"):
        function([[0, 3], [0, 0]])
    assert (total.numpy(), calls.numpy()) == (211, 1)
    assert function(np.zeros((0, 2), np.int64)) == 211


def test_a_loop_reads_a_state_before_its_update_is_written():
    weight, xs = bc.state(np.float32([2, 3])), leaves.placeholder("xs", ("seq", 2))
    (last,), _ = scan(lambda c, x: ([c[0] * weight._node + x[0]], []), [views.full((2,), 1.0)], [xs])
    function = compiled([xs], [last], updates={weight: weight + 1})
    np.testing.assert_array_equal(function(np.zeros((3, 2))), [8, 27])
    np.testing.assert_array_equal(function(np.zeros((2, 2))), [9, 16])


def test_a_graph_with_a_loop_applies_to_its_own_result_under_other_names():
    xs, scale = leaves.placeholder("xs", ("seq",)), leaves.placeholder("scale", ())
    _, (sums,) = scan(lambda c, x: ([c[0] + x[0]], [(c[0] + x[0]) * scale]), [leaves.constant(0.0)], [xs])
    graph, x = bc.Graph([derived(xs), derived(scale)], derived(sums)), bc.input("x", ("time",))
    for given in (x, graph.inputs[0]):
        once = graph(given, bc.constant(1.0))
        twice, rescaled = graph(once, bc.constant(2.0)), graph(given, once.sum())
        results = bc.compile([given], [twice, rescaled, bc.grad(twice.sum(), given)])([1, 2, 3])
        np.testing.assert_array_equal(results, [[2, 8, 20], [10, 30, 60], [12, 6, 2]])


def test_bad_loops_are_refused():
    xs, zero, count = leaves.placeholder("xs", (3,)), leaves.constant(0.0), bc.state(np.float32(0), "count")._node
    with pytest.raises(bc.ShapeError, match="one length"):
        scan(lambda c, x: (c, x), [], [xs], length=4)
    with pytest.raises(bc.ShapeError, match="next value"):
        scan(lambda c, x: ([xs], []), [zero], [xs])
    with pytest.raises(bc.ParameterError, match=r"float32.*int32"):
        scan(lambda c, x: ([cast(x[0], "int32")], []), [zero], [xs])
    with pytest.raises(bc.UnsupportedError, match="count cannot update"):
        scan(lambda c, x: (c, [effects.with_update(x[0], count, x[0])]), [], [xs])
    leaked = []
    scan(lambda c, x: (c, leaked.extend(x) or x), [], [xs])
    with pytest.raises(bc.GraphError, match="outside the loop"):
        compiled([xs], leaked)
