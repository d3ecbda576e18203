"""ONNX's recurrent and control operators, against ONNX Runtime and against values worked out by hand."""

import numpy as np
import pytest

import basalt_compile as bc
from tests.support import needs_module

onnx = needs_module("onnx")
onnxruntime = needs_module("onnxruntime")
parser = needs_module("onnx.parser")

ACTIVATIONS = ["Tanh", "Sigmoid", "Relu", "Affine", "LeakyRelu", "ScaledTanh", "HardSigmoid", "Elu", "Softsign"]


def parsed(text, opset=17):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> model {text}')


def results_of(function, feeds):
    results = function(**feeds)
    return results if isinstance(results, tuple) else (results,)


def check(model, *calls):
    function, session = bc.compile(bc.from_onnx(model)), onnxruntime.InferenceSession(model.SerializeToString())
    for feeds in calls:
        for got, wanted in zip(results_of(function, feeds), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
    return function


def floats(rng, *shape):
    return rng.uniform(-0.6, 0.6, shape).astype(np.float32)


def recurrent_model(operator, weights, feeds, attributes):
    helper, order = onnx.helper, ["X", "W", "R", "B", "lengths", "h", "c", "P"][: 8 if operator == "LSTM" else 6]
    outputs = ["Y", "Y_h", "Y_c"][: 2 + (operator == "LSTM")]
    node = helper.make_node(
        operator, [name if name in weights | feeds else "" for name in order], outputs, **attributes
    )
    shapes = {name: array.shape for name, array in feeds.items()}
    shapes["X"] = [size if axis != attributes.get("layout", 0) else "seq" for axis, size in enumerate(shapes["X"])]
    kinds = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feeds.items()}
    graph = helper.make_graph(
        [node],
        "recurrent",
        [helper.make_tensor_value_info(name, kinds[name], shapes[name]) for name in feeds],
        [helper.make_tensor_value_info(name, kinds["X"], None) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def random_recurrence(seed):
    rng = np.random.default_rng(seed)
    operator, gates, functions = [("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3)][seed % 3]
    direction, hidden = ["bidirectional", "forward", "reverse"][seed // 3 % 3], int(rng.integers(1, 12))
    both, attributes = 1 + (direction == "bidirectional"), {"direction": direction, "hidden_size": hidden}
    weights = {"W": floats(rng, both, gates * hidden, 3), "R": floats(rng, both, gates * hidden, hidden)}
    feeds = {"X": floats(rng, 5, 4, 3) * 3}
    optional = {"B": floats(rng, both, 2 * gates * hidden), "lengths": np.int32([5, 2, 0, 4])}
    optional["h"] = floats(rng, both, 4, hidden)
    if operator == "LSTM":
        optional |= {"c": floats(rng, both, 4, hidden) * 2, "P": floats(rng, both, 3 * hidden)}
    feeds |= {name: array for name, array in optional.items() if rng.integers(3)}
    if operator != "RNN":
        attributes["input_forget" if operator == "LSTM" else "linear_before_reset"] = seed % 2
    if rng.integers(2):
        attributes["clip"] = 0.5
    if rng.integers(2):
        attributes["activations"] = [str(name) for name in rng.choice(ACTIVATIONS, both * functions)]
        attributes["activation_alpha"], attributes["activation_beta"] = (
            rng.uniform(0.2, 0.8, (2, 6)) if operator != "RNN" else np.full((2, 2), 0.4)
        ).tolist()
    return operator, weights, feeds, attributes


@pytest.mark.parametrize("seed", range(18))
def test_recurrent_operators_match_onnx_runtime(seed):
    operator, weights, feeds, attributes = random_recurrence(seed)
    check(recurrent_model(operator, weights, feeds, attributes), feeds, feeds | {"X": np.tile(feeds["X"], (2, 1, 1))})


def test_the_batch_first_layout_only_moves_axes():
    operator, weights, feeds, attributes = random_recurrence(2)
    moved = feeds | {name: feeds[name].swapaxes(0, 1) for name in feeds.keys() & {"X", "h", "c"}}
    y, h, c = bc.compile(bc.from_onnx(recurrent_model(operator, weights, feeds, attributes)))(**feeds)
    results = bc.compile(bc.from_onnx(recurrent_model(operator, weights, moved, attributes | {"layout": 1})))(**moved)
    for got, wanted in zip(results, [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)], strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6, strict=True)


def test_a_length_beyond_the_sequence_is_an_error():
    operator, weights, feeds, attributes = random_recurrence(3)
    feeds["lengths"] = np.int32([1, 6, 1, 1])
    with pytest.raises(bc.ParameterError, match="length in 'lengths' is out of range"):
        bc.compile(bc.from_onnx(recurrent_model(operator, weights, feeds, attributes)))(**feeds)


def test_if_minds_only_the_indices_of_the_branch_that_is_taken():
    model = parsed("""(bool[1] c, float[3] x, int64 i) => (float y) {
        y = If(c) <then_branch = yes () => (float a) { a = Gather(x, i) },
                   else_branch = no () => (float b) { b = ReduceSum<keepdims = 0>(x) }>
    }""")
    x = np.float32([1, 2, 4])
    function = check(model, *({"c": np.array([c]), "x": x, "i": np.array(i)} for c, i in [(True, 1), (False, 9)]))
    with pytest.raises(bc.ParameterError, match="out of range"):
        function([True], x, 9)


def test_if_with_branches_of_two_ranks_needs_its_condition():
    model = parsed("""(bool c, float[3] x) => (float[n] y) {
        y = If(c) <then_branch = yes () => (float a) { a = ReduceSum<keepdims = 0>(x) },
                   else_branch = no () => (float[3] b) { b = Neg(x) }>
    }""")
    with pytest.raises(bc.UnsupportedError, match="'c': bind them with constants="):
        bc.from_onnx(model)
    assert bc.compile(bc.from_onnx(model, constants={"c": False}))([1, 2, 3]).tolist() == [-1, -2, -3]


def test_a_loop_runs_along_a_named_dimension(rng):
    model = parsed("""(float[seq, 2] x, float[2] start) => (float[2] last, float[seq, 2] all)
        <bool go = {1}, int64 zero = {0}> {
        shape = Shape(x)
        trips = Gather(shape, zero)
        last, all = Loop(trips, go, start) <
            body = step (int64 i, bool on, float[2] h) => (bool again, float[2] next, float[2] y) {
            again = Identity(on)
            item = Gather(x, i)
            sum = Add(h, item)
            next = Tanh(sum)
            y = Mul(next, start)
        }>
    }""")
    check(model, *({"x": floats(rng, length, 2), "start": floats(rng, 2)} for length in (1, 4, 3000)))


DOUBLING = """(float x, bool go) => (float last{outputs}) <int64 trips = {{{trips}}}, float limit = {{20}}> {{
    last{names} = Loop(trips, go, x) <body = step (int64 i, bool on, float h) => (bool again, float next{stacked}) {{
        next = Add(h, h)
        y = Neg(h)
        again = Less(next, limit)
    }}>
}}"""


def test_data_may_end_a_loop_that_stacks_nothing():
    model = parsed(DOUBLING.format(trips=6, outputs="", names="", stacked=""))
    check(model, *({"x": np.array(x, "f"), "go": np.array(go)} for x, go in [(3, True), (0.1, True), (3, False)]))


@pytest.mark.parametrize(
    "parts",
    [
        {"trips": 6, "outputs": ", float[n] all", "names": ", all", "stacked": ", float y"},
        {"trips": 2**63 - 1, "outputs": "", "names": "", "stacked": ""},
    ],
)
def test_a_loop_whose_length_is_up_to_the_data_is_refused(parts):
    with pytest.raises(bc.UnsupportedError, match="condition of each step"):
        bc.from_onnx(parsed(DOUBLING.format(**parts)), constants={"go": True})


def test_a_carry_that_grows_is_written_out(rng):
    model = parsed("""(float[n] x) => (float[m] last) <int64 trips = {3}> {
        last = Loop(trips, "", x) <body = step (int64 i, bool on, float[] h) => (bool again, float[] next) {
            again = Identity(on)
            other = Neg(h)
            next = Concat<axis = 0>(h, other)
        }>
    }""")
    check(model, {"x": floats(rng, 2)})


def test_each_step_draws_its_own_random_numbers():
    model = parsed("""() => (float[3, 4] all) <int64 trips = {3}> {
        all = Loop(trips, "") <body = step (int64 i, bool on) => (bool again, float[4] y) {
            again = Identity(on)
            y = RandomUniform<shape = [4]>()
        }>
    }""")
    assert len(np.unique(bc.compile(bc.from_onnx(model))())) == 12


def test_scan_takes_any_axes_and_directions(rng):
    model = parsed("""(float[2] start, float[2, seq] a, float[seq, 2] b)
        => (float[2] last, float[2, seq] p, float[seq, 2] q) {
        last, p, q = Scan(start, a, b) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = step (float[2] h, float[2] u, float[2] v) => (float[2] next, float[2] y, float[2] z) {
                scaled = Mul(h, u)
                next = Add(scaled, v)
                y = Neg(next)
                z = Mul(u, start)
            }>
    }""")
    check(model, *({"start": floats(rng, 2), "a": floats(rng, 2, n), "b": floats(rng, n, 2)} for n in (1, 5)))


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
@pytest.mark.filterwarnings("ignore")  # of the exporter
def test_pytorchs_layers_import_with_their_gradients(kind, tmp_path):
    torch = needs_module("torch")
    torch.manual_seed(0)
    layer, path = getattr(torch.nn, kind)(3, 5, 2, batch_first=True, bidirectional=True), tmp_path / "layer.onnx"
    axes = {"x": {0: "batch", 1: "seq"}}
    torch.onnx.export(layer, (torch.randn(1, 4, 3),), path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    graph, x = bc.from_onnx(path), torch.randn(3, 7, 3, requires_grad=True)
    y, expected = graph.outputs[0], layer(x)[0]
    results = bc.compile(graph.inputs, [y, bc.grad(bc.sin(y).sum(), graph.inputs[0])])(x.detach().numpy())
    for got, wanted in zip(results, [expected, *torch.autograd.grad(expected.sin().sum(), x)], strict=True):
        np.testing.assert_allclose(got, wanted.detach().numpy(), atol=1e-5)
