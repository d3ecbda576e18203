import numpy as np
import pytest

import basalt_compile as bc
from tests.pytorch.checking import assert_alike, assert_close, module, torch
from tests.support import run_python

nn, F, Dim = torch.nn, torch.nn.functional, torch.export.Dim


def test_one_error_lists_each_unknown_operator_with_its_line():
    def forward(_, x):
        unused = torch.linalg.qr(x)  # noqa: F841
        values = torch.linalg.svdvals(x)
        found = torch.special.bessel_y0(values)
        return torch.special.airy_ai(found.float()).sum()

    with pytest.raises(bc.UnsupportedError) as caught:
        bc.from_torch(module(forward), torch.zeros(3, 3))
    lines, first = str(caught.value).splitlines()[1:], forward.__code__.co_firstlineno
    assert [line.split()[:3] for line in lines] == [
        [f"aten.{name}", "at", f"{__file__}:{first + offset}"]
        for name, offset in (("linalg_svdvals", 2), ("special_bessel_y0", 3), ("special_airy_ai", 4))
    ]


def test_what_pytorch_cannot_export_is_told_with_its_line():
    with pytest.raises(bc.UnsupportedError, match=r"test_importing.py:\d+ .*depends on data"):
        bc.from_torch(module(lambda _, x: x if x.sum() > 0 else -x), torch.zeros(3))


def test_a_model_that_takes_gradients_itself_is_refused():
    def forward(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.a(x).tanh().sum(), x, create_graph=True)[0]

    with pytest.raises(bc.UnsupportedError, match="could not export"):
        bc.from_torch(module(forward, a=nn.Linear(2, 2)), torch.zeros(2))


def test_the_command_runs_a_saved_program_without_onnx(tmp_path):
    net, x = nn.Linear(3, 2), torch.randn(5, 3)
    torch.export.save(torch.export.export(net, (x[:2],), dynamic_shapes=({0: Dim("rows")},)), tmp_path / "net.pt2")
    np.save(tmp_path / "x.npy", x.numpy())
    program = "import sys; sys.modules.update(onnx=None, onnxscript=None); from basalt_compile.cli import main; main()"
    run_python("-c", program, "run", "net.pt2", "x.npy", "-o", "y.npy", cwd=tmp_path)
    assert_close(np.load(tmp_path / "y.npy"), net(x))
    with pytest.raises(bc.ParameterError, match=r"x\.npy is not a program"):
        bc.from_torch(tmp_path / "x.npy")


def test_inputs_are_named_and_outputs_flattened():
    def forward(_, pair, scale, *, unused=None, **more):
        mask = more["mask"]
        return {"sum": (pair[0] + pair[1]) * scale, "nothing": None, "rest": [mask.logical_not(), pair[0].shape[0]]}

    x, rows = np.zeros((1, 2), np.float32), {0: "rows"}
    examples = {"mask": np.zeros(1, bool), "scale": 2.5, "pair": (x, x)}
    graph = bc.from_torch(
        module(forward), examples, dynamic_shapes={"pair": (rows, ["rows", None]), "mask": {0: Dim.AUTO}}
    )
    shapes = {"mask": ("mask_0",), "pair_0": ("rows", 2), "pair_1": ("rows", 2)}
    assert {x.name: x.shape for x in graph.inputs} == shapes
    total, flipped, count = bc.compile(graph)(pair_0=np.ones((3, 2)), pair_1=np.ones((3, 2)), mask=[True, False])
    assert (total.tolist(), flipped.tolist(), count) == ([[5, 5]] * 3, [False, True], 3)


@pytest.mark.parametrize(
    ("examples", "shapes", "message"),
    [
        ((), None, "do not suit Linear.forward"),
        (None, None, "needs example inputs"),
        (torch.zeros(3, 2), {"x": {0: "n"}}, "names 'x'"),
        (torch.zeros(3, 2), ({5: "n"},), "no axis 5"),
        (torch.zeros(3, 2), ({0: "n"}, {0: "n"}), "does not match"),
        (torch.zeros(3, 2), ({0: "n", 1: "n"},), "both 3 and 2"),
        (torch.zeros(3, 2), ({1: "n"},), "could not export Linear.*constant"),
    ],
)
def test_bad_arguments_are_named(examples, shapes, message):
    with pytest.raises(bc.BasaltError, match=message):
        bc.from_torch(nn.Linear(2, 2), examples, dynamic_shapes=shapes)


def test_sizes_that_change_reach_every_kind_of_operator():
    def forward(self, x):
        height, width = x.shape[2:]
        y = F.pad(self.conv(x), (1, 2, 0, 1), "reflect")
        rows = x.flatten(2).mT
        return (
            F.interpolate(y, size=(height, width), mode="bicubic") + F.interpolate(y, size=(height, width)),
            F.interpolate(y, scale_factor=1.5, mode="bilinear"),
            F.adaptive_avg_pool2d(x, (2, 3)) + F.adaptive_max_pool2d(x, (2, 3)),
            F.max_pool2d(x, 3, 2, 1).roll(1, -1)[..., 1:] / height**0.5,
            self.lstm(rows)[0][:, -1] + self.table[:width].sum(0),
            torch.arange(width) * torch.ones(height, width).tril().cumsum(0),
        )

    net = module(
        forward, conv=nn.Conv2d(2, 2, 3, 2), lstm=nn.LSTM(2, 3, batch_first=True), table=torch.randn(12, 3)
    ).eval()
    calls = [(torch.randn(shape),) for shape in ((2, 2, 9, 8), (1, 2, 7, 12), (3, 2, 12, 7))]
    assert_alike(net, *calls, dynamic_shapes=({0: "batch", 2: Dim("height"), 3: "width"},))


@pytest.mark.parametrize("saved", [False, True])
def test_a_branch_on_a_size_fails_a_call_that_would_take_the_other_way(saved, tmp_path):
    net, x = module(lambda _, x: x * 2 if x.shape[0] % 3 == 1 else x + 1), torch.zeros(5)
    if saved:
        torch.export.save(torch.export.export(net, (x,), dynamic_shapes=({0: Dim.AUTO},)), tmp_path / "net.pt2")
    function = bc.compile(
        bc.from_torch(tmp_path / "net.pt2") if saved else bc.from_torch(net, x, dynamic_shapes=(["n"],))
    )
    assert function(np.zeros(2)).tolist() == [1, 1]
    for size in (1, 4):
        with pytest.raises(bc.ShapeError, match=r"was traced for .* != 1"):
            function(np.zeros(size))


def test_a_size_of_one_is_taken_where_the_branch_on_it_changes_nothing():
    net = module(lambda _, q: F.scaled_dot_product_attention(q, q, q, is_causal=bool(q.shape[1] > 1)))
    assert_alike(net, (torch.randn(2, 4, 3),), (torch.randn(2, 1, 3),), dynamic_shapes=({1: "length"},))


def test_squeeze_keeps_a_named_axis_unless_that_changes_the_values():
    def compiled(forward):
        return bc.compile(bc.from_torch(module(forward), torch.zeros(2, 1, 3), dynamic_shapes=({0: "n"},)))

    assert compiled(lambda _, x: x.squeeze() + 1)(np.zeros((1, 1, 3))).tolist() == [[1, 1, 1]]
    with pytest.raises(bc.ShapeError, match="n != 1 by a squeeze"):
        compiled(lambda _, x: x.squeeze().softmax(0))(np.zeros((1, 1, 3)))


def test_numbers_that_are_read_from_tensors():
    def forward(_, x, at):
        torch._check(at.item() < 2)
        return x * x.max().item() + x[at.item()]

    function = assert_alike(module(forward), *[(torch.randn(3, 2), torch.tensor(at)) for at in (0, 1)])
    with pytest.raises(bc.ParameterError, match="assertion"):
        function(np.zeros((3, 2)), 2)


def test_resizing_by_awkward_scales():
    def forward(_, x):
        modes = [
            ("nearest", {}),
            ("nearest-exact", {}),
            ("bilinear", {}),
            ("bicubic", {}),
            ("bilinear", {"antialias": True}),
        ]
        modes += [("bicubic", {"antialias": True}), ("bilinear", {"align_corners": True})]
        return [
            F.interpolate(x, scale_factor=scale, mode=mode, **more)
            for mode, more in modes
            for scale in ((1.02, 1.04), (0.7, 2.03))
        ]

    assert_alike(module(forward), (torch.randn(1, 1, 14, 23),))


def test_random_draws_have_their_distributions():
    def forward(_, x):
        draws = [
            torch.rand_like(x),
            torch.randn(x.shape),
            x.clone().normal_(2, 3),
            x.clone().uniform_(-1, 3),
            torch.bernoulli(x),
        ]
        draws += [
            torch.randint(2, 9, x.shape),
            torch.normal(x, 2.0),
            x.clone().exponential_(2),
            torch.randperm(len(x)) / len(x),
        ]
        return torch.stack([*draws, F.alpha_dropout(x, 0.3, True), F.rrelu(-x, training=True)])

    net, x = module(forward), torch.full((20000,), 0.3)
    found, wanted = bc.compile(bc.from_torch(net, x))(x.numpy()), net(x)
    assert_close([found.mean(1), found.std(1)], [wanted.mean(1), wanted.std(1)], 0.02)
