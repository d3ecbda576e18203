import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import onnx_backend
from basalt_compile.graph import walk
from tests.support import needs_module, writes_in_place

onnx = needs_module("onnx")
LOWEST = np.iinfo(np.int64).min


def model(text, opset=18, **weights):
    parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]> main {text}')
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return parsed


def run(source, *inputs, **options):
    return bc.compile(bc.from_onnx(source, **options))(*inputs)


def primitives(source):
    return {node.op.name for node in walk.ordered(bc.from_onnx(source)._output_nodes)}


def floats(*values):
    return np.array(values, np.float32)


PINNED = {
    "an input named by the empty string": ('Pad(x, a, "")', 18, {"a": [1, 1]}, [1, 2], [0, 1, 2, 0]),
    "a pad that crops": ("Pad(x, a)", 18, {"a": [-1, 1]}, [1, 2], [2, 0]),
    "a slice to the lowest int64": (
        "Slice(x, a, b, c, a)", 18, {"a": [-1], "b": [LOWEST], "c": [0]}, [10, 20, 30], [30, 20, 10],
    ),
    "a reduction over no axes": ("ReduceMean<noop_with_empty_axes = 1>(x)", 18, {}, [1, 3], [1, 3]),
    "a reduction over all axes": ("ReduceMean(x)", 13, {}, [1, 3], [2]),
    "softmax over trailing axes": ("Softmax<axis = 0>(x)", 11, {}, [[0, 0], [0, 0]], [[0.25] * 2] * 2),
    "softmax over one axis": ("Softmax<axis = 0>(x)", 13, {}, [[0, 0], [0, 0]], [[0.5] * 2] * 2),
    "clip by attributes": ("Clip<min = 2.0>(x)", 7, {}, [1, 3], [2, 3]),
    "a bias that broadcasts": (
        "Gemm<transB = 1>(x, a, b)", 13, {"a": np.ones((3, 2), "f4"), "b": floats(1, 2, 3)}, [[0, 0]], [[1, 2, 3]],
    ),
    "ceil_mode": (
        "MaxPool<kernel_shape = [3], strides = [3], pads = [1, 1], ceil_mode = 1>(x)", 22, {},
        [[[1, 2, 3, 4, 5]]], [[[2, 5]]],
    ),
    "SAME_LOWER": (
        'MaxPool<kernel_shape = [2], strides = [2], auto_pad = "SAME_LOWER">(x)', 22, {},
        [[[1, 2, 3, 4, 5]]], [[[1, 3, 5]]],
    ),
    "a tie in resize": ('Resize(x, "", a)', 19, {"a": floats(1.5)}, [0, 1, 2], [0, 0, 1, 2]),
}  # fmt: skip


@pytest.mark.parametrize(("node", "opset", "weights", "x", "wanted"), PINNED.values(), ids=PINNED)
def test_pinned_results(node, opset, weights, x, wanted):
    source = model(f"(float{list(np.shape(x))} x) => (float y) {{ y = {node} }}", opset, **weights)
    np.testing.assert_array_equal(run(source, x), floats(*wanted), strict=True)


def test_indices_are_read_and_checked_at_run_time():
    gather = bc.compile(bc.from_onnx(model("(int64[1] i) => (float y) { y = Gather(x, i) }", x=floats(10, 20, 30))))
    assert gather([-1]).tolist() == [30]
    with pytest.raises(bc.ParameterError, match="out of range"):
        gather([3])


FLATTEN = """(float[N, 2, 3] x) => (float y) {
    shape = Shape(x)  n = Gather(shape, zero)  first = Unsqueeze(n, front)
    wanted = Concat<axis = 0>(first, rest)  y = Reshape(x, wanted) }"""


def test_shape_arithmetic_keeps_named_dimensions():
    source = model(FLATTEN, zero=0, front=[0], rest=[-1])
    graph = bc.from_onnx(source)
    assert graph.outputs[0].shape == ("N", 6)
    assert [bc.compile(graph)(np.ones((n, 2, 3))).shape for n in (0, 4)] == [(0, 6), (4, 6)]
    assert bc.from_onnx(source, dims={"N": 5}).outputs[0].shape == (5, 6)
    with pytest.raises(bc.ParameterError, match=r"no dimension named 'M'.*'N'"):
        bc.from_onnx(source, dims={"M": 5})


def test_sizes_pass_through_floats_comparisons_and_ranges():
    text = """(float[N] x) => (int64 y) {
        n = Size(x)  real = Cast<to = 1>(n)  scaled = Mul(real, half)  low = Floor(scaled)  count = Cast<to = 7>(low)
        steps = Range(zero, count, one)  shape = Shape(x)  free = Equal(shape, minus)  rows = Where(free, one, shape)
        wanted = Concat<axis = 0>(rows, ones)  y = Expand(steps, wanted) }"""
    function = bc.compile(bc.from_onnx(model(text, half=np.float32(0.5), zero=0, one=1, minus=-1, ones=[1])))
    for n in (1, 4, 7):
        assert function(np.zeros(n)).tolist() == [list(range(n // 2))] * n


TWO_SHAPES = "(float[6] x, int64[2] a, int64[1] b) => (float y, float z) { y = Unsqueeze(x, a)  z = ReduceSum(x, b) }"


def test_inputs_that_decide_axes_are_named_and_bound():
    with pytest.raises(bc.UnsupportedError, match=r"(?s)(?=.*'a')(?=.*'b').*constants="):
        bc.from_onnx(model(TWO_SHAPES))
    graph = bc.from_onnx(model(TWO_SHAPES), constants={"a": [0, 2], "b": [0]})
    assert ([x.name for x in graph.inputs], [y.shape for y in graph.outputs]) == (["x"], [(1, 6, 1), (1,)])
    with pytest.raises(bc.ShapeError, match="'a'"):
        bc.from_onnx(model(TWO_SHAPES), constants={"a": [6], "b": [2]})


def test_the_backend_binds_anew_on_each_run_and_only_what_it_must():
    prepared, x = onnx_backend.prepare(model(TWO_SHAPES)), np.arange(6, dtype="f4")
    for axes in ((0, 1), (1, 2)):
        np.testing.assert_array_equal(prepared.run([x, np.array(axes), np.array([0])])["y"], np.expand_dims(x, axes))
    assert prepared._bound == {"a", "b"}
    assert onnx_backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [x])[0].tolist() == (-x).tolist()
    assert not onnx_backend.is_compatible(model("(float[2] x) => (int64 y) { y = local.Odd(x) }"))


def test_one_error_lists_every_missing_operator():
    text = "(float[2] x) => (float y) { [one] a = local.Odd(x)  [two] b = ImageDecoder(a)  [three] y = local.Odder(b) }"
    with pytest.raises(bc.UnsupportedError) as caught:
        bc.from_onnx(model(text))
    for words in ("Odd (node 'one')", "ImageDecoder (node 'two')", "Odder (node 'three')"):
        assert str(caught.value).count(words) == 1


def test_local_functions_take_attributes_and_defaults():
    text = """(float[2] x) => (float y) { a = local.Leak<slope = 0.25>(x)  y = local.Leak(a) }
        <domain: "local", opset_import: ["" : 18]>
        Leak<slope: float = 0.5>(v) => (w) { w = LeakyRelu<alpha: float = @slope>(v) }"""
    assert run(model(text), [-8, 1]).tolist() == [-1, 1]


def test_decomposed_layer_norm_and_gelu_become_the_native_ones():
    text = """(float[N, 8] x) => (float y) {
        mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  squares = Pow(centred, two)
        variance = ReduceMean<axes = [-1]>(squares)  safe = Add(variance, eps)  root = Sqrt(safe)
        h = Div(centred, root)  a = Div(h, scale)  b = Erf(a)  c = Add(b, one)  d = Mul(h, c)  y = Mul(d, half) }"""
    numbers = {name: np.float32(value) for name, value in {"two": 2, "eps": 1e-5, "one": 1, "half": 0.5}.items()}
    assert primitives(model(text, 11, scale=np.float32(2**0.5), **numbers)) == {"input", "normalize", "gelu"}
    assert "gelu" not in primitives(model(text, 11, scale=np.float32(1.41), **numbers))


def kernels(graph):
    return len(bc.compile(graph)._executable.program.run.steps)


def test_decomposed_attention_takes_the_kernels_of_the_native_one():
    text = """(float[N, 4, 24, 16] q, float[N, 4, 24, 16] k, float[N, 4, 24, 16] v, float[N, 1, 1, 24] mask)
        => (float y) { t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  scaled = Div(s, four)
        masked = Add(scaled, mask)  p = Softmax<axis = -1>(masked)  y = MatMul(p, v) }"""
    imported = bc.from_onnx(model(text, four=np.float32(4)))
    q, k, v, mask = imported.inputs
    assert kernels(imported) == kernels(bc.Graph(imported.inputs, bc.attention(q, k, v, mask=mask)))


def test_batch_norm_after_a_frozen_convolution_takes_no_kernel(rng):
    weights = {"w": rng.standard_normal((8, 3, 3, 3), "f"), **{name: rng.random(8, "f") + 1 for name in "sbmv"}}
    plain, normalised = (
        bc.from_onnx(model(f"(float[N, 3, 9, 9] x) => (float y) {{ c = Conv(x, w)  {rest} }}", **weights))
        for rest in ("y = Relu(c)", "n = BatchNormalization(c, s, b, m, v)  y = Relu(n)")
    )
    assert kernels(normalised) == kernels(plain)


def test_four_bit_weights_are_dequantised():
    source = model("(float[1] s) => (float y) { y = DequantizeLinear(w, s) }", 21)
    source.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [3], [-8, 1, 7]))
    assert run(source, [0.5]).tolist() == [-4, 0.5, 3.5]


def test_random_draws_have_their_distribution_and_differ_between_calls():
    text = "() => (float y) { y = RandomNormal<shape = [20000], mean = 3.0, scale = 2.0>() }"
    draw = bc.compile(bc.from_onnx(model(text)))
    first = draw()
    np.testing.assert_allclose([first.mean(), first.std()], [3, 2], atol=0.1)
    assert not np.array_equal(first, draw())


def test_trainable_takes_weights_but_not_statistics():
    weights = {name: floats(1, 2) for name in ("gamma", "beta", "mean", "variance")}
    source = model("(float[N, 2] x) => (float y) { y = BatchNormalization(x, gamma, beta, mean, variance) }", **weights)
    for trainable, names in ((False, set()), (True, {"gamma", "beta"}), (["beta"], {"beta"})):
        assert {weight.name for weight in bc.from_onnx(source, trainable=trainable).parameters()} == names
    with pytest.raises(bc.ParameterError, match="'gama'"):
        bc.from_onnx(source, trainable=["gama"])


@pytest.mark.parametrize(
    ("node", "settings"),
    [
        ("OneHot(x, a, b)", {"a": floats(3), "b": floats(0, 1)}),
        ("Pad(x, a, b)", {"a": [0, 0, 0, 0, 0, 1], "b": floats(2)}),
        ("NonMaxSuppression(x, s, b, c, d)", {"b": [1], "c": floats(0.5), "d": floats(0.1)}),
    ],
)
def test_trainable_leaves_settings_that_have_an_axis(node, settings):
    source = model(f"(float[1, 1, 4] x, float[1, 1, 1] s) => (float y) {{ y = {node} }}", **settings)
    assert not bc.from_onnx(source, trainable=True).parameters()


def adder():
    return model("(float[300] x) => (float y) { y = Add(x, w) }", w=np.arange(300, dtype="f4"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (adder().SerializeToString()[:600], "truncated"),
        (adder().SerializeToString()[:2], "truncated"),
    ],
    ids=["empty", "a page", "a pointer", "half", "the first field"],
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, content, words):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(bc.ParameterError, match=words):
        bc.from_onnx(tmp_path / "model.onnx")


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    path, data = tmp_path / "model" / "model.onnx", tmp_path / "model" / "weights.bin"
    path.parent.mkdir()
    onnx.save(adder(), path, save_as_external_data=True, location=data.name, size_threshold=0)
    assert run(path, np.zeros(300)).tolist() == list(range(300))

    def refused(words):
        with pytest.raises(bc.ParameterError, match=words):
            bc.from_onnx(path)

    outside = data.rename(tmp_path / data.name)
    refused(r"weights\.bin' is missing")
    data.write_bytes(outside.read_bytes()[:100])
    refused("is truncated")
    data.unlink()
    data.symlink_to(outside)
    refused("outside the model's folder")
    for location in ("../weights.bin", str(outside)):
        edited = onnx.load(path, load_external_data=False)
        edited.graph.initializer[0].external_data[0].value = location
        path.write_bytes(edited.SerializeToString())
        refused("outside the model's folder")


def sparse_adder(values, indices):
    source, tensor = model("(float[2, 2] x) => (float y) { y = Add(x, w) }"), onnx.numpy_helper.from_array
    weight = onnx.helper.make_sparse_tensor(tensor(floats(*values), "w"), tensor(np.array(indices, np.int64)), [2, 2])
    source.graph.sparse_initializer.append(weight)
    return source


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_a_sparse_weight_may_have_external_data(tmp_path, indices):
    source = sparse_adder([5, 7], indices)
    values = source.graph.sparse_initializer[0].values
    (tmp_path / "w.bin").write_bytes(values.raw_data)
    onnx.external_data_helper.set_external_data(values, "w.bin")
    values.ClearField("raw_data")
    (tmp_path / "model.onnx").write_bytes(source.SerializeToString())
    assert run(tmp_path / "model.onnx", np.zeros((2, 2))).tolist() == [[0, 5], [7, 0]]


@pytest.mark.parametrize("indices", [[4], [-1], [[0, 2]], [0, 1]])
def test_a_sparse_weight_with_wrong_indices_is_refused(indices):
    with pytest.raises(bc.ParameterError, match="sparse tensor 'w' is damaged"):
        bc.from_onnx(sparse_adder([5], indices))


def test_trainable_is_a_truth_or_names():
    source = model("(float[2] x) => (float y) { t = Add(x, aa) y = Mul(t, b) }", aa=floats(1, 2), b=floats(3, 4))
    for trainable, count in ((np.True_, 2), (np.False_, 0), (None, 0), ("aa", 1), (np.array(["aa", "b"]), 2)):
        assert len(bc.from_onnx(source, trainable=trainable).parameters()) == count
    for wrong in (1, [0.5]):
        with pytest.raises(bc.ParameterError, match="trainable takes True, False or the names of weights"):
            bc.from_onnx(source, trainable=wrong)


@pytest.mark.parametrize(
    ("call", "places"),
    [
        ("ScatterND(cache, places, new)", np.array([[[0, 3]], [[1, 1]]])),
        ("ScatterElements<axis = 1>(cache, places, new)", np.array([[[3] * 4], [[1] * 4]])),
        ("TensorScatter(cache, new, places)", np.array([3, 1])),
    ],
)
def test_scatters_update_a_state_in_place(call, places, rng):
    inputs = f"float[2, 9, 4] cache, int64{list(places.shape)} places, float[2, 1, 4] new"
    graph = bc.from_onnx(model(f"({inputs}) => (float[2, 9, 4] y) {{ y = {call} }}", opset=24))
    expected, new = np.ones((2, 9, 4), "f"), rng.standard_normal((2, 1, 4), "f")
    cache, given = bc.state(expected.copy(), "cache"), graph.inputs[1:]
    y = graph(cache, *given)
    step = bc.compile(given, y.sum(), updates={cache: y})
    step(places, new)
    with pytest.raises(bc.ParameterError):
        step(places + 6, -new)
    expected[[0, 1], [3, 1]] = new[:, 0]
    np.testing.assert_array_equal(cache.numpy(), expected)
    assert writes_in_place(step, expected.size)
