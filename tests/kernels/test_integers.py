"""Products of codes are exact on every target, also where all codes are at their limits; narrow weights stay narrow."""

import re

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn, program
from basalt_compile.kernels.loop.planner import LoopNest
from basalt_compile.kernels.movement.winograd import Transform
from basalt_compile.kernels.product.plans import Product
from basalt_compile.ops import reference
from basalt_compile.targets import ALL_TARGETS, TARGETS
from tests.differential.scripts import QUANTISING
from tests.support import plans_of

each_target = pytest.mark.parametrize("target", ALL_TARGETS.values(), ids=ALL_TARGETS)
quantize, dequantize, centred, round_rows, unpacked = QUANTISING.values()


def codes(rng, dtype, *shape):
    """Half of them are the lowest or the highest."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rng.integers(2 * low - 128, 2 * high + 128, shape).clip(low, high).astype(dtype)


def compiled(target, inputs, outputs):
    with program.using(target=target):
        return bc.compile(inputs, outputs)


def check(function, arrays, rtol=0):
    feeds = {x._node: array for x, array in zip(function.graph.inputs, arrays, strict=True)}
    wanted = reference.evaluate([y._node for y in function.graph.outputs], feeds)
    for index, (got, expected) in enumerate(zip(function(*arrays), wanted, strict=True)):
        atol = rtol * np.abs(expected[np.isfinite(expected)], dtype=float).max(initial=0)
        np.testing.assert_allclose(got, expected, rtol=0, atol=atol, err_msg=f"output {index}", strict=True)


def in_integers(function):
    return [
        plan.microkernel.formats.sums == "int32" and plan.types.right != "int32_t"
        for plan in plans_of(function, Product)
    ]


def prepared_bytes(function):
    prepare = function._executable.program.prepare
    return sum(x.count * x.dtype.itemsize for x, _ in prepare.schedule.computation.updates) if prepare else 0


@each_target
def test_dense_products_are_exact(target, rng):
    a, b, zero = bc.input("a", ("n", 301), "uint8"), bc.input("b", (301, 21), "int8"), bc.input("zero", (), "uint8")
    signed, unsigned = codes(rng, "int8", 301, 77), codes(rng, "uint8", 40, 301)
    signed[:, 0], signed[:, 1] = -128, 127
    outputs = [
        centred(a) @ centred(bc.constant(signed)),
        centred(a, zero) @ centred(bc.constant(unsigned), codes(rng, "uint8", 40, 1)).T,
        centred(a, a[:, :1]) @ centred(b, b[0]),
        centred(b).T @ centred(bc.constant(signed), np.int8(-128)),
    ]
    function = compiled(target, [a, b, zero], outputs)
    assert in_integers(function) == [True] * 4
    for rows in (0, 1, 5, 6, 7, 100):
        left = codes(rng, "uint8", rows, 301)
        left[:1] = 255
        check(function, [left, codes(rng, "int8", 301, 21), codes(rng, "uint8")])


@each_target
def test_convolutions_are_exact(target, rng):
    x = bc.input("x", ("n", 6, 13, 11), "uint8")

    def conv(image, shape, zeros=False, **options):
        zero = codes(rng, "int8", shape[0], 1, 1, 1) if zeros else None
        return bc.conv2d(
            centred(image, np.uint8(200)), centred(bc.constant(codes(rng, "int8", *shape)), zero), **options
        )

    outputs = [
        conv(x[:, :3], (19, 3, 3, 3), zeros=True, stride=2, padding=1),
        conv(x, (33, 6, 1, 1), zeros=True),
        conv(x, (8, 3, 3, 2), zeros=True, groups=2, padding=2, dilation=2),
        conv(x, (6, 1, 3, 3), zeros=True, groups=6, padding=1),
    ]
    function = compiled(target, [x], outputs)
    assert in_integers(function) == [True] * 3
    check(function, [codes(rng, "uint8", 2, 6, 13, 11)])


def rounded(x, scale=2**-4, zero=-100):
    return dequantize(quantize(x, scale, np.int8(zero)), scale, np.int8(zero))


def weights(rng, *shape, scale=2**-12):
    """The scales are powers of two, so that float32 holds the reference's sums of small networks exactly."""
    scales = scale * 2.0 ** rng.integers(0, 3, (shape[0], *[1] * (len(shape) - 1)))
    return dequantize(bc.constant(codes(rng, "int8", *shape)), scales)


@each_target
def test_a_network_keeps_its_activations_narrow(target, rng):
    x = bc.input("x", (1, 3, 20, 18))
    y = rounded(bc.relu(bc.conv2d(rounded(x, zero=3), weights(rng, 24, 3, 3, 3, scale=2**-9), padding=1)))
    y = rounded(bc.max_pool2d(y, 3, stride=2, padding=1))
    z = rounded(bc.clip(bc.conv2d(y, weights(rng, 24, 1, 3, 3, scale=2**-9), groups=24, padding=1), 0, 6))
    z = rounded(bc.conv2d(z, weights(rng, 24, 24, 1, 1), np.arange(24) / 8) + y)
    z = rounded(bc.concatenate([z, y], 1), 2**-3, 0)
    outputs = [quantize(bc.conv2d(z, weights(rng, 9, 48, 1, 1)), 2**-5, np.uint8(7)), z.mean((2, 3))]
    function = compiled(target, [x], outputs)
    assert in_integers(function) == [True] * 3
    stored = [member.node for step in function._executable.program.run.steps for member in step.group.stored]
    assert max(node.dtype.itemsize for node in stored if node.count > 100) <= 2
    vectors = all(sweep.step > 1 for plan in plans_of(function, LoopNest)[1:3] for sweep, _ in plan.points[0][1])
    assert vectors or target.fixed_point
    check(function, [rng.normal(0, 3, x.shape)], rtol=1e-6)


@pytest.mark.parametrize("target", ["avx2", "avxvnni"])
def test_shortcuts_keep_the_meaning_at_their_edges(target, rng):
    x, index, deep = bc.input("x", (4, 6)), bc.input("index", (), "int64"), bc.input("deep", (1, 130_001), "int8")
    joined, big = quantize(bc.concatenate([x, -x], 1), 0.1, np.int8(0)), bc.input("big", (4,))
    outputs = [
        dequantize(joined, 0.1, np.int8([[3, -9]])),
        dequantize(joined, 0.1, np.arange(12, dtype="int8")),
        weights(rng, 9, 5).T[index],
        centred(deep) @ centred(bc.constant(codes(rng, "int8", 130_001, 2)), np.int8(3)),
        quantize(x.sum(1) * 0 + (big + 0.25) + -big, 0.01, np.int8(0)),
        quantize(x.sum(1) * 0, 1e-40, np.int8(0)),
        quantize(bc.relu(bc.sqrt(x)), 0.1, np.int8(5)),
        bc.max_pool2d(rounded(x[None, None, :2, :2]), 2, stride=1, padding=1, dilation=3),
    ]
    function = compiled(ALL_TARGETS[target], [x, index, deep, big], outputs)
    check(function, [rng.normal(size=x.shape), 2, rng.integers(100, 128, deep.shape), [3e6] * 4])


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize(("channels", "span"), [(110, 6), (190, 4)])
def test_winograds_method_is_exact_in_integers(target, channels, span, rng):
    """With more channels, the sums of large tiles might not fit."""
    x, w = bc.input("x", (1, channels, 23, 16), "uint8"), codes(rng, "int8", 171, channels, 3, 3)
    w[0], w[1] = -128, 127
    y = bc.conv2d(dequantize(x, 1.0), dequantize(bc.constant(w), 1.0), padding=1)
    function = compiled(TARGETS[target], [x], [y, y])
    assert [plan.span for plan in plans_of(function, Transform)] == [span] * 2
    for image in (codes(rng, "uint8", *x.shape), np.full(x.shape, 255, "uint8")):
        check(function, [image])


@each_target
def test_rows_that_are_rounded_at_run_time(target, rng):
    x = bc.input("x", ("n", 1100))
    w = dequantize(bc.constant(np.full((1100, 3), -128, "int8")), 0.5)
    function = compiled(target, [x], [round_rows(x) @ weights(rng, 50, 1100).T, round_rows(x) @ w])
    assert in_integers(function) == [True] * 2
    rows = rng.standard_normal((9, 1100), "f")
    rows[0], rows[1], rows[2, 5], rows[3, 7] = 0, -3, np.nan, np.inf
    check(function, [rows], rtol=1e-6)
    assert np.isnan(function(rows)[0][2:4]).all()


@each_target
def test_int4_weights_meet_rounded_rows_in_integers(target, rng):
    x, weight = bc.input("x", ("n", 1120)), rng.standard_normal((1120, 125), "f")
    weight[:, 3], weight[:, 4] = 0, -1
    small = bc.quantize(bc.Graph([x], [x @ weight, (x[:, :64] @ weight[:64, :5]).relu()]), weights="int4")
    function = compiled(target, small.inputs, small.outputs)
    has_vectors = target.name not in ("portable", "cortex-m4")
    assert [plan.microkernel.scaled for plan in plans_of(function, Product)] == [has_vectors] * 2
    assert prepared_bytes(function) < 1.3 * weight.size * 4.5 / 8
    for count in (1, 2, 50):
        rows = rng.standard_normal((count, 1120), "f")
        rows[1:2], rows[2:3, 5] = -3, np.nan
        check(function, [rows], rtol=2e-6)


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8"])
def test_a_tied_embedding_is_looked_up_in_the_products_panels(weights, rng, tmp_path):
    ids, table = bc.input("ids", ("n",), "int64"), bc.constant(rng.standard_normal((1001, 64), "f"))
    graph = bc.Graph([ids], [table[ids], table[ids] @ table.T])
    function = bc.compile(graph if weights == "float32" else bc.quantize(graph, weights=weights))
    check(function, [[0, 1000, -1, 17, -1001]], rtol=1e-6)
    with pytest.raises(bc.ParameterError):
        function([1001])
    header = (function.export(tmp_path, name="tied", max_dims={"n": 4}) / "tied.h").read_text()
    assert int(re.search(r"_WEIGHTS_BYTES (\d+)", header)[1]) < 1.2 * table.size * np.dtype(weights).itemsize


def narrow_weights(rng, columns, depth):
    """Each is [columns, depth], with the bits of a weight."""
    nibbles = unpacked(bc.constant(codes(rng, "uint8", columns, depth // 2)))
    scales = rng.normal(size=(columns, depth // 32))
    yield dequantize(nibbles, scales, np.uint8(8)), 4
    yield dequantize(nibbles, scales, rng.integers(0, 16, scales.shape, "uint8")), 4
    yield dequantize(bc.constant(codes(rng, "int8", columns, depth)), scales), 8
    yield dequantize(bc.constant(codes(rng, "uint8", columns, depth)), scales[:, :1], np.uint8(128)), 8
    yield (
        bc.constant(rng.normal(size=(columns, depth)) * 10.0 ** rng.integers(-8, 2, (columns, 1)), "float16").astype(
            "f"
        ),
        16,
    )
    yield bc.constant(rng.normal(size=(columns, depth)), "bfloat16").astype("f"), 16


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_narrow_weights_are_expanded_a_panel_at_a_time(target, rng):
    x, ids = bc.input("x", ("n", 608)), bc.input("ids", (4,), "int64")
    matrices, bits = zip(*narrow_weights(rng, 125, 608), strict=True)
    function = compiled(target, [x, ids], [*(x @ w.T for w in matrices), *(w[ids] for w in matrices)])
    assert [plan.expansion.format.bits for plan in plans_of(function, Product)] == list(bits)
    assert prepared_bytes(function) < 125 * 608 * (sum(bits) + 5) / 8
    for rows in (1, 50):
        check(function, [rng.standard_normal((rows, 608), "f"), [0, 124, 7, -1]], rtol=1e-6)


def test_convolutions_and_gradients_of_narrow_weights(rng):
    x, image = bc.input("x", (7, 608)), bc.input("image", (1, 70, 9, 9))
    slopes = [bc.grad(bc.tanh(x @ w.T / 1e4).sum(), x) for w, _ in narrow_weights(rng, 125, 608)]
    function = bc.compile([x, image], [*slopes, bc.conv2d(image, weights(rng, 50, 70, 3, 3), padding=1)])
    bits = sum(bits for _, bits in narrow_weights(rng, 125, 608))
    assert prepared_bytes(function) < 2 * 125 * 608 * bits / 8  # a narrow copy for each direction
    check(function, [rng.standard_normal(each.shape, "f") for each in (x, image)], rtol=1e-5)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_float16_is_widened_exactly(target):
    x, values = bc.input("x", ("n",), "float16"), np.arange(1 << 16, dtype="uint16").view("float16")
    np.testing.assert_array_equal(compiled(target, [x], x.astype("float32"))(values), values.astype("float32"))


@pytest.mark.parametrize("target", ["portable", "avx2"])
def test_an_export_holds_a_byte_for_each_weight(target, tmp_path, rng):
    x = bc.input("x", (1, 8, 12, 12))
    layers = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3200, 48))
    graph = bc.Graph([x], layers(x))

    def exported_bytes(model, name):
        folder = bc.compile(model).export(tmp_path, name=name, target=target)
        return int(re.search(r"_WEIGHTS_BYTES \D*(\d+)", (folder / f"{name}.h").read_text())[1])

    small = bc.quantize(graph, rng.standard_normal((8, 8, 12, 12), "f"))
    assert exported_bytes(small, "small") < 0.26 * exported_bytes(graph, "large")
