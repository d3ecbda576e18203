import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import optim
from basalt_compile.cli import main
from tests.quantizing.building import column, distance, meaning, mlp, nodes
from tests.support import needs_module


def test_a_pytorch_decoder_keeps_its_cache_its_tie_and_its_tables():
    torch = needs_module("torch")

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.qkv = torch.nn.Embedding(40, 32), torch.nn.Linear(32, 96)
            self.register_buffer("cos", torch.arange(8 * 32.0).reshape(8, 32).cos())
            self.register_buffer("cache", torch.zeros(2, 8, 32))

        def forward(self, ids, positions):
            x = self.embedding(ids)
            q, k, v = self.qkv(x).chunk(3, -1)
            self.cache.index_copy_(1, positions, torch.stack([k * self.cos[positions], v]))
            mask = torch.arange(8) <= positions[:, None]
            x = x + torch.nn.functional.scaled_dot_product_attention(q[None], self.cache[:1], self.cache[1:], mask)[0]
            return x @ self.embedding.weight.T

    torch.manual_seed(0)
    model, calls = Decoder().eval(), [(torch.tensor([5, 9]), torch.tensor([at, at + 1])) for at in (0, 2)]
    small = bc.quantize(bc.from_torch(model, calls[0], dynamic_shapes=({0: "seq"}, {0: "seq"})), weights="int4")
    assert column(small, "format") == {"embedding.weight": "int8", "qkv.weight": "int4", "cos": "float32"}
    function = bc.compile(small)
    for call in calls:
        assert distance(function(*call), model(*call).detach().numpy()) < 0.05
    small.reset_state()
    assert not nodes(small, "state")[0].attrs["variable"].read().any()


@pytest.mark.parametrize("source", ["torch", "torch in training", "onnx"])
def test_an_imported_batch_norm_is_folded(source, rng):
    arrays = {"w": rng.standard_normal((4, 3, 3, 3), np.float32)}
    arrays |= {name: rng.random(4, np.float32) + 0.1 for name in "gbmv"}
    data = rng.standard_normal((2, 3, 5, 5), np.float32)
    if source == "onnx":
        onnx = needs_module("onnx")
        model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 17]>
            net (float[2, 3, 5, 5] x) => (float[2, 4, 3, 3] z) {
                y = Conv(x, w)
                z = BatchNormalization(y, g, b, m, v)
            }""")
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
        graph = bc.from_onnx(model)
    else:
        torch = needs_module("torch")
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, bias=False), torch.nn.BatchNorm2d(4))
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays.values()), strict=False)), False)
        training = source != "torch"
        graph = bc.from_torch(model.train(training), (torch.tensor(data),), trainable=training)
    small = bc.quantize(graph)
    assert nodes(small, "multiply") == nodes(small, "state") == []
    assert distance(meaning(small, data), meaning(graph, data)) < 0.01


def test_the_command_writes_a_model_that_verifies(rng, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    graph, _ = mlp(16, 16, 16)
    bc.save("net.basalt", graph)
    np.save("x.npy", data := rng.standard_normal((40, 16)))
    with monkeypatch.context() as terminal:
        terminal.setenv("TTY_COMPATIBLE", "1")
        assert main(["quantize", "net.basalt", "small.basalt", "x.npy", "--exclude", "2"]) == 0
    printed = capsys.readouterr()
    assert "kept: excluded" in printed.out
    assert "calibration" in printed.err
    assert "2/2" in printed.err
    assert 0 < distance(meaning(bc.load("small.basalt"), data), meaning(graph, data)) < 0.02
    assert main(["verify", "small.basalt"]) == 0


def test_the_command_refuses_what_would_lose_something(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    graph, net = mlp(8, 8, 8)
    bc.save("net.basalt", graph)
    step = bc.compile(graph.inputs, graph.outputs[0].sum(), optimizer=optim.SGD(net.parameters(), 1))
    bc.save("step.basalt", step)
    np.save("x.npy", np.full((2, 8), np.nan))
    for arguments, message in {
        "net.basalt net.basalt": "the model itself",
        "net.basalt x.npy": "cannot be 'x.npy'",
        "step.basalt small.basalt": "a training step",
        "net.basalt small.basalt x.npy": "not finite",
        "net.basalt small.basalt --weights int3": "--weights takes one of",
    }.items():
        assert main(["quantize", *arguments.split()]) != 0
        assert message in capsys.readouterr().err
    assert not (tmp_path / "small.basalt").exists()


def test_the_command_keeps_a_functions_updates(tmp_path):
    x, total = bc.input("x", (1, 8)), bc.state(np.zeros((1, 8)))
    y = total + x @ bc.constant(np.eye(8))
    bc.save(tmp_path / "sum.basalt", bc.compile([x], y, updates={total: y}))
    assert main(["quantize", str(tmp_path / "sum.basalt"), str(tmp_path / "small.basalt")]) == 0
    function = bc.compile(bc.load(tmp_path / "small.basalt"))
    np.testing.assert_allclose([function(np.ones((1, 8)))[0, 0] for _ in range(2)], [1, 2], rtol=1e-4)
