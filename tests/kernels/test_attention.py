"""The streaming kernels against NumPy's meaning of attention, at the edges of their panels and blocks."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn, optim, program
from basalt_compile.graph import sizes
from basalt_compile.kernels.attention import Backward, Forward
from basalt_compile.ops import reference
from basalt_compile.targets import TARGETS
from tests.support import needs_module, plans_of

LOWEST = np.finfo(np.float32).min


def operands(heads=2, shared=2, queries="queries", keys="keys", depth=20, width=20, dtype="float32"):
    shapes = [(heads, queries, depth), (shared, keys, depth), (shared, keys, width), (heads, queries, width)]
    return [bc.input(name, (2, *shape), dtype) for name, shape in zip("qkvg", shapes, strict=True)]


def with_gradients(y, g, sources):
    return [y, *bc.grad((y * g).sum(), sources)]


def draw(rng, inputs, **dims):
    return [rng.standard_normal([sizes.evaluate(n, dims) for n in x._node.shape], "f") for x in inputs]


def check(function, arrays, outputs=None, atol=1e-5):
    feeds = {x._node: array for x, array in zip(function.graph.inputs, arrays, strict=True)}
    wanted = reference.evaluate([y._node for y in outputs or function.graph.outputs], feeds)
    got = function(*arrays)
    for result, expected in zip(got if isinstance(got, tuple) else [got], wanted, strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=atol)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("causal", [False, True])
def test_any_lengths_with_grouped_heads(target, causal, rng):
    q, k, v, g = inputs = operands(6, 2, depth=9, width=35)
    y = bc.attention(q, k, v, causal=causal, offset=k.shape[2] - q.shape[2] if causal else 0)
    with program.using(target=target):
        function = bc.compile(inputs, with_gradients(y, g, [q, k, v]))
    assert (len(plans_of(function, Forward)), len(plans_of(function, Backward))) == (target.threads,) * 2
    for queries, keys in [
        (0, 5),
        (3, 0),
        (1, 1),
        (2, 100),
        (3, 47),
        (16, 48),
        (17, 49),
        (70, 7),
        (129, 131),
        (290, 333),
    ]:
        check(function, draw(rng, inputs, queries=queries, keys=keys))


@pytest.mark.parametrize(
    ("queries", "keys", "depth"), [(1, 97, 64), (50, 50, 25), (257, 64, 32), (600, 601, 1), (20, 30, 512)]
)
def test_fixed_sizes_give_the_same_bits_on_any_number_of_threads(queries, keys, depth, rng):
    q, k, v, g = inputs = operands(1, 1, queries, keys, depth, depth)
    outputs = with_gradients(bc.attention(q, k, v, causal=queries > 1), g, [q, k, v])
    first, second = (bc.compile(inputs, outputs, threads=count) for count in (1, 3))
    check(first, arrays := draw(rng, inputs), atol=3e-5)
    assert [x.tobytes() for x in first(*arrays)] == [x.tobytes() for x in second(*arrays)]


def masks(queries, keys):
    query, key = np.ogrid[:queries, :keys]
    corners = (query % (queries - 1) == 0) & (key % (keys - 1) == 0)
    for mask in (key <= query, key > query, abs(key - query) < 9, key > 99, key < 0, key >= 0, corners, query > 20):
        yield np.broadcast_to(mask, (queries, keys))


@pytest.mark.parametrize("hidden", [None, -np.inf, LOWEST, -1e4])
@pytest.mark.parametrize("shape", [(2, 1, 70, 150), (150,), (70, 1)])
def test_masks_of_every_kind(hidden, shape, rng):
    q, k, v, g = inputs = operands(queries=70, keys=150)
    mask = bc.input("mask", shape, "bool" if hidden is None else "float32")
    sources = [q, k, v] if hidden is None else [q, k, v, mask]
    function = bc.compile([*inputs, mask], with_gradients(bc.attention(q, k, v, mask=mask), g, sources))
    for seen in masks(70, 150):
        seen = np.broadcast_to({1: seen[33], 2: seen[:, 60:61], 4: seen}[len(shape)], shape)
        values = seen if hidden is None else np.where(seen, rng.integers(0, 2) * rng.normal(size=shape), hidden)
        # A row that is all -1e4 has scores that are rounded to a thousandth.
        rounded = hidden == -1e4 and not seen.any(-1).all()
        check(function, [*draw(rng, inputs), values.astype(mask.dtype)], atol=2e-2 if rounded else 2e-5)


@pytest.mark.parametrize("hidden", [None, -np.inf, LOWEST])
def test_blocks_that_a_mask_hides_are_never_read(hidden, rng):
    q, k, v, g = inputs = operands(queries=40, keys=500)
    seen = np.arange(500) < 96
    y = bc.attention(q, k, v, mask=seen if hidden is None else np.where(seen, 0, hidden).astype("f"))
    function, arrays = bc.compile(inputs, with_gradients(y, g, [q, k, v])), draw(rng, inputs)
    wanted = function(*arrays)
    arrays[1][:, :, 96:] = arrays[2][:, :, 96:] = np.nan
    for got, expected in zip(function(*arrays), wanted, strict=True):
        np.testing.assert_array_equal(got, expected)


def over_a_cache(q, k, v, seen):
    """With each way of hiding keys. A finite `fill` hides nothing from a query that sees no key."""
    weights = bc.softmax(bc.where(seen, q @ k.swapaxes(2, 3), -1e9))
    masks = seen, bc.where(seen, 0, -np.inf), bc.where(seen, 0.5, LOWEST)
    return [weights @ v, *(bc.attention(q, k, v, mask=mask) for mask in masks)]


def test_a_cache_is_read_up_to_the_last_key_that_is_shown(rng):
    q, k, v, _ = operands(keys=301)
    seen = bc.input("seen", ("queries", 301), "bool")
    function = bc.compile([q, k, v, seen], over_a_cache(q, k, v, seen))
    assert [bool(plan.shown) for plan in plans_of(function, Forward)] == [True] * 4
    for queries, held in [(1, 0), (1, 47), (1, 48), (2, 99), (19, 4), (150, 151)]:
        arrays, mask = draw(rng, [q, k, v], queries=queries), np.arange(301) <= held + np.arange(queries)[:, None]
        check(function, [*arrays, mask & (rng.random(mask.shape) < 0.8)], atol=2e-5)
        wanted = function(*arrays, mask)
        arrays[1][:, :, held + queries :] = arrays[2][:, :, held + queries :] = np.nan
        np.testing.assert_equal(function(*arrays, mask), wanted)
    check(function, [*draw(rng, [q, k, v], queries=3), np.zeros((3, 301), bool)], atol=2e-5)


def test_no_heads():
    q = bc.input("q", (0, 5, 4))
    results = bc.compile([q], [bc.attention(q, q, q), bc.softmax(q @ q.swapaxes(1, 2)) @ q])(np.zeros(q.shape))
    assert [y.shape for y in results] == [q.shape] * 2


def test_huge_scores_and_nan(rng):
    q, k, v, _ = operands(queries=20, keys=130)
    function = bc.compile([q, k, v], bc.attention(q, k, v, mask=np.arange(130) != 5))
    arrays = draw(rng, [q, k, v])
    check(function, [arrays[0] * 1e16, arrays[1] * 1e16, arrays[2]])
    arrays[0][0, 0, 3, 0] = arrays[1][1, 1, 77, 2] = arrays[2][0, 1, 129, 4] = np.nan
    check(function, arrays)


@pytest.mark.parametrize("rate", [0.3, 1])
def test_dropout_drops_the_weights_that_the_expansion_does(rate, rng):
    q, k, v, g = inputs = operands(4, 2, 33, 101)
    arrays, results = draw(rng, inputs), []
    for skipped in ((), ("stream_attention",)):
        bc.seed(3)
        outputs = with_gradients(bc.attention(q, k, v, causal=True, dropout=rate), g, [q, k, v])
        with program.using(skipped=frozenset(skipped)):
            function = bc.compile(inputs, outputs, training=True)
        assert len(plans_of(function, Backward)) == (not skipped)
        results.append([*function(*arrays), *function(*arrays)])
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    assert rate == 1 or np.abs(results[0][0] - results[0][4]).max() > 0.1
    check(bc.compile(inputs, outputs), arrays)


def test_it_agrees_with_pytorch(rng):
    torch = needs_module("torch")
    q, k, v, g = inputs = operands(4, 2, 50, 50)
    arrays, mask = draw(rng, inputs), rng.random((50, 50)) < 0.5
    function = bc.compile(inputs, with_gradients(bc.attention(q, k, v, mask=mask, scale=0.3), g, [q, k, v]))
    *sources, pull = (torch.tensor(array, requires_grad=True) for array in arrays)
    y = torch.nn.functional.scaled_dot_product_attention(*sources, torch.tensor(mask), scale=0.3, enable_gqa=True)
    for got, wanted in zip(function(*arrays), [y, *torch.autograd.grad(y, sources, pull)], strict=True):
        np.testing.assert_allclose(got, wanted.detach(), atol=1e-5)


@pytest.mark.parametrize("length", [None, "length"])
def test_the_workspace_of_training_grows_with_the_length(length):
    def workspace(tokens):
        x, layer = bc.input("x", (1, length or tokens, 64)), nn.MultiheadAttention(64, 2, dropout=0.1)
        step = bc.compile([x], layer(x, causal=True).mean(), optimizer=optim.SGD(layer.parameters(), 0.1))
        return step.memory.workspace_bytes(**{length: tokens} if length else {})

    assert workspace(16384) <= 4.1 * workspace(4096) < 16384 * 16384


def test_second_derivatives_and_saving(rng, tmp_path):
    q, k, v, g = inputs = operands(2, 1, 5, 7, 3, 3, "float64")
    first = bc.grad((bc.attention(q, k, v, causal=True) * g).sum(), q)
    bc.save(tmp_path / "model.basalt", bc.compile(inputs, [first, bc.grad((first * g).sum(), k)]))
    function, arrays = bc.load(tmp_path / "model.basalt"), [x.astype(float) for x in draw(rng, inputs)]
    direction = rng.standard_normal(k.shape)
    above, below = (function(arrays[0], arrays[1] + step * direction, *arrays[2:])[0] for step in (1e-6, -1e-6))
    slope = np.sum((above - below) * arrays[3]) / 2e-6
    assert np.sum(function(*arrays)[1] * direction) == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize(
    ("shapes", "problem"),
    [
        ([(4, 5, 8), (2, 5, 8), (2, 5, 8)], "must broadcast"),
        ([(1, 4, 5, 8), (1, 3, 5, 8), (1, 3, 5, 8)], "heads divide"),
        ([(5, 8), (6, 8), (7, 8)], "equally long"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, problem):
    with pytest.raises(bc.ShapeError, match=problem):
        bc.attention(*(bc.input(name, shape) for name, shape in zip("qkv", shapes, strict=True)))


def repeated(x):
    return bc.broadcast_to(x[:, :, None], (2, 2, 2, 60, 20)).reshape(2, 4, 60, 20)


def merged(x):
    return x.reshape(8, *x.shape[2:])


def without_nan(x):
    return bc.where(bc.isnan(x), 0, x)


SPELLINGS = [
    "bc.softmax(q @ kt / 4) @ v",
    "bc.softmax(bias + 0.2 * (q @ kt)) @ v",
    "bc.softmax((q @ kt) * g.mean() - bias) @ v",
    "bc.softmax(bc.where(mask, q @ kt * 0.2, -np.inf)) @ v",
    "bc.softmax(bc.where(~mask, -1e9, q @ kt / 4 + bias)) @ v",
    "bc.softmax(bc.where(mask, q @ kt / 4, LOWEST) + bias) @ v",
    "without_nan(bc.softmax(q @ kt / 4 + bc.where(mask, 0.0, -np.inf))) @ v",
    "(bc.softmax(merged((merged(q) @ merged(kt)).reshape(2, 4, 50, 60) / 4 + bias)) @ merged(v)).reshape(g.shape)",
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_that_is_spelled_out_is_recognised(spelling, rng):
    q, k, v, g = inputs = operands(4, 2, 50, 60)
    mask, bias = bc.input("mask", (50, 60), "bool"), bc.input("bias", (2, 1, 1, 60))
    names = {"q": q, "kt": repeated(k).swapaxes(2, 3), "v": repeated(v), "g": g, "mask": mask, "bias": bias}
    function = bc.compile([*inputs, bias, mask], eval(spelling, globals(), names))
    (plan,) = plans_of(function, Forward)
    assert dict(plan.constants)["shared"] == "head / 2"
    for seen in masks(50, 60):
        check(function, [*draw(rng, [*inputs, bias]), seen])


def test_spelled_out_attention_trains_on_the_kernels(rng):
    arrays, mask, losses = rng.standard_normal((3, 2, 2, 40, 8), "f"), np.tri(40, k=-1, dtype=bool), []
    for shown in (False, True):
        bc.seed(1)
        q, k, v = sources = [bc.parameter(array) for array in arrays]
        weights = bc.dropout(bc.softmax(bc.where(mask, q @ k.swapaxes(2, 3), -1e9)), 0.25)
        step = bc.compile([], [((weights @ v) ** 2).sum(), weights if shown else q], optimizer=optim.SGD(sources, 0.01))
        assert len(plans_of(step, Backward)) == (not shown)
        losses.append([step()[0] for _ in range(3)])
    np.testing.assert_allclose(*losses, rtol=1e-5)
