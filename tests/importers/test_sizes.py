"""Imported sizes: those that depend on data, those that stretch, and those that must be bound."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import cli
from tests.importers.runtime import assert_like_runtime, model, normal, onnx


def boxes(count, seed):
    corners = np.abs(normal(2, count, 4, seed=seed)) * 9
    return np.concatenate([corners[..., :2], corners[..., :2] + corners[..., 2:]], -1)


def test_a_detectors_head():
    lines = [
        "kept = NonMaxSuppression(boxes, scores, most, overlap, least)",
        "centred = NonMaxSuppression<center_point_box=1>(boxes, scores, many, overlap)",
        "t_which = Gather<axis=1>(kept, ends)  t_image = Gather<axis=1>(kept, zero)  t_rois = GatherND(boxes, t_which)",
        "adaptive = RoiAlign<output_height=2, output_width=3, spatial_scale=0.7>(x, t_rois, t_image)",
        'peaks = RoiAlign<sampling_ratio=2, mode="max", coordinate_transformation_mode="output_half_pixel">',
        "(x, t_rois, t_image)",
        "t_sure = Greater(scores, least)  places = NonZero(t_sure)",
        "t_round = Round(scores)  values, first, inverse, counts = Unique<sorted=0>(t_round)",
    ]
    limits = {"most": [5], "many": [2**62], "overlap": np.float32([0.3]), "least": np.float32([0.5])}
    source = model("float[2,n,4] boxes, float[2,3,n] scores, float[2,3,h,w] x", lines, ends=[0, 2], zero=0, **limits)
    calls = [
        {"boxes": boxes(n, n), "scores": normal(2, 3, n) + shift, "x": normal(2, 3, side, 11)}
        for n, side, shift in ((40, 9, 0), (1, 4, 3), (400, 16, 0), (6, 5, -9))
    ]
    assert_like_runtime(source, calls)


def test_shapes_that_are_inputs():
    lines = [
        "filled = ConstantOfShape(two)  tiled = Tile(x, two)  t_k = Slice(two, zero, one)  best, at = TopK(x, t_k)",
        "shaped = Reshape(x, shape)  padded = Pad(x, pads)  t_row = Slice(x, zero, one)  grown = Expand(t_row, wide)",
        "t_end = Slice(ends, one, last)  t_start = Slice(ends, zero, one)  cut = Slice(x, t_start, t_end, one)",
        "back = Slice(x, t_end, t_start, one, minus)  resized = Resize(x, , , two)",
    ]
    inputs = "float[n,6] x, int64[2] two, int64[2] shape, int64[4] pads, int64[2] wide, int64[2] ends"
    calls = [
        {"two": [2, 3], "shape": [-1, 3], "pads": [1, 0, 0, -2], "wide": [3, 1], "ends": [1, 2**63 - 1]},
        {"two": [5, 1], "shape": [0, 6], "pads": [-1, 2, 3, 0], "wide": [1, 6], "ends": [-9, -2]},
    ]
    calls = [{"x": normal(4, 6), **{name: np.array(value) for name, value in call.items()}} for call in calls]
    assert_like_runtime(model(inputs, lines, zero=[0], one=[1], last=[2], minus=[-1]), calls)


def test_free_sizes_stretch_when_they_are_one():
    lines = [
        "sum = Add(a, b)  again = Mul(sum, a)  t_shape = Shape(b)  spread = Expand(a, t_shape)  scaled = Div(c, w)"
    ]
    source = model("float[n,3] a, float[m,3] b, float[k] c", lines, w=normal(3))
    sizes = ((2, 2, 3), (1, 4, 1), (4, 1, 3), (1, 0, 1), (1, 1, 1))
    assert_like_runtime(source, [{"a": normal(n, 3), "b": normal(m, 3, seed=1), "c": normal(k)} for n, m, k in sizes])
    with pytest.raises(bc.ShapeError, match="n = 2, m = 3"):
        bc.compile(bc.from_onnx(source))(normal(2, 3), normal(3, 3), normal(3))


def test_any_scale_resizes_a_free_size():
    source = model("float[1,1,h,w] x", ['y = Resize<mode="linear">(x, , s)'], s=np.float32([1, 1, 0.7, 1.1]))
    assert_like_runtime(source, [{"x": normal(1, 1, h, w)} for h, w in ((10, 20), (13, 7), (90, 50))], atol=1e-4)


def branch(name, test, yes, no):
    then, otherwise = (f"{y} () => (float[] {y}) {{ {y} = {text} }}" for y, text in (("p", yes), ("q", no)))
    return f"{name} = If({test}) <then_branch = {then}, else_branch = {otherwise}>"


def test_a_size_or_a_value_chooses_between_shapes():
    lines = ["t_size = Size(x)  t_small = Less(t_size, five)  t_sum = ReduceSum(x)  t_up = Greater(t_sum, zero)"]
    lines += [branch(f"y{test}", test, "Concat<axis=0>(x, x)", "Transpose(x)") for test in ("t_small", "t_up")]
    source = model("float[n,2] x", lines, five=5, zero=np.float32(0))
    assert_like_runtime(source, [{"x": normal(n, 2) + shift} for n, shift in ((1, 9), (3, 9), (2, -9), (7, -9))])


def test_a_size_that_decides_a_rank_is_checked():
    lines = [
        "t_size = Shape<start=1>(x)  t_one = Equal(t_size, one)",
        branch("y", "t_one", "Squeeze(x, one)", "Neg(x)"),
    ]
    squeezing, keeping = (
        bc.compile(bc.from_onnx(model("float[2,n] x", lines, shapes={"y": shape}, one=[1])))
        for shape in ([2], [2, "n"])
    )
    assert (squeezing(normal(2, 1)).shape, keeping(normal(2, 3)).shape) == ((2,), (2, 3))
    with pytest.raises(bc.ShapeError, match="n = 3"):
        squeezing(normal(2, 3))
    with pytest.raises(bc.ShapeError, match="fix n with dims="):
        keeping(normal(2, 1))


def test_all_that_must_be_bound_is_asked_for_at_once(tmp_path, capsys):
    lines = ["t_a = Unsqueeze(x, first)  t_b = Unsqueeze(t_a, second)  t_c = Squeeze(t_b)  y = Neg(t_c)"]
    source = model("float[n,3] x, int64[1] first, int64[1] second", lines)
    with pytest.raises(bc.UnsupportedError, match=r"(?s)'first'.*'second'.*'n'"):
        bc.from_onnx(source)
    onnx.save(source, path := str(tmp_path / "net.onnx"))
    assert cli.main(["inspect", path]) == 1
    assert "Give --dim n=SIZE --constant first=VALUE --constant second=VALUE" in capsys.readouterr().err
    assert cli.main(["verify", path, "--dim", "n=2", "--constant", "first=[0]", "--constant", "second=[-1]"]) == 0
